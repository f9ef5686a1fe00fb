"""List a hosted app's routes, so that the front can name each request without asking."""
