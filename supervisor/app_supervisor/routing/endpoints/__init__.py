"""Find the handler, method or HTTP route that a call is for."""
