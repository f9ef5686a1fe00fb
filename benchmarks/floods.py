"""One app's latency while another is flooded at full speed. Run as a program, this is the WebSocket flood."""

import contextlib
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks import load, stacks
from benchmarks.calls import SMALL
from benchmarks.results import Row

_LONGEST_SECONDS = 30  # a flood stops by itself
_ALLOWED_MICROSECONDS = 5000


def floods() -> Iterator[Row]:
    """The target is twice its p99 alone, or 5 ms if that is more."""
    with stacks.supervisor("noisy", apps=2) as front:
        healthy = load.grpc_target(front.grpc, "echo", SMALL)

        def p99() -> float:
            return load.run([healthy], 500, 1, "--rps=250").latencies[495]

        def calls(
            target: load.Target, in_flight: int
        ) -> Callable[[], contextlib.AbstractContextManager[object]]:
            return lambda: load.started(target, in_flight, f"-D{_LONGEST_SECONDS}")

        alone = [p99() for _ in range(3)]
        target = median(alone) / max(2 * median(alone), _ALLOWED_MICROSECONDS)
        for name, flood in {
            "gRPC calls": calls(load.grpc_target(front.grpc, "echo", SMALL, app="app1"), 1024),
            "HTTP calls": calls(load.http_target(front.http, "/app1/echo", SMALL, SMALL), 500),
            "stream items": calls(load.grpc_target(front.grpc, "items", b"20000", 20_000, "app1"), 32),
            "WebSocket messages": lambda: _websockets(front.http),
            "log lines": calls(load.grpc_target(front.grpc, "shout", SMALL, app="app1"), 2),
        }.items():
            with flood():
                time.sleep(0.5)
                beside = [p99() for _ in range(3)]
            yield Row(f"p99 beside a flood of {name}", "µs", beside, alone, "ours, alone", target)


@contextlib.contextmanager
def _websockets(port: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.floods", str(port)], cwd=stacks.ROOT) as process:
        try:
            time.sleep(1)
            yield
            load.check(process.poll() is None, "the WebSockets closed")
        finally:
            process.kill()


def _send_messages(port: int) -> None:
    """From 32 clients. A frame is 14 bytes, so a write that is cut short is finished before the next."""
    handshake = (
        b"GET /app1/ HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    frames = (b"\x81\x88\0\0\0\0" + b"x" * 8) * 1000
    selector, unsent = selectors.DefaultSelector(), {}
    for _ in range(32):
        client = socket.create_connection(("127.0.0.1", port))
        client.sendall(handshake)
        load.check(client.recv(1000).startswith(b"HTTP/1.1 101"), "a WebSocket's handshake")
        client.setblocking(False)
        selector.register(client, selectors.EVENT_WRITE, client)
        unsent[client] = frames
    give_up = time.monotonic() + _LONGEST_SECONDS
    while time.monotonic() < give_up:
        for key, _ in selector.select(1):
            rest = unsent[key.data]
            unsent[key.data] = rest[key.data.send(rest) :] or frames


if __name__ == "__main__":
    _send_messages(int(sys.argv[1]))
