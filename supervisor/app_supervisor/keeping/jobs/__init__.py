"""Jobs: when each one is due, the record of its runs that all fronts share, and the task that starts them."""
