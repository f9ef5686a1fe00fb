"""What happens to an incident: it is logged and stored, and `on_incident` is run."""
