"""ASGI apps behave as under uvicorn, and are kept alive as any other app is."""

import os
import socket
import sys
import time

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from beside_uvicorn import uvicorn, view
from harness import APPS, alive, background, eventually, failure

HOSTED = """
[apps.one]
app = "web:app"
hosts = ["shop.example"]
[apps.hasty]
app = "web:make_app"
factory = true
timeout = 1
timeouts = { "/wait/long" = 100, "/pid" = 100 }
max_body = 100_000
[apps.joined]
app = "joined:app"
"""


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(HOSTED)


@pytest.fixture(scope="module")
def plain(s):
    with uvicorn(sys.executable, "web:app", "--root-path", "/one", cwd=APPS, env=s.env) as client:
        yield client


def websocket(s, path, **options):
    return connect(f"ws://{s.listeners['http']}{path}", proxy=None, max_size=None, **options)


def raw(s, request):
    host, port = s.listeners["http"].split(":")
    client = socket.create_connection((host, port), timeout=30)
    client.sendall(request)
    return client


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        (
            "GET",
            "/scope/a%20b/%C3%A9%2Fx?q=%20&q=2",
            {"headers": [("X-A", "1"), ("X-A", "2"), ("X-Empty", "")]},
        ),
        ("GET", "/scope/", {"headers": {"X-Forwarded-For": "203.0.113.7", "X-Forwarded-Proto": "https"}}),
        ("GET", "/scope/", {"headers": {"Authorization": "Basic eA=="}}),
        ("HEAD", "/scope/x", {}),
        ("POST", "/scope/x", {"content": b"\0\xff"}),
        ("PUT", "/scope/x", {"content": bytes(range(256)) * 4000}),
        ("PUT", "/scope/x", {"content": [b"chunked", b" body"]}),
        ("POST", "/form", {"files": {"file": ("a.txt", b"x" * 3_000_000)}}),
        ("POST", "/form", {}),
        ("GET", "/cookies", {}),
        ("GET", "/moved", {}),
        ("DELETE", "/nothing", {}),
        ("POST", "/pid", {}),
        ("GET", "/nowhere", {}),
        ("GET", "/", {}),
        ("GET", "/openapi.json", {}),
        ("GET", "/docs", {}),
        ("GET", "/big?size=5000000", {}),
        ("GET", "/download?megabytes=3", {}),
        ("GET", "/fail", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_replies_are_those_of_plain_uvicorn(s, plain, method, path, options):
    for client in (s.http, plain):
        client.cookies.clear()
    assert view(s.http.request(method, f"/one{path}", **options)) == view(
        plain.request(method, path, **options)
    )


def test_a_host_routes_with_no_prefix(s):
    seen = s.http.get("/scope/x", headers={"Host": "Shop.Example:8080"}).json()
    assert (seen["root_path"], seen["path"], seen["url"]) == ("", "/scope/x", "/pid")
    assert failure(s.call, "one", "").reason == "unknown_handler"


def test_routes_and_handlers_share_a_worker(s):
    assert s.http.get("/joined/both").json() == ["joined", {"pool_size": 3}, 3, "joined-db-0"]
    assert s.http.post("/joined/both").json() == s.call("joined", "both") == {"pool_size": 3}


@pytest.mark.parametrize("path", ["/one/torn", "/one/short"])
def test_a_broken_response_is_not_passed_off_as_whole(s, path):
    with pytest.raises(httpx.RemoteProtocolError):
        s.http.get(path)


def test_half_a_gibibyte_moves_each_way_with_flat_memory(s):
    processes = [psutil.Process(pid) for pid in (s.front.pid, s.app("one")["pid"])]
    before, growth = [process.memory_info().rss for process in processes], [0]

    def watched(pieces):
        for piece in pieces:
            yield piece
            growth.extend(
                process.memory_info().rss - then for process, then in zip(processes, before, strict=True)
            )

    assert s.http.post("/one/upload", content=watched([bytes(1 << 20)] * 512)).json() == 512 << 20
    with s.http.stream("GET", "/one/download?megabytes=512") as response:
        assert sum(map(len, watched(response.iter_raw(1 << 20)))) == 512 << 20
    assert max(growth) < 48 << 20


def test_the_timeout_bounds_only_the_wait_for_a_response_to_begin(s):
    def slowly():
        for _ in range(15):
            time.sleep(0.15)
            yield b"x"

    long = background(s.http.get, "/hasty/wait/long")
    with s.http.stream("GET", "/hasty/events?gate=long") as events, websocket(s, "/hasty/socket") as chat:
        lines = events.iter_lines()
        assert next(lines) == "data: first"
        late = background(s.http.get, "/hasty/wait/never")
        assert s.http.post("/hasty/upload", content=slowly()).json() == 15
        assert (late.result().status_code, late.result().json()["reason"]) == (504, "deadline_exceeded")
        s.open_gate("long")
        assert "data: second" in list(lines)
        chat.send("still here")
        assert chat.recv() == "still here"
    assert long.result().status_code == 200


def test_max_body(s):
    for size, status in ((100_000, 200), (100_001, 413)):
        assert s.http.post("/hasty/upload", content=bytes(size)).status_code == status
        assert s.http.post("/hasty/upload", content=iter([bytes(size)])).status_code == status


def test_100_continue_waits_for_the_app_to_ask(s):
    head = b" HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    with raw(s, b"POST /one/nowhere" + head) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 404")
    with raw(s, b"POST /one/upload" + head) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(b"ab")
        assert client.recv(100).startswith(b"HTTP/1.1 200")


def test_a_disconnect_is_a_message_and_not_a_cancellation(s):
    with raw(s, b"GET /one/wait/left HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        s.noted("left")
    with s.http.stream("GET", "/one/events?gate=unheard"):
        s.noted("unheard")
    s.noted("unheard.closed")
    s.open_gate("left")
    assert s.noted("left.finished") == ["True"]
    eventually(lambda: s.app("one")["calls_in_flight"] == s.app("one")["buffered_bytes"] == 0)


def test_websockets(s):
    with websocket(s, "/one/socket", subprotocols=["chat"]) as chat:
        assert (chat.subprotocol, chat.response.headers["x-greeting"]) == ("chat", "hello")
        messages = ["é", b"", "", b"\xff", os.urandom(3 << 20), "é" * 99_999, *map(str, range(2000))]
        sending = background(lambda: [chat.send(message) for message in messages])
        assert [chat.recv() for _ in messages] == messages
        sending.result()
        chat.close(4000, "bye")
    eventually(lambda: "4000 bye" in s.notes("socket.closed"))
    with websocket(s, "/one/socket") as chat, pytest.raises(ConnectionClosed, match=r"4001.*asked to"):
        chat.send("close")
        chat.recv()
    for path, status in [
        ("/one/refused", 403),
        ("/one/denied", 402),
        ("/nope/socket", 401),
    ]:
        with pytest.raises(InvalidStatus) as raised:
            websocket(s, path, origin="https://spa.example")
        assert raised.value.response.status_code == status


def test_a_restart_loses_no_request_and_waits_for_background_tasks(pair):
    s = pair(app="web")
    old = s.app("one")["pid"]
    assert s.http.get("/one/later?gate=task").status_code == 200
    s.noted("task")
    restarts = background(lambda: [s.restart("one") for _ in range(3)])
    while not restarts.done():
        assert s.http.post("/one/upload", content=bytes(200_000)).json() == 200_000
    assert old in s.app("one")["draining_pids"]
    s.open_gate("task")
    assert s.noted("task.finished") == [str(old)]
    eventually(lambda: s.notes("web.life").count("stop") == 3)


@pytest.mark.long
def test_a_websocket_is_told_of_a_restart_once_drain_timeout_has_passed(pair):
    s = pair("drain_timeout = 0.3", app="web")
    with websocket(s, "/one/socket") as chat, pytest.raises(ConnectionClosed, match="1012"):
        s.restart("one")
        chat.recv()


@pytest.mark.parametrize(("path", "pool"), [("def", "anyio"), ("private", "library")])
def test_stuck_endpoints_are_strands(pair, path, pool):
    # Exclusive, or the third call might go to a trial, stick there too, and so show an outage.
    s = pair("timeouts = { '/stuck' = 1 }\nhang_timeout = 1\nexclusive = true", app="web")
    old = s.http.get("/one/pid").json()
    stuck = [background(s.http.get, f"/one/stuck/{path}") for _ in range(2)]
    assert [request.result().status_code for request in stuck] == [504, 504]
    background(s.http.get, f"/one/stuck/{path}")
    assert s.incident("one")["summary"].startswith(
        f"2 of 2 threads in pool {pool} are stranded in scratch.py"
    )
    eventually(lambda: not alive(old))
    assert s.http.get("/one/pid").json() != old


@pytest.mark.long
def test_an_upload_to_a_blocked_worker_goes_whole_to_its_replacement(pair):
    s = pair("hang_timeout = 1", app="web")
    blocked = background(s.http.get, "/one/block")
    s.noted("block")
    assert s.http.post("/one/upload", content=bytes(5 << 20)).json() == 5 << 20
    assert (blocked.result().status_code, blocked.result().json()["reason"]) == (502, "worker_lost")


@pytest.mark.long
def test_auth_app_leaves_tokens_to_the_routes_alone(serve):
    apps = '[apps.own]\napp = "web:app"\nauth = "app"\n[apps.door]\napp = "web:app"\n'
    s = serve(apps + '[apps.joined]\napp = "joined:app"\nauth = "app"', env={"SUPERVISOR_TOKEN": "t"})
    mine = {"Authorization": "Bearer mine", "Origin": "https://other.example"}
    assert ["authorization", "Bearer mine"] in s.http.get("/own/scope/", headers=mine).json()["headers"]
    assert s.http.get("/door/scope/", headers=mine).status_code == 401
    assert "authorization" not in s.http.get("/door/scope/", headers={"Authorization": "Bearer t"}).text
    assert "authorization" not in s.http.get("/own/scope/", headers={"Authorization": "Bearer t"}).text
    assert (s.http.get("/joined/both").status_code, s.http.post("/joined/both").status_code) == (200, 401)


@pytest.mark.long
def test_what_is_not_an_app_is_explained(serve):
    s = serve('[apps.factory]\napp = "web:make_app"\n[apps.number]\napp = "os:SEEK_SET"')
    assert "set `factory = true`" in s.app("factory")["start_error"]
    assert "is int, not an app_worker.App or an ASGI app" in s.app("number")["start_error"]
