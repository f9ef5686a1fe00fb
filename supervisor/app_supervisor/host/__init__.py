"""What the front itself needs from its host and its loop: folders, memory, and long-lived tasks."""
