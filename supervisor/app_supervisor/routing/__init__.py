"""Carry calls from a door to a worker and back: admission, deadlines, keys and redelivery for all doors."""
