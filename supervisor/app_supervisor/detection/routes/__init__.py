"""Say which routes fail or are slow, and where their slow calls wait. Like the rest, it is pure."""
