"""One call, and what it holds."""
