"""The one log, and the lines that the access log adds to it."""
