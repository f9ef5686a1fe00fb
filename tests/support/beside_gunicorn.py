"""Serve a WSGI app under gunicorn's threaded worker, to compare its replies with ours."""

import contextlib
import socket
import subprocess

import httpx


@contextlib.contextmanager
def gunicorn(python, target, **process):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        options = ["--bind", f"fd://{fd}", "--threads", "8", "--log-level", "critical", "--no-control-socket"]
        options += ["--keep-alive", "600"]  # or it may close a connection just as the client reuses it
        with subprocess.Popen(
            [python, "-m", "gunicorn", *options, target], pass_fds=[fd], **process
        ) as server:
            try:
                with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                    yield client
            finally:
                server.terminate()


def view(response):
    """All of a reply but the headers that a server adds, and their order."""
    servers = ("date", "server", "connection", "transfer-encoding", "call-id")
    headers = sorted(pair for pair in response.headers.multi_items() if pair[0] not in servers)
    return response.status_code, headers, response.content
