"""Say which line of a stack is the app's. The front reads dumps with this, and a worker its own stacks."""
