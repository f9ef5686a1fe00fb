"""What the front tells people and their tools: logs, incidents, status, metrics and traces."""
