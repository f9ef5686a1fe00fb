"""Say what a stack shows: which line is the app's, and what it waits on."""
