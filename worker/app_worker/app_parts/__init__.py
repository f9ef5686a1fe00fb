"""What an `App` is made of, and how each part runs: handlers, background tasks and servicers."""
