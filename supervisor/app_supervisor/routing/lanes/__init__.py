"""Which worker has each call, and how it fares there."""
