"""A worker's threads: its pools, and the accounts of what runs and what is stranded."""
