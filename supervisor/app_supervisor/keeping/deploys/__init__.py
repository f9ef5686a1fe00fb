"""What makes a deploy safe: its `before_deploy` commands, its canary and its commit."""
