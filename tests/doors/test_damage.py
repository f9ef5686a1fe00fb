"""Both doors are fed requests that are split at random, and damaged. Each ends in an answer or a close."""

import contextlib
import gzip
import random
import socket
from pathlib import Path

import h2.connection
import pytest

from harness import eventually
from on_the_wire import WEBSOCKET, dial, frame, grpc_head, grpc_message, read_to_end

APPS = '[apps.one]\napp = "sample:app"\n[apps.bare]\napp = "bare:app"'
CASES = 250


def http2(*requests):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    for head, body in requests:
        client.send_headers(stream := client.get_next_available_stream_id(), head)
        client.send_data(stream, body[:9])
        client.ping(bytes(8))
        client.send_data(stream, body[9:], end_stream=True)
    client.increment_flow_control_window(1000)
    client.reset_stream(stream)
    return client.data_to_send()


def http1(target, *headers, body=b""):
    return b"\r\n".join([b"POST %b HTTP/1.1" % target, b"Host: localhost", *headers, b"", body])


def head(path):
    return [(":method", "POST"), (":scheme", "http"), (":authority", "localhost"), (":path", path)]


ECHO = grpc_message(app="one", handler="echo", payload=b'"%b"' % (b"x" * 200))
CHUNKS = (b"Transfer-Encoding: chunked", b"1\r\n[\r\n2;a=b\r\n1]\r\n0\r\nA: b\r\n\r\n")
SEEDS = {
    "HTTP/1.1": (
        "http",
        http1(b"/one/echo", b"Content-Length: 2", b"Call-Timeout: 30", b"Call-Key: k", body=b"12")
        + http1(b"/bare/%41?chunks=2", CHUNKS[0], b"X-Forwarded-For: [::2]:1, 127.0.0.1", body=CHUNKS[1])
        + http1(b"/one/echo", b"Connection: upgrade", b"Upgrade: h2c", CHUNKS[0], body=CHUNKS[1])
        + http1(b"/one/count", b"Expect: 100-continue", b"Content-Length: 1", body=b"3"),
    ),
    "WebSocket": (
        "http",
        WEBSOCKET.format("/bare/").replace("\r\n\r\n", "\r\nSec-WebSocket-Protocol: a, b\r\n").encode()
        + b"Sec-WebSocket-Extensions: permessage-deflate; client_max_window_bits\r\n\r\n"
        + (frame(1, b"one", final=False) + frame(9, b"?") + frame(0, "é".encode()) + frame(2, bytes(200))) * 2
        + frame(0x41, b"\xf2\x48\xcd\xc9\xc9\x07\x00")
        + frame(8, b"\x03\xe8"),
    ),
    "HTTP/2": (
        "http",
        http2((head("/one/echo"), b"1"), (head("/bare/"), b"x" * 50), (head("/one/count"), b"9")),
    ),
    "gRPC": (
        "grpc",
        http2(
            (grpc_head(grpc_timeout="30S"), ECHO),
            (grpc_head(grpc_encoding="gzip"), grpc_message(gzip.compress(ECHO[5:], mtime=0), 1)),
            (grpc_head("/grpc.health.v1.Health/Watch"), grpc_message(b"\n\x03one")),
            (
                grpc_head("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"),
                grpc_message(b":\0") * 2,
            ),
            (grpc_head("/app_supervisor.v1.Gateway/Stream"), grpc_message(app="one", handler="endless")),
        ),
    ),
}


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        match rng.randrange(6):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at] = rng.choice(b"\0\xff\r\n :9")
            case 3:
                del data[at + 1 : at + rng.randrange(2, 20)]
            case 4:
                data[at:at] = data[other : other + rng.randrange(1, 60)]
            case 5:
                del data[at + 1 :]
    return bytes(data)


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(APPS)


def connections(s):
    """The front's sockets, less the local ones that it has for its workers."""
    sockets = set()
    for path in Path(f"/proc/{s.front.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(path.readlink()).startswith("socket:"):
                sockets.add(int(path.name))
    return len(sockets - {local.fd for local in s.front.net_connections("unix")})


@pytest.mark.parametrize("protocol", SEEDS)
def test_damaged_input(s, protocol):
    door, seed = SEEDS[protocol]
    assert s.call("one", "echo", 1) == s.http.post("/one/echo", json=1).json() == 1
    rng, descriptors, answered = random.Random(protocol), connections(s), 0
    for _ in range(CASES // 25):
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(dial(s.listeners[door])) for _ in range(25)]
            unsent = {client: damage(seed, rng) for client in clients}
            while any(unsent.values()):  # by turns, so that the front reads each piece by itself
                for client, data in unsent.items():
                    size = rng.choice([1, 2, 7, 40, 300])
                    unsent[client] = data[size:]
                    with contextlib.suppress(ConnectionError):
                        client.sendall(data[:size])
            s.http.get("/bare/")  # which gives the app time to answer some
            for client in clients:
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_WR)
            answered += sum(bool(read_to_end(client)) for client in clients)
    assert answered > CASES // 2
    eventually(
        lambda: all(app["buffered_bytes"] == app["calls_in_flight"] == 0 for app in s.status()["apps"])
    )
    eventually(lambda: connections(s) <= descriptors)
    assert [app["restarts"] for app in s.status()["apps"]] == [0, 0]
    assert "failed in the front" not in s.log()
