"""Us and our peers, in turn, on the same work. `make bench` runs it all."""
