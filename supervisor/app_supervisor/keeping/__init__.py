"""Keeping apps alive: when a worker is sick, and what happens next."""
