"""In an upgrade, each connection and each app moves to the new front as soon as its own calls have ended."""

import http.client
import json
import ssl
import time

import pytest

import certificates
from harness import APPS, alive, background, eventually
from on_the_wire import dial, read_to_end, read_until, responses

STREAMING = """
import json, os
from scratch import await_at

async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    size, more = 0, True
    while more:
        message = await receive()
        size, more = size + len(message["body"]), message["more_body"]
    await send({"type": "http.response.start", "status": 200, "headers": []})
    if scope["method"] == "GET":
        await send({"type": "http.response.body", "body": b" ", "more_body": True})
        await await_at("end")
    seen = {"pid": os.getpid(), "size": size, "where": [scope[key] for key in ("scheme", "client", "server")]}
    await send({"type": "http.response.body", "body": json.dumps(seen).encode() + b" " * size})
"""
LARGE = bytes(3 << 20)


@pytest.fixture
def streaming(serve, tmp_path):
    def streaming(tls):
        (tmp_path / "streaming.py").write_text(STREAMING)
        certificates.make(tmp_path)
        server = f'tls_cert = "{tmp_path}/cert.pem"\ntls_key = "{tmp_path}/key.pem"' * tls
        apps = '[apps.one]\napp = "streaming:app"'
        return serve(apps, server=server, directory=tmp_path, env={"PYTHONPATH": str(APPS)})

    return streaming


@pytest.mark.parametrize("tls", [False, True])
def test_a_kept_connections_next_request_is_answered_by_the_new_front(streaming, tmp_path, tls):
    s = streaming(tls)
    old = s.front

    def connect():
        if not tls:
            return http.client.HTTPConnection(s.listeners["http"], timeout=60)
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        return http.client.HTTPSConnection(s.listeners["http"], timeout=60, context=context)

    def ask(connection, method, body=None):
        connection.request(method, "/one/", body)
        return json.load(connection.getresponse())

    def stream_and_ask_again():
        connection = connect()
        return ask(connection, "GET"), ask(connection, "POST", LARGE)

    idle, unused = connect(), connect()
    before = ask(idle, "POST")
    unused.connect()
    streams = [background(stream_and_ask_again) for _ in range(5)]
    s.noted("end", 5)
    for _ in range(2):
        s.upgrade()
    new = s.app("one")["pid"]
    s.open_gate("end")
    for first, second in (stream.result() for stream in streams):
        assert first["pid"] == before["pid"]
        assert second == {"pid": new, "size": len(LARGE), "where": first["where"]}
    eventually(lambda: not alive(before["pid"]))
    assert ask(idle, "POST") == before | {"pid": new}
    assert ask(unused, "POST")["pid"] == new
    eventually(lambda: not alive(old.pid) and len(s.fronts()) == 1)


def test_a_tls_handshake_that_ends_after_the_takeover_reaches_the_new_front(streaming, tmp_path):
    s = streaming(tls=True)
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    with dial(s.listeners["http"]) as plain:
        eventually(lambda: any(one.raddr == plain.getsockname() for one in s.front.net_connections()))
        s.upgrade()
        with context.wrap_socket(plain, server_hostname="localhost") as client:
            client.sendall(b"POST /one/ HTTP/1.1\r\nHost: localhost\r\n\r\n")
            ((_, _, body),) = responses(read_to_end(client), "POST")
    assert json.loads(body)["pid"] == s.app("one")["pid"]


def test_a_request_that_is_pipelined_behind_a_stream_is_answered_by_the_new_front(streaming):
    s = streaming(tls=False)
    with dial(s.listeners["http"], b"GET /one/ HTTP/1.1\r\nHost: localhost\r\n\r\n") as client:
        s.noted("end")
        old = s.app("one")["pid"]
        s.upgrade()
        client.sendall(b"POST /one/ HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        s.open_gate("end")
        bodies = [body for _, _, body in responses(read_to_end(client), "GET", "POST")]
    assert [json.loads(body)["pid"] for body in bodies] == [old, s.app("one")["pid"]]


def test_no_app_waits_for_another_apps_upload(serve):
    apps = "".join(f'[apps.{name}]\napp = "sample:app"\n' for name in ("uploaded", "plain", "solo"))
    s = serve(f"drain_timeout = 600\ntimeout = 600\n{apps}exclusive = true")
    old = {app["name"]: app["pid"] for app in s.status()["apps"]}
    head = b"POST /uploaded/echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n"
    with dial(s.listeners["http"], head + b"Expect: 100-continue\r\n\r\n") as upload:
        read_until(upload, b"\r\n\r\n")
        s.upgrade()
        assert s.call("solo", "pid") != old["solo"]
        eventually(lambda: not alive(old["plain"]))
        upload.sendall(b"12")
        assert [(status, body) for status, _, body in responses(read_to_end(upload), "POST")] == [
            (200, b"12")
        ]
    eventually(lambda: len(s.fronts()) == 1)


def test_a_slow_download_outlasts_drain_timeout_and_a_stalled_one_does_not(serve, tmp_path):
    (files := tmp_path / "files").mkdir()
    (files / "large").write_bytes(bytes(size := 24 << 20))
    s = serve(f'[apps.one]\napp = "bare:app"\ndrain_timeout = 0.5\nstatic = {{ "/files" = "{files}" }}')
    old, request = s.front, b"GET /one/files/large HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with dial(s.listeners["http"], request, 1 << 16) as slow, dial(s.listeners["http"], request) as stalled:
        for client in (slow, stalled):
            read_until(client, b"\r\n\r\n")
        s.upgrade()
        received, hurry_at = 0, time.monotonic() + 3
        while piece := slow.recv(1 << 16):
            received += len(piece)
            time.sleep(0.05 * (time.monotonic() < hurry_at))
        assert received == size
        eventually(lambda: not alive(old.pid))
