"""What the front and a worker must agree on about the worker's process."""
