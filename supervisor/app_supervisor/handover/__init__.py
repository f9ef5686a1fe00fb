"""How a front works with the parent: it takes over from the last front, and makes way for the next."""
