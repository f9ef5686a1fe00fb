"""Calls to a WSGI app. Where PEP 3333 is silent, this follows gunicorn."""
