"""Import an app: shared frameworks, pinned code, and the app itself."""
