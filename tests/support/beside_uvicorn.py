"""Serve an ASGI app under plain uvicorn, to compare its replies with ours."""

import contextlib
import subprocess

import httpx

from harness import free_address

_VARYING = ("date", "server", "call-id")


@contextlib.contextmanager
def uvicorn(python, target, *options, **process):
    port = free_address().rpartition(":")[2]
    command = [python, "-m", "uvicorn", target, "--port", port, "--log-level", "critical", *options]
    transport = httpx.HTTPTransport(retries=8)
    with subprocess.Popen(command, **process) as server:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60) as client:
                yield client
        finally:
            server.kill()


def view(response):
    """All of a reply but the time, uvicorn's name, and our call's id."""
    headers = [pair for pair in response.headers.multi_items() if pair[0] not in _VARYING]
    return response.status_code, headers, response.content
