"""Callers that are slow, that pause, that half-close or that stop. Only one that is in the way is cut."""

import contextlib
import json
import queue
import socket
import ssl
import sys
import time

import grpc
import h2.events
import pytest
from h2.settings import SettingCodes
from websockets.sync.client import connect

import certificates
from app_protos.formats.grpc_errors import error_from
from harness import APPS, altered_front, background, eventually, failure
from on_the_wire import WEBSOCKET, Http2, dial, grpc_head, grpc_message, read_to_end, read_until, responses

sys.path.append(str(APPS))
from flowing import PIECE, body, digest

TIMEOUT = 1
SETTINGS = f"""
timeout = {TIMEOUT}
timeouts = {{ "/" = 60, "/up" = {TIMEOUT} }}
[apps.web]
app = "flowing:app"
listen = ["127.0.0.1:0", "unix:FOLDER/web.sock"]
max_body = "1MiB"
[apps.site]
app = "flowing:wsgi"
threads = 1
max_spooled = "1MiB"
[apps.rpc]
app = "flowing:servicer"
max_message = "1MiB"
max_calls = 2
[apps.few]
app = "flowing:app"
max_calls = 2
[apps.tight]
app = "flowing:app"
max_buffered = "32MiB"
"""
SHORT_LIMITS = {"SHORT_LIMITS": "CLOSING_SECONDS WEBSOCKET_PING_SECONDS"}
LARGE = 12_000_000  # more than all the buffers between an app and its client
TRANSPORTS = ("tcp", "tls", "unix")
pytestmark = pytest.mark.usefixtures("nothing_is_left")


@pytest.fixture(scope="module")
def s(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    s = serve_for_module(
        SETTINGS.replace("FOLDER", str(folder)), folder=folder, env=SHORT_LIMITS, start=False
    )
    return s.start(command=altered_front("short_limits"))


@pytest.fixture(scope="module")
def secure(serve_for_module, s):
    certificates.make(s.folder)
    server = f'tls_cert = "{s.folder}/cert.pem"\ntls_key = "{s.folder}/key.pem"'
    apps = f'timeout = {TIMEOUT}\ntimeouts."/" = 60\n[apps.web]\napp = "flowing:app"\nhosts = ["localhost"]'
    secure = serve_for_module(apps, server=server, env=SHORT_LIMITS | {"SCRATCH": str(s.folder)}, start=False)
    return secure.start(command=altered_front("short_limits"))


@pytest.fixture
def open_by(s, secure):
    """Connects to the app `web` by one of TRANSPORTS, and sends a request."""
    with contextlib.ExitStack() as stack:

        def open_by(transport, request):
            if transport == "unix":
                client = socket.socket(socket.AF_UNIX)
                client.settimeout(60)
                client.connect(str(s.folder / "web.sock"))
            elif transport == "tls":
                context = ssl.create_default_context(cafile=s.folder / "ca.pem")
                plain = dial(secure.listeners["http"])
                client = context.wrap_socket(plain, server_hostname="localhost", suppress_ragged_eofs=False)
            else:
                client = dial(s.app("web")["listen"][0])
            stack.enter_context(client).sendall(request)
            return client

        yield open_by


def request(line, *headers, version="1.1", data=b""):
    lines = [f"{line} HTTP/{version}", "Host: localhost", "Connection: close", *headers, "\r\n"]
    return "\r\n".join(lines).encode() + data


def head(path, method="GET"):
    return [(":method", method), (":scheme", "http"), (":authority", "localhost"), (":path", path)]


def ask_whole(app, size):
    """Making so large a reply may take longer than TIMEOUT, which is there for its reader."""
    data = b"%d" % size
    return request(f"POST /{app}/whole", f"Content-Length: {len(data)}", "Call-Timeout: 60", data=data)


def open_whole(client, app, size):
    """The same, over HTTP/2."""
    return client.open([*head(f"/{app}/whole", "POST"), ("call-timeout", "60")], b"%d" % size)


def reply_of(client, start=b""):
    """The status and body. The body is None if the client could tell that it was cut."""
    data, is_reset = bytearray(start), False
    try:
        while piece := client.recv(1 << 20):
            data += piece
    except (ConnectionResetError, ssl.SSLEOFError):
        is_reset = True
    ((status, _, found),) = responses(bytes(data), "GET")
    return status, None if is_reset else found


def half_close(client):
    socket.socket.shutdown(client, socket.SHUT_WR)  # an SSLSocket's own would drop its session


def outwait(timeouts=2.5):
    time.sleep(timeouts * TIMEOUT)


def open_windows(client):
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
    client.h2.increment_flow_control_window(1 << 30)


# Readers.


def test_readers_that_pause_get_all_of_their_replies(s, open_by):
    sizes = (300_000, 2_500_000, 3_500_000, 4_200_000, LARGE)  # their ends wait in different buffers
    at, argument = s.listeners["http"], b"%d" % LARGE
    with (
        dial(at, request(f"GET /site/?size={LARGE}")) as wsgi,
        dial(at, ask_whole("web", LARGE)) as handler,
        Http2(at) as narrow,
        Http2(at) as wide,
        grpc.insecure_channel(s.listeners["grpc"]) as channel,
        connect(f"ws://{at}/web/?size={LARGE}", proxy=None, compression=None, ping_interval=None) as chat,
    ):
        rows = channel.unary_stream("/test.Flow/Rows")(argument)
        items = s.stream("web", "rows", LARGE)
        firsts = next(rows), next(items)  # which have only TIMEOUT, so they go before the crowd
        open_windows(wide)
        streams = {client: client.open(head(f"/web/?size={LARGE}")) for client in (narrow, wide)}
        clients = {
            (transport, version, size): open_by(transport, request(f"GET /?size={size}", version=version))
            for transport in TRANSPORTS
            for version in ("1.0", "1.1")
            for size in sizes
        }
        outwait(3.5)
        expected = body(LARGE)
        assert b"".join(chat.recv() for _ in range(LARGE // PIECE)) == expected
        chat.send("still here")
        assert chat.recv() == "still here"
        assert firsts[0] + b"".join(rows) == firsts[1] + b"".join(items) == expected
        assert reply_of(wsgi) == reply_of(handler) == (200, expected)
        assert [client.answer(stream)[1] == expected for client, stream in streams.items()] == [True, True]
    assert [case for case, client in clients.items() if reply_of(client) != (200, body(case[2]))] == []


def test_an_error_in_one_stream_leaves_the_others_on_a_paused_connection(s):
    with Http2(s.listeners["http"]) as client:
        open_windows(client)
        failing = client.open(head("/few/?size=1&gate=neighbour&fail=1"))
        s.noted("neighbour")
        download = open_whole(client, "web", LARGE)
        eventually(lambda: s.app("web")["buffered_bytes"] >= LARGE)
        s.open_gate("neighbour")
        eventually(lambda: s.app("few")["buffered_bytes"] == 0)
        outwait()
        assert client.answer(download)[1] == body(LARGE)
        assert client.answer(failing)[1] is None


def test_the_longest_silent_reader_gives_up_its_place(s):
    at = s.listeners["http"]
    with dial(at, request(f"GET /few/?size={LARGE}", version="1.0")) as first:
        outwait(1)
        with dial(at, request(f"GET /few/?size={LARGE}")) as second:
            outwait()
            assert s.http.get("/few/?size=1").status_code == 200
            assert reply_of(first) == (200, None)
            assert reply_of(second) == (200, body(LARGE))
    eventually(lambda: "another call needed a place in max_calls" in s.log())


def test_readers_that_are_only_slow_keep_their_places(s):
    with contextlib.ExitStack() as stack:
        sent = request(f"GET /few/?size={LARGE}")
        clients = [stack.enter_context(dial(s.listeners["http"], sent, 8192)) for _ in range(2)]
        starts, until = [b"", b""], time.monotonic() + 2.5 * TIMEOUT
        while time.monotonic() < until:
            starts = [start + client.recv(4096) for start, client in zip(starts, clients, strict=True)]
            time.sleep(0.01)
        assert s.http.get("/few/").status_code == 429
        assert list(map(reply_of, clients, starts)) == [(200, body(LARGE))] * 2


def test_stopped_grpc_and_websocket_readers_give_up_their_places(s):
    rows = grpc_message(app="few", handler="rows", payload=b"-1")
    with (
        Http2(s.listeners["grpc"], gives_credit=False) as client,
        dial(s.listeners["http"], WEBSOCKET.format("/few/?size=100000").encode()) as chat,
    ):
        stream = client.open(grpc_head("/app_supervisor.v1.Gateway/Stream"), rows)
        eventually(lambda: s.app("few")["calls_in_flight"] == 2)
        with contextlib.ExitStack() as others:
            for _ in range(2):
                eventually(lambda: s.http.get("/few/").status_code == 200)
                newcomer = dial(s.listeners["http"], request("GET /few/?size=1&gate=never"))
                assert others.enter_context(newcomer).recv(12) == b"HTTP/1.1 200"
        assert client.answer(stream)[1] is None
        with pytest.raises(ConnectionResetError):
            while chat.recv(1 << 20):
                pass


def test_a_quiet_stream_keeps_its_place_only_if_its_client_answers_pings(s):
    said = queue.SimpleQueue()
    with grpc.insecure_channel(s.listeners["grpc"]) as channel, Http2(s.listeners["grpc"]) as stopped:
        chat = channel.stream_stream("/test.Flow/Chat")
        quiet = chat(iter(said.get, None))
        outwait(1)
        stream = stopped.open(grpc_head("/test.Flow/Chat"), end=False)
        eventually(lambda: s.app("rpc")["calls_in_flight"] == 2)
        eventually(lambda: chat(iter([])).code() == grpc.StatusCode.OK)
        assert stopped.answer(stream)[1] is None
        said.put(b"still here")
        said.put(None)
        assert list(quiet) == [b"still here"]


def test_a_stopped_reader_gives_up_its_memory_and_not_its_neighbour(s):
    size = 20_000_000
    with Http2(s.listeners["http"]) as client:
        open_windows(client)
        stopped = open_whole(client, "tight", size)
        neighbour = client.open(head(f"/web/?size={LARGE}"))
        eventually(lambda: s.app("tight")["buffered_bytes"] >= size)
        assert s.call("tight", "whole", size, timeout=60) == body(size)  # its reply waits for room
        assert client.answer(stopped)[1] is None
        assert client.answer(neighbour)[1] == body(LARGE)
    with dial(s.listeners["http"], ask_whole("tight", size)) as one:
        eventually(lambda: s.app("tight")["buffered_bytes"] >= size)
        outwait()
        assert failure(s.call, "tight", "take", bytes(40 << 20)).reason == "overloaded"  # no cut would help
        assert s.app("tight")["buffered_bytes"] >= size
        assert s.call("tight", "take", bytes(size), timeout=60) == digest(bytes(size))
        assert reply_of(one) == (200, None)


def test_so_does_one_whose_reply_is_larger_than_all_of_max_buffered(s):
    size, patient = 40_000_000, {"Call-Timeout": "60"}
    with dial(s.listeners["http"], ask_whole("tight", size)) as stopped:
        eventually(lambda: s.app("tight")["buffered_bytes"] >= size)
        assert eventually(
            lambda: (reply := s.http.post("/tight/whole", json=size, headers=patient)).is_success and reply
        ).content == body(size)
        assert reply_of(stopped) == (200, None)


def test_a_stopped_reader_gives_up_its_thread_and_its_key(s):
    at = s.listeners["http"]
    with (
        dial(at, request("GET /site/?size=-1")) as threaded,
        dial(at, request("GET /web/?size=-1", "Call-Key: k")) as keyed,
    ):
        starts = threaded.recv(1), keyed.recv(1)
        assert s.http.get("/site/?size=9", headers={"Call-Timeout": "60"}).content == body(9)
        assert s.call("web", "whole", 9, key="k", timeout=60) == body(9)
        assert reply_of(threaded, starts[0]) == reply_of(keyed, starts[1]) == (200, None)


@pytest.mark.parametrize("transport", ["tcp", "tls"])
@pytest.mark.parametrize("framing", [("1.0", ""), ("1.1", ""), ("1.1", "&lengths=1")], ids=str)
def test_a_reply_that_fails_part_way_never_looks_whole(open_by, transport, framing):
    sent = request(f"GET /?size={2 * PIECE}&fail=1{framing[1]}", version=framing[0])
    assert reply_of(open_by(transport, sent)) == (200, None)


def test_nor_does_one_whose_front_is_killed(serve):
    s = serve('[apps.web]\napp = "flowing:app"')
    with dial(s.listeners["http"], request("GET /web/?size=9&gate=never", version="1.0")) as client:
        start = read_until(client, body(9))
        s.front.kill()
        assert reply_of(client, start) == (200, None)


# Half-closes.


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_client_that_half_closes_gets_all_of_its_reply(s, open_by, transport):
    size, clients = 40 * PIECE, []
    for version, more in (("1.0", ""), ("1.1", ""), ("1.1", "&lengths=1")):
        sent = request(f"GET /?size={size}&gate={transport}{more}", version=version)
        half_close(early := open_by(transport, sent))
        start = read_until(late := open_by(transport, sent), b"\r\n\r\n")
        half_close(late)
        clients += [(early, b""), (late, start)]
    s.noted(transport, len(clients))
    outwait(0.2)
    s.open_gate(transport)
    assert [reply_of(*client) == (200, body(size)) for client in clients] == [True] * len(clients)
    half_close(upload := open_by(transport, request("PUT /", "Content-Length: 900000", data=body(900_000))))
    assert reply_of(upload) == (200, digest(body(900_000)))


def test_so_does_one_over_http2(s):
    with Http2(s.listeners["http"]) as client:
        fits, other = (client.open(head(f"/web/?size={size}&gate=h2")) for size in (9, 10))
        unfinished = client.open(head("/web/", "PUT"), b"x", end=False)
        s.noted("h2", 2)
        half_close(client.socket)
        s.open_gate("h2")
        client.events += client.h2.receive_data(read_to_end(client.socket))
        assert [client.answer(one)[1] for one in (fits, other, unfinished)] == [body(9), body(10), None]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_quiet_stream_learns_that_its_client_has_left(s, open_by, transport, version):
    gate = f"quiet-{transport}-{version}"
    with open_by(transport, request(f"GET /?size=9&events=1&gate={gate}", version=version)) as client:
        read_until(client, body(9) + (b"\r\n" if version == "1.1" else b""))
    assert s.noted(gate, 2)[1] == "left"


# Senders.


def trickle(send, data):
    step = len(data) // 10 + 1
    for at in range(0, len(data), step):
        time.sleep(TIMEOUT / 4)
        send(data[at : at + step])


def test_a_slow_upload_of_any_size_is_served(s):
    def over_http(line, data):
        with dial(s.listeners["http"], request(line, f"Content-Length: {len(data)}")) as client:
            trickle(client.sendall, data)
            return reply_of(client)[1]

    def over_grpc(path, data):
        with Http2(s.listeners["grpc"]) as client:
            stream = client.open(grpc_head(path), end=False)
            gateway = grpc_message(app="web", handler="take", payload=data)
            trickle(
                lambda piece: client.send(stream, piece, False),
                gateway if "Call" in path else grpc_message(data),
            )
            client.send(stream, b"")
            return client.answer(stream)[1]

    ways = [(over_http, line) for line in ("PUT /web/up", "PUT /site/up", "POST /web/take")]
    ways += [(over_grpc, path) for path in ("/app_supervisor.v1.Gateway/Call", "/test.Flow/Gather")]
    sent = {
        (where, size): background(how, where, body(size)) for how, where in ways for size in (500, 200_000)
    }
    assert [case for case, reply in sent.items() if digest(body(case[1])) not in reply.result()] == []


def test_an_upload_that_stops_times_out(s):
    at = s.listeners["http"]
    starts = [("Content-Length: 9", b"x"), ("Content-Length: 900000", b"x")]
    starts.append(("Transfer-Encoding: chunked", b"1\r\nx\r\n"))
    with contextlib.ExitStack() as stack:
        clients = {
            (path, header): stack.enter_context(dial(at, request(f"PUT {path}", header, data=data)))
            for path in ("/web/up", "/site/up", "/web/up?early=1")
            for header, data in starts
        }
        client = stack.enter_context(Http2(at))
        assert client.answer(client.open(head("/web/up?early=1", "PUT"), b"x", end=False))[1] is None
        for (path, header), client in clients.items():
            status, reply = reply_of(client)
            has_begun = "early" in path and header != starts[0][0]
            assert (status, reply and json.loads(reply)["reason"]) == (
                (200, None) if has_begun else (504, "deadline_exceeded")
            )


@pytest.mark.parametrize("size", [500, 200_000, 900_000])
def test_a_whole_request_is_served_though_its_client_leaves_at_once(s, size):
    sent = request(f"PUT /site/?name=left-{size}", f"Content-Length: {size}", data=body(size))
    dial(s.listeners["http"], sent).close()
    assert s.noted(f"left-{size}") == [digest(body(size)).decode()]


@pytest.mark.parametrize(
    ("rest", "status"), [(b"zz\r\n", 400), (b"200000\r\n" + bytes(2 << 20), 413)], ids=["bad", "large"]
)
def test_a_refusal_part_way_does_not_say_that_nothing_ran(s, rest, status):
    sent = request("PUT /web/", "Transfer-Encoding: chunked", "Expect: 100-continue")
    with dial(s.listeners["http"], sent) as client:
        read_until(client, b"\r\n\r\n")
        client.sendall(b"1\r\nx\r\n" + rest)
        found, reply = reply_of(client)
    assert (found, json.loads(reply)["reason"], json.loads(reply)["retryable"]) == (
        status,
        "interrupted",
        False,
    )


def test_nor_does_one_of_a_client_stream(s):
    with grpc.insecure_channel(s.listeners["grpc"]) as channel:
        call = channel.stream_unary("/test.Flow/Gather").future(iter([b"x", bytes(2 << 20)]))
        error = error_from(call)
    assert (error.reason, error.code, error.retryable) == ("interrupted", "RESOURCE_EXHAUSTED", False)


@pytest.mark.parametrize(
    "query", ["size=2&lengths=2", "size=2&lengths=1&status=204", "size=2&lengths=1&status=304"]
)
def test_http2_clients_get_only_lengths_that_they_accept(s, query):
    with Http2(s.listeners["http"]) as client:
        has_body = "status" not in query
        assert client.answer(client.open(head(f"/web/?{query}")))[1] == body(2) * has_body
        (response,) = (event for event in client.events if isinstance(event, h2.events.ResponseReceived))
    assert [value for name, value in response.headers if name == "content-length"] == ["2"] * has_body


@pytest.mark.parametrize(
    "headers", ["content-length:2+content-length:02", "content-length:5+transfer-encoding:chunked", "a/b:1"]
)
def test_odd_headers_that_uvicorn_sends_do_not_break_a_reply(s, headers):
    path = f"/web/?size=2&headers={headers}"
    with Http2(s.listeners["http"]) as client:
        fields, reply = client.answer(client.open(head(path)))
    assert (reply, "a/b" in fields) == (body(2), False)
    with dial(s.listeners["http"], request(f"GET {path}")) as client:
        assert body(2) in read_to_end(client).partition(b"\r\n\r\n")[2]
