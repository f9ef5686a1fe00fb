"""WSGI apps behave as under gunicorn, and are kept alive as any other app is."""

import contextlib
import hashlib
import random
import socket
import sys

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from beside_gunicorn import gunicorn, view
from harness import APPS, alive, background, eventually

HOSTED = """
[apps.one]
app = "wsgi_site:site"
threads = 2
[apps.checked]
app = "wsgi_site:checked"
hosts = ["shop.example"]
[apps.bare]
app = "wsgi_site:bare"
"""
BIG = random.Random(1).randbytes(5 << 20)


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(HOSTED)


@pytest.fixture(scope="module")
def stock(s):
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                gunicorn(
                    sys.executable, f"wsgi_site:{app}", cwd=APPS, env=s.env | {"SCRIPT_NAME": f"/{name}"}
                )
            )
            for name, app in (("one", "site"), ("bare", "bare"))
        }


def raw(s, request):
    host, port = s.listeners["http"].split(":")
    client = socket.create_connection((host, port), timeout=30)
    client.sendall(request)
    return client


REQUESTS = [
    (200, "GET", "/one/environ/a%20b/%C3%A9%2Fx%FF?q=%20&q=2", {}),
    (200, "GET", "/one/environ/x", {"headers": [("X-A", "1"), ("X-A", "2"), ("X_A", "3"), ("X-B", b"\xe9")]}),
    (200, "POST", "/one/environ/x", {"json": {"a": 1}}),
    (200, "PUT", "/one/environ/x", {"content": b""}),
    (200, "HEAD", "/one/status/200", {}),
    *((code, "GET", f"/one/status/{code}", {}) for code in (204, 304, 418, 503)),
    (302, "GET", "/one/cookies", {}),
    (200, "GET", "/one/file", {}),
    (206, "GET", "/one/file", {"headers": {"range": "bytes=1000-2999"}}),
    (500, "GET", "/one/broken", {}),
    (404, "GET", "/one/nothing", {}),
    (200, "POST", "/one/digest", {"content": BIG}),
    (200, "POST", "/one/form", {"files": {"file": ("a", BIG)}, "data": {"note": "é"}}),
    *((200, "GET", f"/bare/{case}", {}) for case in ("write", "too-long", "hop-by-hop")),
    (201, "GET", "/bare/late-start", {}),
    (200, "HEAD", "/bare/write", {}),
    (200, "POST", "/bare/lines", {"content": b"one\ntwo\nthree"}),
    (200, "POST", "/bare/lines", {"content": b"line\n" * 100_000}),
]


@pytest.mark.parametrize(("status", "method", "path", "options"), REQUESTS, ids=lambda value: str(value)[:20])
def test_replies_are_as_under_gunicorn(s, stock, status, method, path, options):
    clients = (s.http, stock[path.split("/")[1]])
    ours, theirs = (view(client.request(method, path, **options)) for client in clients)
    for client in clients:
        client.cookies.clear()
    assert ours == theirs
    assert ours[0] == status


def test_the_standard_library_finds_no_fault(s):
    for prefix, headers in (("/checked", {}), ("", {"host": "shop.example"})):
        for method, path in (("GET", "/pid"), ("HEAD", "/pid"), ("GET", "/file"), ("POST", "/digest")):
            body = BIG if method == "POST" else None
            assert s.http.request(method, prefix + path, headers=headers, content=body).status_code == 200
    assert "WSGIWarning" not in s.log()
    assert "AssertionError" not in s.log()


def test_a_chunked_upload_is_read_as_it_comes(s):
    def pieces():
        yield BIG[:1000]
        s.noted("piece")
        yield BIG[1000:50_000]

    assert s.http.post("/one/digest?note", content=pieces()).text == hashlib.sha256(BIG[:50_000]).hexdigest()


def test_an_upload_that_is_cut_short_is_an_error_and_not_an_end(s):
    before = len(s.notes("piece"))
    head = b"POST /one/digest?note HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n"
    with raw(s, head + bytes(5000)):
        s.noted("piece", before + 1)
    s.noted("cut")


def test_each_chunk_leaves_before_the_next_is_made(s):
    with s.http.stream("GET", "/one/drip/drip") as response:
        lines = response.iter_lines()
        assert next(lines) == "first"
        s.open_gate("drip")
        assert list(lines) == ["second"]
    s.noted("drip.closed")


def test_unread_responses_hold_the_app_back_but_not_its_other_requests(s):
    request = b"GET /one/flood/flood HTTP/1.1\r\nhost: localhost\r\n\r\n"
    with raw(s, request), raw(s, request), raw(s, request) as last:
        assert last.recv(12) == b"HTTP/1.1 200"
        assert s.http.get("/one/pid").status_code == 200
        assert len(s.notes("flood")) < 100
    s.noted("flood.closed", 3)


def test_a_response_does_not_wait_for_close_but_a_drain_does(s):
    pid = s.app("one")["pid"]
    assert s.http.get("/one/slow-close/closing").text == "done"
    s.noted("closing")
    s.restart("one")
    assert alive(pid)
    s.open_gate("closing")
    assert s.noted("closing.closed") == [str(pid)]


@pytest.mark.parametrize("case", ["fails", "text", "no-start"])
def test_a_body_that_fails_at_once_is_a_500_and_is_closed(s, case):
    response = s.http.get(f"/bare/{case}")
    assert (response.status_code, response.json()["reason"]) == (500, "handler_error")
    s.noted(f"{case}.closed")


def test_an_app_may_change_its_mind_until_its_first_byte(s):
    response = s.http.get("/bare/recovers")
    assert (response.status_code, response.text) == (503, "sorry")
    assert response.headers["content-type"] == "text/plain"
    with pytest.raises(httpx.RemoteProtocolError):
        s.http.get("/bare/recovers-late")
    s.noted("recovers-late.closed")


def test_a_header_cannot_be_split(s):
    response = s.http.get("/bare/split-header")
    assert response.status_code == 500
    assert "x-b" not in response.headers


def test_a_websocket_handshake_is_a_plain_request(s):
    with pytest.raises(InvalidStatus, match="400"):  # Flask's own answer to one
        connect(f"ws://{s.listeners['http']}/one/pid", proxy=None)


def test_a_queued_request_goes_to_the_replacement(s):
    old = s.app("one")["pid"]
    running = [background(s.http.get, "/one/wait/busy") for _ in range(2)]
    s.noted("busy", 2)
    queued = background(s.http.post, "/one/digest", content=BIG)
    eventually(lambda: s.metric("supervisor_offload_queued", app="one"))
    s.restart("one")
    assert queued.result().text == hashlib.sha256(BIG).hexdigest()
    s.open_gate("busy")
    assert [call.result().text for call in running] == [str(old)] * 2


def test_hung_views_are_blamed_and_their_worker_replaced(serve):
    s = serve('[apps.one]\napp = "wsgi_site:site"\nthreads = 2\nhang_timeout = 1\ntimeouts = { "/wait" = 1 }')
    old = s.app("one")["pid"]
    hung = [background(s.http.get, "/one/wait/never") for _ in range(2)]
    s.noted("never", 2)
    assert s.http.get("/one/pid").json() != old
    assert [call.result().status_code for call in hung] == [504, 504]
    assert "wait_at" in s.incident("one")["summary"]


def test_each_thread_has_a_context_of_its_own_that_lasts(s):
    replies = [s.http.get("/one/context").json() for _ in range(10)]
    assert not any(reply["imported"] for reply in replies)
    assert max(reply["kept"] for reply in replies) > 1


def test_gevents_patches_work_if_they_spare_threads(serve, tmp_path):
    for name, arguments in (("green", ""), ("spared", "thread=False")):
        source = f"from gevent import monkey\nmonkey.patch_all({arguments})\nfrom wsgi_site import site"
        (tmp_path / f"{name}.py").write_text(source)
    apps = '[apps.green]\napp = "green:site"\n[apps.spared]\napp = "spared:site"'
    s = serve(apps, directory=tmp_path, env={"PYTHONPATH": str(APPS)})
    assert "thread=False" in s.app("green")["start_error"]
    waiting = background(s.http.get, "/spared/wait/green")
    s.noted("green")
    assert s.http.post("/spared/digest", content=BIG).text == hashlib.sha256(BIG).hexdigest()
    assert len(s.http.get("/spared/file").content) == 256 * 12_000
    s.open_gate("green")
    assert waiting.result().status_code == 200


def test_each_shape_of_callable_is_told_apart(serve):
    s = serve("""
        [apps.wrapped]
        app = "wsgi_site:wrapped"
        [apps.made]
        app = "wsgi_site:create_app"
        factory = true
        [apps.unmade]
        app = "wsgi_site:create_app"
    """)
    for name in ("wrapped", "made"):
        assert s.http.get(f"/{name}/pid").json() == s.app(name)["pid"]
    assert "set `factory = true`" in s.app("unmade")["start_error"]
