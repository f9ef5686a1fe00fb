"""Hangs, and trouble that only looks like one. Each is called steadily, to see which process answers when."""
