"""The HTTP door, and the metrics listener."""
