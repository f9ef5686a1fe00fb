"""What the tests of upgrades share: apps to upgrade, and clients that stay busy throughout."""

import contextlib
import http.client
import threading
from collections import Counter

import grpc

from harness import background, eventually

ONE = '[apps.one]\napp = "sample:app"\n'
PAIR = ONE + '[apps.other]\napp = "sample:app"\n'
VERSIONED = """
import contextlib, os, time
from app_worker import App
from scratch import note, wait_at

@contextlib.asynccontextmanager
async def lifespan():
    {start}
    note("lives", f"start {{os.getpid()}}")
    yield
    time.sleep(0.2)
    note("lives", f"stop {{os.getpid()}}")

app = App(lifespan=lifespan)

@app.handler
def version() -> int:
    return {version}
"""


@contextlib.contextmanager
def on_every_listener(s):
    """Clients that retry nothing: some keep their connections, and some make one for each request."""
    stop, outcomes = threading.Event(), Counter()

    def over_http(listener, method, path, keep_alive):
        connection = http.client.HTTPConnection(s.listeners[listener], timeout=60)

        def request():
            connection.request(method, path, b"1" * (method == "POST"), {"content-type": "application/json"})
            response = connection.getresponse()
            assert response.status == 200, response.read()
            response.read()
            if not keep_alive:
                connection.close()

        return request

    def on_a_new_channel():
        with grpc.insecure_channel(s.listeners["grpc"], [("grpc.use_local_subchannel_pool", 1)]) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\x08\x01"

    def repeat(name, request):
        while not stop.wait(0.01):
            request()
            outcomes[name] += 1

    clients = {
        "keep-alive": over_http("http", "POST", "/other/echo", True),
        "connecting": over_http("http", "POST", "/other/echo", False),
        "probe": over_http("metrics", "GET", "/readyz", True),
        "channel": lambda: s.call("other", "echo", 1, timeout=60),
        "new channels": on_a_new_channel,
        "admin": s.status,
    }
    loops = [background(repeat, *client) for client in clients.items()]
    try:
        eventually(lambda: len(outcomes) == len(clients) or any(loop.done() for loop in loops))
        yield
    finally:
        stop.set()
        for loop in loops:
            loop.result()
