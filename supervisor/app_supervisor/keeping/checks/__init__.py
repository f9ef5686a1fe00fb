"""Look at an app's workers, and turn what that shows into events for its keeper."""
