"""The files in an app's `static` folders, which the front serves by itself."""
