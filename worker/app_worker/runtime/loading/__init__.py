"""Import the app that a worker is assigned, and tell what kind it is."""
