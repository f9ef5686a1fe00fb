"""What lies under a connection: its output, its TLS, and what the kernel knows of its socket."""
