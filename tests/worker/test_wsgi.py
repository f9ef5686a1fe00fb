"""WSGI apps behave as under gunicorn, and are kept alive as any other app is."""

import contextlib
import gzip
import hashlib
import http.client
import os
import random
import socket
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from beside_gunicorn import gunicorn, view
from harness import APPS, alive, background, eventually

HOSTED = """
[apps.one]
app = "wsgi_site:site"
threads = 2
max_spooled = "100MiB"
env = { KEEPS_LOOP = "1" }
[apps.checked]
app = "wsgi_site:checked"
hosts = ["shop.example"]
[apps.bare]
app = "wsgi_site:bare"
max_body = "1MiB"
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
    *((code, "GET", f"/one/status/{code}", {}) for code in (204, 304, 418, 503, 701)),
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


def post_head(length, query=""):
    return (
        f"POST /one/digest?{query} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()
    )


def read_reply(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def get(s, path):
    return raw(s, f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())


def temporary_files(pid):
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it has just been closed
            targets.append(os.readlink(link))
    return [target for target in targets if "/#" in target]


@pytest.mark.parametrize("size", [0, 10, 100_000, len(BIG)])
def test_a_chunked_upload_is_given_its_length(s, size):
    digest = s.http.post(f"/one/digest?note=chunked{size}", content=iter([BIG[:size][:5], BIG[5:size]])).text
    assert s.notes(f"chunked{size}") == [f"{size} {digest}"]
    assert digest == hashlib.sha256(BIG[:size]).hexdigest()


def test_slow_uploads_hold_no_thread_and_one_that_is_cut_never_runs(s):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(raw(s, post_head(len(BIG), "note=slow") + BIG[:-1])) for _ in range(4)]
        assert s.http.get("/one/pid").status_code == 200
        clients.pop().close()
        for client in clients:
            client.sendall(BIG[-1:])
            assert read_reply(client) == (200, hashlib.sha256(BIG).hexdigest().encode())
    assert len(s.notes("slow")) == 3


def test_a_client_that_sends_all_and_leaves_is_served(s):
    raw(s, post_head(len(BIG), "note=left") + BIG).close()
    assert s.noted("left") == [f"{len(BIG)} {hashlib.sha256(BIG).hexdigest()}"]


def test_a_chunked_upload_past_max_body_is_refused(s):
    assert s.http.post("/bare/lines", content=iter([BIG])).json()["reason"] == "too_large"


def test_uploads_past_max_spooled_are_refused_before_they_are_read(s):
    with raw(s, post_head(200 << 20) + BIG * 4), raw(s, post_head(99 << 20)) as second:
        status, body = read_reply(second)
    assert status == 429 and b"max_spooled" in body


def test_each_chunk_leaves_before_the_next_is_made(s):
    with s.http.stream("GET", "/one/drip/drip") as response:
        lines = response.iter_lines()
        assert next(lines) == "first"
        s.open_gate("drip")
        assert list(lines) == ["second"]
    s.noted("drip.closed")


def test_slow_readers_hold_no_thread(s):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(get(s, "/one/export/exported")) for _ in range(5)]
        s.noted("exported", 5)
        assert s.http.get("/one/pid").status_code == 200
        clients.pop().close()
        rows = b"".join(b"%04d" % number * 1000 for number in range(3000))
        assert all(read_reply(client) == (200, rows) for client in clients)
    eventually(lambda: not temporary_files(s.app("one")["pid"]))


def test_an_endless_reply_runs_only_so_far_ahead_and_threads_is_a_bound(s):
    with get(s, "/one/flood/flood") as first, get(s, "/one/flood/flood") as second:
        assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
        assert s.http.get("/one/pid", headers={"Call-Timeout": "1"}).status_code == 504
        assert len(s.notes("flood")) < 80
        assert temporary_files(s.app("one")["pid"])
        for _ in range(60):  # past what was spooled
            assert first.recv(1 << 20, socket.MSG_WAITALL)
    s.noted("flood.closed", 2)
    eventually(lambda: not temporary_files(s.app("one")["pid"]))


def test_files_are_sent_with_no_thread_and_ranges_by_seeking(s):
    with open(s.folder / "film", "wb") as film:
        film.seek(1 << 30)
        film.write(BIG)
    (s.folder / "big").write_bytes(BIG)
    (s.folder / "zipped").write_bytes(gzip.compress(BIG, 1))
    worker = psutil.Process(s.app("one")["pid"])
    before = worker.io_counters().read_chars
    with get(s, "/one/disk/film"), get(s, "/one/disk/film"), get(s, "/one/disk/film") as last:
        assert last.recv(12) == b"HTTP/1.1 200"
        assert s.http.get("/one/disk/film", headers={"Range": "bytes=-100"}).content == BIG[-100:]
    assert worker.io_counters().read_chars - before < 100 << 20
    assert s.http.get("/one/disk/big").content == s.http.get("/one/disk/zipped?unzipped").content == BIG
    assert s.http.head("/one/disk/big").headers["content-length"] == str(len(BIG))
    eventually(lambda: not [file for file in worker.open_files() if file.path.startswith(str(s.folder))])


def test_an_empty_chunk_sends_the_head_and_notices_that_the_client_has_gone(s):
    with get(s, "/one/tail/tail") as client:
        assert client.recv(12) == b"HTTP/1.1 200"
    s.noted("tail")


def test_a_view_may_run_the_loop_of_its_import(s):
    assert s.http.get("/one/loop").text == "awaited"


@pytest.mark.parametrize("settings", ["", "preload_app = true"])
def test_with_one_thread_views_run_on_the_main_one(serve, settings):
    s = serve(f'[apps.one]\napp = "wsgi_site:site"\nthreads = 1\nhang_timeout = 1\n{settings}')
    assert s.http.get("/one/main-thread").json() == [7, "slept", True]
    assert s.http.post("/one/digest", content=BIG).text == hashlib.sha256(BIG).hexdigest()
    old = s.restart("one")["pid"]
    assert s.noted("exited") == ["8"]
    assert s.http.get("/one/wait/never", headers={"Call-Timeout": "0.3"}).status_code == 504
    assert s.http.get("/one/pid").json() != old
    assert "wait_at" in s.incident("one")["summary"]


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
