"""The front's handles on workers."""
