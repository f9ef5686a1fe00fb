"""The HTTP door, byte by byte: the same requests go to it and to uvicorn, and the answers are compared."""

import hashlib
import itertools
import json
import os
import re
import socket
import sys

import pytest
from websockets.sync.client import connect

from beside_uvicorn import uvicorn
from harness import APPS, eventually
from on_the_wire import WEBSOCKET, Http2, dial, frame, read_to_end, read_until, responses

names = (f"socket{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def s(serve_for_module):
    apps = '[apps.bare]\napp = "bare:app"\nhosts = ["localhost"]\n[apps.one]\napp = "sample:app"'
    return serve_for_module(apps)


@pytest.fixture(scope="module")
def servers(s):
    options = ("--http", "httptools", "--ws", "websockets-sansio", "--lifespan", "off")
    with uvicorn(sys.executable, "bare:app", *options, cwd=APPS, env=s.env) as client:
        client.get("/")
        yield s.listeners["http"], f"127.0.0.1:{client.base_url.port}"


def request(line="GET /", *headers, body="", version="1.1"):
    return "\r\n".join([f"{line} HTTP/{version}", "Host: localhost", *headers, "", body])


LAST = request("GET /last", "Connection: close")
CHUNKED = "Transfer-Encoding: chunked"


def ask(address, text, half_close=False):
    """All that a server says, apart from the headers that must differ."""
    methods = re.findall(r"([A-Z]+) \S+ HTTP/", text)
    with dial(address, text.encode("latin-1")) as client:
        if half_close:
            client.shutdown(socket.SHUT_WR)
        return [
            (status, [pair for pair in headers if pair[0] not in (b"date", b"server", b"call-id")], body)
            for status, headers, body in responses(read_to_end(client), *methods)
        ]


SAME = {
    "pipelined": request("GET /a")
    + request("POST /b", "Content-Length: 2", body="hi")
    + request("GET /c") * 50,
    "chunked": request("POST /", CHUNKED, body="2\r\nab\r\n1;name=value\r\nc\r\n0\r\n\r\n"),
    "empty chunked": request("POST /", CHUNKED, body="0\r\n\r\n"),
    "large": request("PUT /", "Content-Length: 3000000", body="x" * 3_000_000),
    "unread body": request("PUT /?unread=1", "Content-Length: 3000000", body="x" * 3_000_000),
    "a padded length": request("PUT /?size=1", f"Content-Length: {'0' * 5000}1", body="x"),
    "body on GET": request("GET /", "Content-Length: 1", body="x"),
    "expect, with the body": request("PUT /", "Expect: 100-continue", "Content-Length: 1", body="x"),
    "HEAD": request("HEAD /"),
    "HEAD of a stream": request("HEAD /?chunks=2"),
    "204": request("GET /?status=204&size=0&chunks=0"),
    "304": request("GET /?status=304&size=0&chunks=0"),
    "no phrase": request("GET /?status=599"),
    "stream": request("GET /?chunks=3"),
    "empty stream": request("GET /?chunks=1&size=0"),
    "large reply": request("GET /?size=5000000"),
    "the app chunks": request("GET /?chunks=1&header=transfer-encoding:chunked"),
    "the app closes": request("GET /?header=connection:close"),
    "short reply": request("GET /?size=5&length=6"),
    "the client closes": request("GET /", "Connection: close"),
    "HTTP/1.0": request(version="1.0"),
    "HTTP/1.0 keep-alive": request("GET /", "Connection: keep-alive", version="1.0"),
    "absolute target": request("GET http://localhost/a%2Fb?x=1#part"),
    "odd method": request("PROPFIND /"),
    "odd headers": request("GET /", "A:", "A:  b \t", "b: \xff"),
    "blank line first": "\r\n" + request(),
    "proxies": request("GET /", "X-Forwarded-For: 1.1.1.1, [2001:db8::1]:80", "X-Forwarded-For: 127.0.0.1"),
    "proxy's port": request("GET /", "X-Forwarded-For: 203.0.113.7:5", "X-Forwarded-Proto: gopher"),
    "h2c offer": request("GET /", "Connection: Upgrade", "Upgrade: h2c") + LAST,
}


@pytest.mark.parametrize("case", SAME)
def test_answers_are_uvicorns(servers, case):
    ours, theirs = servers
    if case == "h2c offer":  # uvicorn drops what is pipelined behind one
        assert [status for status, *_ in ask(ours, SAME[case])] == [200, 200]
        return
    answers = ask(ours, SAME[case] + LAST)
    assert answers
    assert answers == ask(theirs, SAME[case] + LAST)


BAD = {
    "two lengths": request("POST /", "Content-Length: 1", "Content-Length: 2", body="ab"),
    "the same length twice": request("POST /", "Content-Length: 1", "Content-Length: 1", body="a"),
    "a length and chunks": request("POST /", "Content-Length: 5", CHUNKED, body="0\r\n\r\n"),
    "chunks and a length": request("POST /", CHUNKED, "Content-Length: 5", body="0\r\n\r\n"),
    "a signed length": request("POST /", "Content-Length: +1", body="a"),
    "a huge length": request("POST /", "Content-Length: " + "9" * 30),
    "another coding": request("POST /", "Transfer-Encoding: gzip", body="a"),
    "a bad chunk": request("POST /", CHUNKED, body="zz\r\n"),
    "a space before the colon": request("GET /", "A : b"),
    "a folded header": request("GET /", "A: b", " c"),
    "a bare line feed": request("GET /", "A: b\nC: d"),
    "a NUL": request("GET /", "A: \0"),
    "a target that is not ASCII": request("GET /\xff"),
    "CONNECT": request("CONNECT localhost:80", "Connection: close"),
}


@pytest.mark.parametrize("case", BAD)
def test_what_uvicorn_refuses_is_refused(servers, case):
    ours, theirs = (ask(address, BAD[case], half_close=True) for address in servers)
    assert [status for status, *_ in ours] == [status for status, *_ in theirs] == [400]
    assert json.loads(ours[0][2])["reason"] == "invalid_request"


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (request("GET /", "Host: other.example"), 400),
        (request("GET /", "host: localhost", version="1.0"), 400),
        (request("POST /", "Transfer-Encoding: foo, chunked", body="0\r\n\r\n"), 501),
        (request("POST /", "Transfer-Encoding: gzip", CHUNKED, body="0\r\n\r\n"), 501),
        (request("POST /", "Transfer-Encoding: chunked, chunked", body="0\r\n\r\n"), 400),
        (request("BAN /"), 501),
        (request("GETS /"), 501),
        (request("PLAY /"), 501),
        ("\x16\x03\x01\x02\x00\x01", 400),
        ("hello\r\n\r\n", 400),
    ],
)
def test_what_rfc_9112_forbids_is_refused_and_ends_its_connection(s, text, status):
    with dial(s.listeners["http"], (text + request()).encode() if status == 501 else text.encode()) as client:
        ((found, _, body),) = responses(read_to_end(client), "GET", "GET")
    assert (found, json.loads(body)["reason"]) == (status, "invalid_request")


def test_an_absolute_target_names_the_app(servers):
    ((_, _, body),) = ask(
        servers[0], LAST.replace("localhost", "[::1]").replace("/last", "http://localhost:1/a")
    )
    assert (json.loads(body)["path"], json.loads(body)["headers"][0]) == ("/a", ["host", "localhost:1"])
    text = request("POST http://127.0.0.1/one/echo", "Content-Length: 1", "Connection: close", body="7")
    assert ask(servers[0], text)[0][2] == b"7"


def test_requests_before_a_bad_one_are_answered_and_those_after_it_are_not(servers):
    answers = ask(servers[0], request() + BAD["two lengths"] + request())
    assert [status for status, *_ in answers] == [200, 400]


def test_a_client_that_has_finished_sending_gets_its_answers(s, servers):
    ours, theirs = (ask(address, request(), half_close=True) for address in servers)
    assert ours == theirs != []
    with dial(servers[0], (request("GET /?gate=half") + request()).encode()) as client:
        client.shutdown(socket.SHUT_WR)
        s.noted("half")
        s.open_gate("half")
        assert [status for status, *_ in responses(read_to_end(client), "GET", "GET")] == [200, 200]
    unfinished = request("POST /", "Content-Length: 2", body="a")
    assert [ask(address, unfinished, half_close=True) for address in servers] == [[], []]


def test_trailers_never_become_headers(servers):
    text = request("POST /", CHUNKED, "Connection: close", body="1\r\na\r\n0\r\nAuthorization: x\r\n\r\n")
    ((_, _, body),) = ask(servers[0], text)
    assert json.loads(body)["body"] == hashlib.sha256(b"a").hexdigest()
    assert b"uthorization" not in body


def test_http_1_0_is_sent_no_chunks(servers):
    ((_, headers, body),) = ask(servers[0], request("GET /?chunks=2&size=3", version="1.0"))
    assert (b"transfer-encoding" in dict(headers), body) == (False, bytes(9))


@pytest.mark.parametrize("query", ["size=5&length=4", "size=5&length=x", "size=5&length=7&chunks=1"])
def test_a_reply_that_belies_its_length_is_never_whole(servers, query):
    with dial(servers[0], request(f"GET /?{query}").encode()) as client:
        assert [body for *_, body in responses(read_to_end(client), "GET")] in ([], [None])


def test_a_body_that_was_never_asked_for_is_not_taken_from_the_next_request(servers):
    text = request("PUT /?unread=1", "Expect: 100-continue", "Content-Length: 9")
    ((status, headers, _),) = ask(servers[0], text)
    assert (status, dict(headers)[b"connection"]) == (200, b"close")


@pytest.mark.parametrize(
    "framing", [("Content-Length: 5", '"one"'), (CHUNKED, '2\r\n"o\r\n3\r\nne"\r\n0\r\n\r\n')]
)
def test_an_offer_to_upgrade_loses_no_body(servers, framing):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk", framing[0])
    handler = request("POST /one/echo", *offer, body=framing[1]).replace("localhost", "127.0.0.1")
    called, routed, _ = ask(servers[0], handler + request("POST /", *offer, body=framing[1]) + LAST)
    assert called[2] == b'"one"'
    assert json.loads(routed[2])["body"] == hashlib.sha256(b'"one"').hexdigest()


def test_every_reply_carries_its_calls_id(s):
    replies = [s.http.get(path) for path in ("/bare/", "/bare/?chunks=1", "/bare", "/nope", "/openapi.json")]
    replies += [s.http.post(f"/one/{handler}", json=1) for handler in ("echo", "count", "fail", "nope")]
    ids = [reply.headers["call-id"] for reply in replies]
    assert len(set(ids)) == len(ids)
    assert [reply.json()["call_id"] for reply in (replies[3], *replies[-2:])] == [ids[3], *ids[-2:]]


def head(method="GET", path="/", *more, host="localhost"):
    return [(":method", method), (":scheme", "http"), (":authority", host), (":path", path), *more]


def test_http2_by_prior_knowledge(s):
    with Http2(s.listeners["http"]) as client:
        waiting = client.open(head("GET", "/?gate=http2"))
        large = os.urandom(3 << 20)
        fields, body = client.answer(
            client.open(head("PUT", "/", ("cookie", "a=1"), ("cookie", "b=2")), large)
        )
        seen = json.loads(body)
        assert (seen["http_version"], seen["body"]) == ("2", hashlib.sha256(large).hexdigest())
        assert seen["headers"] == [["host", "localhost"], ["cookie", "a=1; b=2"]]
        assert fields.keys() == {":status", "x-mixed-case", "content-length", "call-id", "date"}
        for path, status, expected in [
            ("/?size=3000000&header=connection:close", "200", bytes(3_000_000)),
            ("/?size=3&chunks=2&header=transfer-encoding:chunked", "200", bytes(9)),
            ("/?size=0&status=204&chunks=0", "204", b""),
        ]:
            fields, body = client.answer(client.open(head("GET", path)))
            assert (fields[":status"], body) == (status, expected)
        assert client.answer(client.open(head("HEAD")))[1] == b""
        assert client.answer(client.open(head("GET", "/?size=5&length=6")))[1] is None
        assert client.answer(client.open(head("PUT", "/?unread=1"), large))[0][":status"] == "200"
        assert client.answer(client.open(head("POST", "/one/raw", host="[::1]"), large))[1] == large
        assert (
            client.answer(client.open(head("POST", "/one/count", host="[::1]"), b"1"))[1] == b'{"result":0}\n'
        )
        assert (
            client.answer(client.open(head("POST", "/one/pid", host="evil.example")))[0][":status"] == "401"
        )
        s.open_gate("http2")
        assert client.answer(waiting)[0][":status"] == "200"
    eventually(lambda: all(app["buffered_bytes"] == 0 for app in s.status()["apps"]))


TEXT, BINARY, CLOSE, PING = 1, 2, 8, 9
ENDINGS = {
    "the client closes": frame(CLOSE, (4000).to_bytes(2) + b"bye"),
    "with no code": frame(CLOSE),
    "with a bad code": frame(CLOSE, (1005).to_bytes(2)),
    "with a bad reason": frame(CLOSE, (1000).to_bytes(2) + b"\xff"),
    "after a ping": frame(PING, b"hi") + frame(CLOSE),
    "the app closes": frame(TEXT, b"close"),
    "the app closes plainly": frame(TEXT, b"close plainly"),
    "the app returns": frame(TEXT, b"return"),
    "the client vanishes": b"",
    "in a frame": frame(TEXT, b"abc")[:-1],
    "text that is not UTF-8": frame(TEXT, b"\xff"),
    "an unknown opcode": frame(3),
    "no mask": b"\x81\x01a",
    "a stray fragment": frame(0, b"a"),
    "a message too large": b"\x82\xff" + ((16 << 20) + 1).to_bytes(8) + bytes(4),
}


@pytest.mark.parametrize("case", ENDINGS)
def test_websockets_end_as_under_uvicorn(s, servers, case):
    def converse(address):
        name = next(names)
        with dial(address, WEBSOCKET.format(f"/?name={name}").encode()) as client:
            assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 101")
            client.sendall(frame(TEXT, b"\xc3", final=False) + frame(0, b"\xa9"))
            assert read_until(client, b"\xa9") == b"\x81\x02\xc3\xa9"
            client.sendall(ENDINGS[case])
            heard = b""
            if case.startswith("the app closes"):
                heard = client.recv(100)
                client.sendall(frame(CLOSE, heard[2:]))
            elif case in ("the client vanishes", "in a frame"):
                client.shutdown(socket.SHUT_WR)
            heard += read_to_end(client)
        return heard, case != "the app returns" and s.noted(name)

    assert converse(servers[0]) == converse(servers[1])


@pytest.mark.parametrize(
    "change",
    [("/", "/?refuse=1"), ("Version: 13", "Version: 8"), ("AAAAAAAAAAAAAAAAAAAAAA==", "short")],
    ids=["by the app", "an old version", "a bad key"],
)
def test_handshakes_are_refused_as_under_uvicorn(servers, change):
    ours, theirs = (ask(address, WEBSOCKET.format("/").replace(*change, 1)) for address in servers)
    assert (ours[0][0], ours[0][2]) == (theirs[0][0], theirs[0][2])


def test_messages_sent_just_before_a_close_all_arrive(s):
    texts, name = [str(number) for number in range(300)], next(names)
    data = b"".join(frame(TEXT, text.encode()) for text in texts) + frame(CLOSE, (1000).to_bytes(2))
    with dial(s.listeners["http"], WEBSOCKET.format(f"/?quiet=1&name={name}").encode() + data) as client:
        assert b"call-id: " in read_to_end(client)
    assert s.noted(name, 301) == [*texts, "left with 1000"]


@pytest.mark.parametrize("compression", ["deflate", None])
def test_large_messages_cross_whole(s, compression):
    url = f"ws://{s.listeners['http']}/bare/"
    with connect(url, proxy=None, max_size=None, compression=compression) as chat:
        assert ("Sec-WebSocket-Extensions" in chat.response.headers) == bool(compression)
        for message in ("é" * 300_001, os.urandom(300_000), bytes(16 << 20), b""):
            chat.send(message)
            assert chat.recv() == message
        eventually(lambda: s.app("bare")["buffered_bytes"] < 1000)  # its head
