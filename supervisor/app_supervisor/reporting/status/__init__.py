"""How each app is doing, read from its view: for `supervisor status`, the metrics and the status page."""
