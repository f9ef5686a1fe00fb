"""One process of a `command`, or one run of a job: its start, its signs of life, and its end."""
