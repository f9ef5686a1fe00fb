"""Jobs: when each one is due, and the record of its runs that all fronts share."""
