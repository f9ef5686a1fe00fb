"""Healthy apps that keep state while calls wait. Each must behave as it does under its usual server."""
