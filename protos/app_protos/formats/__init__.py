"""Small formats that one side writes and the other reads."""
