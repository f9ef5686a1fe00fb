"""The ways in. A door turns its protocol into a Call and back, and decides nothing else."""
