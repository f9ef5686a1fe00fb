"""The status page. Whoever can read the metrics can see it, so it shows no stack, log line or error text."""
