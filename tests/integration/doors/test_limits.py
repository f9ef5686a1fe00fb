"""What no caller can take from the others: the front's memory, its descriptors, or its time."""

import contextlib
import http.client
import ssl
import time
from pathlib import Path

import grpc
import h2.events
import pytest

import certificates
from app_protos.gateway_pb2 import CallRequest
from harness import SUPERVISOR, altered_front, background, eventually, failure
from on_the_wire import WEBSOCKET, Http2, dial, frame, grpc_head, grpc_message, read_to_end, read_until

APPS = """
[apps.one]
app = "sample:app"
max_buffered = "16MiB"
[apps.hasty]
app = "sample:app"
timeout = 1
[apps.few]
app = "sample:app"
max_calls = 5
[apps.bare]
app = "bare:app"
max_buffered = "4MiB"
"""
STREAM = "/app_supervisor.v1.Gateway/Stream"
# `serve`, with limits that a test can wait for.
pytestmark = pytest.mark.usefixtures("nothing_is_left")


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(APPS)


def with_descriptors(count):
    """`serve`, with a limit. A `preexec_fn` would fork this process, which is unsafe beside grpcio."""
    return "sh", "-c", f'ulimit -n {count} && exec "$0" "$@"', SUPERVISOR, "serve"


def post(path, length, *headers):
    return "\r\n".join(
        [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers, "\r\n"]
    ).encode()


def test_a_burst_of_large_calls_is_admitted_before_it_is_read(s):
    front = s.front
    request = CallRequest(app="one", handler="raw", payload=bytes(6 << 20)).SerializeToString()
    before = peak = front.memory_info().rss
    with grpc.insecure_channel(s.listeners["grpc"], [("grpc.max_receive_message_length", -1)]) as channel:
        calls = [channel.unary_unary("/app_supervisor.v1.Gateway/Call").future(request) for _ in range(60)]
        while not all(call.done() for call in calls):
            peak = max(peak, front.memory_info().rss)
            time.sleep(0.002)
    assert {call.code().name for call in calls} == {"OK", "RESOURCE_EXHAUSTED"}
    assert peak - before < 90 << 20


def test_a_payload_that_is_still_arriving_is_on_its_apps_account(s):
    with dial(s.listeners["http"], post("/one/raw", 10 << 20)):
        eventually(lambda: s.app("one")["buffered_bytes"] == 10 << 20)
        with dial(s.listeners["http"], post("/one/raw", 10 << 20, "Expect: 100-continue")) as second:
            assert read_to_end(second).startswith(b"HTTP/1.1 429")
        assert failure(s.call, "one", "raw", bytes(10 << 20)).reason == "overloaded"
        assert s.call("hasty", "echo", 1, timeout=60) == 1


def test_a_sender_that_stops_is_answered_after_the_apps_timeout(s):
    with (
        dial(s.listeners["http"], post("/hasty/raw", 9) + b"x") as slow,
        Http2(s.listeners["grpc"]) as client,
    ):
        begun = grpc_message(app="hasty", handler="raw", payload=bytes(1000))[:500]
        assert client.answer(client.open(grpc_head(), begun, end=False))[0]["grpc-status"] == "4"
        assert slow.recv(100).startswith(b"HTTP/1.1 504")


def test_streams_that_nobody_reads_keep_their_places_in_max_calls(s):
    request = grpc_message(app="few", handler="chunks", payload=b"[70000]")
    with Http2(s.listeners["grpc"], gives_credit=False) as client:
        for count in range(1, 6):
            client.open(grpc_head(STREAM), request)
            eventually(lambda count=count: s.app("few")["calls_total"] == count)
        assert failure(s.call, "few", "pid").reason == "overloaded"
    eventually(lambda: s.http.post("/few/pid").status_code == 200)


def test_the_memory_that_unread_streams_took_is_given_back(serve):
    s = serve('[apps.one]\napp = "sample:app"')
    before = s.front.memory_info().rss
    request = grpc_message(app="one", handler="chunks", payload=b"%a" % ([4000] * 25))
    with Http2(s.listeners["grpc"], gives_credit=False) as client:
        for _ in range(900):
            client.open(grpc_head(STREAM), request)
        eventually(lambda: s.front.memory_info().rss > before + (60 << 20))
    eventually(lambda: s.front.memory_info().rss < before + (50 << 20))


def test_streams_that_name_no_app_have_an_allowance(s):
    with Http2(s.listeners["grpc"]) as client:
        client.receive()
        streams = [
            client.open(grpc_head(padding="x" * 3000) + [("padding", "x" * 3000)] * 15, end=False)
            for _ in range(400)
        ]
        assert client.answer(streams[-1]) == ({}, None)
        resets = [event for event in client.events if isinstance(event, h2.events.StreamReset)]
        assert {event.error_code.name for event in resets} == {"REFUSED_STREAM"}
        assert 300 < streams.index(resets[0].stream_id) < 350
        client.send(streams[0], grpc_message(app="one", handler="echo", payload=b"1"))
        assert client.answer(streams[0])[0]["grpc-status"] == "0"


def test_a_websocket_is_read_only_as_fast_as_its_app_takes_messages(serve):
    s = serve('[apps.bare]\napp = "bare:app"\ndrain_timeout = 0')
    with dial(s.listeners["http"], WEBSOCKET.format("/bare/?deaf=1").encode()) as client:
        read_until(client, b"\r\n\r\n")
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            client.sendall(frame(2, bytes(1000)) * 100_000)


def test_a_websocket_message_needs_room_in_max_buffered(s):
    with dial(s.listeners["http"], WEBSOCKET.format("/bare/").encode()) as client:
        read_until(client, b"\r\n\r\n")
        sending = background(client.sendall, frame(2, bytes(6 << 20))[:-1])
        assert read_to_end(client)[2:4] == (1013).to_bytes(2)
        sending.exception()


@pytest.mark.parametrize("part", ["target", "header", "headers", "trailers"])
def test_nothing_but_a_body_may_be_long(s, part):
    start, more = {
        "target": (b"GET /", b"x"),
        "header": (b"GET / HTTP/1.1\r\nA: ", b"x"),
        "headers": (b"GET / HTTP/1.1\r\n", b"A: b\r\n"),
        "trailers": (b"POST /one/raw HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"A: b\r\n"),
    }[part]
    with dial(s.listeners["http"], start) as client:
        sending = background(client.sendall, more * 200_000)
        assert b"past the limit of 65536 bytes" in read_to_end(client)
        sending.exception()


def test_silent_connections_are_closed(serve):
    env = {"SHORT_LIMITS": "IDLE_SECONDS HTTP2_IDLE_SECONDS CLOSING_SECONDS WEBSOCKET_PING_SECONDS"}
    s = serve('[apps.bare]\napp = "bare:app"\npass_env = ["SCRATCH"]', env=env, start=False)
    s.start(command=altered_front("short_limits"))
    at, request = s.listeners["http"], b"GET /bare/?%b HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with contextlib.ExitStack() as stack:
        waiting = stack.enter_context(dial(at, request % b"gate=quiet"))
        used = stack.enter_context(Http2(s.listeners["grpc"]))
        used.answer(used.open(grpc_head("/grpc.health.v1.Health/Check"), grpc_message(b"")))
        unanswering = stack.enter_context(dial(at, WEBSOCKET.format("/bare/").encode()))
        silent = [stack.enter_context(dial(address)) for address in s.listeners.values()]
        silent += [stack.enter_context(dial(at, sent)) for sent in (b"GET / HT", b"PRI * ", request % b"")]
        with dial(at, b"GET / HTTP/1.1\r\nA: ") as trickle, pytest.raises(ConnectionError):
            eventually(lambda: trickle.sendall(b"x"))
        for client in (*silent, used.socket):
            read_to_end(client)
        assert read_to_end(unanswering).endswith(b"keepalive ping timeout")
        s.open_gate("quiet")
        assert waiting.recv(100).startswith(b"HTTP/1.1 200")


def test_a_crowd_of_connections_leaves_descriptors_for_recovery(serve):
    s = serve('[apps.one]\napp = "sample:app"', start=False)
    s.start(command=with_descriptors(300))
    kept = http.client.HTTPConnection(s.listeners["http"], timeout=60)

    def post_on(connection, path):
        connection.request("POST", path)
        with connection.getresponse() as response:
            return response.status, response.read()

    old = post_on(kept, "/one/pid")
    with contextlib.ExitStack() as stack:
        stack.callback(kept.close)
        for address in [*s.listeners.values()] * 200:
            stack.enter_context(dial(address))
        assert post_on(kept, "/one/pid") == old
        for _ in range(250):
            stack.enter_context(dial(s.listeners["http"], post("/one/raw", 9)))
        kept.close()  # by now it may have made way
        assert s.http.post("/one/crash").status_code == 502
        assert post_on(kept, "/one/pid")[0] == 200
        assert s.call("one", "pid") != int(old[1])
        assert s.probes.get("/healthz").status_code == 200
        assert s.front.num_fds() < 260
    assert "idle ones are closed" in s.log()


def test_unfinished_tls_handshakes_give_up_their_descriptors(serve):
    s = serve(
        '[apps.one]\napp = "sample:app"', server='tls_cert = "cert.pem"\ntls_key = "key.pem"', start=False
    )
    certificates.make(s.folder)
    s.start(command=with_descriptors(200))
    trusting = ssl.create_default_context(cafile=s.folder / "ca.pem")
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(dial(s.listeners["http"], b"\x16\x03\x01"))
        with trusting.wrap_socket(dial(s.listeners["http"]), server_hostname="localhost") as client:
            client.sendall(post("/one/pid", 0))
            assert client.recv(100).startswith(b"HTTP/1.1 200")
        assert s.front.num_fds() < 180


def test_the_kernel_probes_a_quiet_connection(s):
    with dial(s.listeners["http"]) as client:
        ends = [f"0100007F:{port:04X}" for _, port in (client.getpeername(), client.getsockname())]

        def has_keepalive_timer():
            rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
            return any(row[1:3] == ends and row[5].startswith("02:") for row in rows)

        assert eventually(has_keepalive_timer)


def test_readers_that_have_stopped_give_up_their_descriptors(serve):
    s = serve('[apps.bare]\napp = "bare:app"\ntimeout = 1\ntimeouts."/" = 60', start=False)
    s.start(command=with_descriptors(200))
    head = [
        (":method", "GET"),
        (":scheme", "http"),
        (":authority", "localhost"),
        (":path", "/bare/?size=70000"),
    ]

    def is_served():
        with contextlib.suppress(ConnectionError):
            client = stack.enter_context(Http2(s.listeners["http"], gives_credit=False))
            client.open(head)
            while client.receive():
                if any(isinstance(event, h2.events.DataReceived) for event in client.events):
                    return True

    with contextlib.ExitStack() as stack:
        for _ in range(120):
            eventually(is_served)
    eventually(lambda: "at the limit of" in s.log())
