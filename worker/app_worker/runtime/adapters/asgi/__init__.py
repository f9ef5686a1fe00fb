"""Calls to an ASGI app. Where ASGI leaves a choice, this follows uvicorn."""
