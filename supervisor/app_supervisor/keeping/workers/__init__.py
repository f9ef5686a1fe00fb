"""One worker's life under its keeper, and the evidence that is taken from it."""
