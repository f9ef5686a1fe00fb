"""What a call must get before it may run: a place, memory, and its key."""
