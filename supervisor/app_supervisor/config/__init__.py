"""apps.toml: its keys, and how the file is read."""


class ConfigError(Exception):
    """Its message lists every mistake that was found, one to a line."""
