"""Folders that the front serves for an app."""

import contextlib
import gzip
import os
import random
import signal
import socket
import time
from http.client import HTTPConnection

import httpx
import pytest
from h2.connection import H2Connection
from h2.events import ResponseReceived
from h2.settings import SettingCodes

from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load
from app_supervisor.doors.static.confined import User, open_within
from harness import APPS, background, eventually, http_client

TEXT = b"0123456789" * 10
LARGE = random.Random(0).randbytes(3_000_001)


@pytest.fixture(scope="module")
def s(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    for name in ("files/sub", "files/.git", "files-private", "root"):
        (folder / name).mkdir(parents=True)
    for name in ("secret", "files-private/secret", "files/.env", "files/.git/config", "root/.env"):
        (folder / name).write_text("SECRET")
    for name, contents in {"a.txt": TEXT, "large.bin": LARGE, "empty": b"", "sub/café 1.txt": TEXT}.items():
        (folder / "files" / name).write_bytes(contents)
    (folder / "root/robots.txt").write_text("robots")
    s = serve_for_module(
        f"""
        [apps.site]
        app = "addressed:wsgi"
        directory = "{folder}"
        env.PYTHONPATH = "{APPS}"
        listen = "127.0.0.1:0"
        hosts = ["site.example"]
        static = {{ "/static/" = "files", "/static/later" = "later", "/" = "root" }}
        """,
        folder=folder,
        server='access_log = "all"',
    )
    s.files, s.address = folder / "files", s.app("site")["listen"][0]
    with http_client(s.address) as s.own:
        yield s


def get(s, name, method="GET", **headers):
    headers = {"accept-encoding": "identity"} | {key.replace("_", "-"): one for key, one in headers.items()}
    return s.own.request(method, f"/static/{name}", headers=headers)


def as_sent(s, target, **headers):
    """With no client in the way that tidies paths, or decodes bodies."""
    with contextlib.closing(HTTPConnection(s.address)) as connection:
        connection.request("GET", target, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read(), reply.headers


def test_files_are_served_wherever_the_app_is(s):
    with httpx.Client(http1=False, http2=True, trust_env=False) as http2:
        for name, contents in {"sub/café 1.txt": TEXT, "large.bin": LARGE, "empty": b""}.items():
            assert get(s, f"{name}?v=1").content == contents
            assert s.http.get(f"/site/static/{name}").content == contents
            assert s.http.get(f"/static/{name}", headers={"host": "site.example"}).content == contents
            assert http2.get(f"http://{s.address}/static/{name}").content == contents
            head = get(s, name, "HEAD")
            assert (head.content, head.headers["content-length"]) == (b"", str(len(contents)))
    eventually(lambda: "GET /static/{file} status=200" in s.log())


def test_the_app_gets_other_methods_and_what_a_folder_at_the_root_lacks(s):
    assert s.own.get("/robots.txt").text == "robots"
    for path in ("/", "/page", "/static", "/staticky/a.txt", "/.env", "/.well-known/x"):
        assert s.own.get(path).json()["PATH_INFO"] == path
    assert get(s, "a.txt", "POST").json()["PATH_INFO"] == "/static/a.txt"
    assert get(s, "missing.txt").status_code == 404


def test_files_and_folders_that_appear_change_or_go_are_seen_at_once(s):
    assert get(s, "later/new.txt").status_code == 404
    (s.folder / "later").mkdir()
    for contents in (b"one", b"two", b"six"):
        (file := s.folder / "later/new.txt").write_bytes(contents)
        os.utime(file, (1e9, 1e9))
        first = get(s, "later/new.txt")
        assert first.content == contents
    eventually(lambda: time.time() > file.stat().st_ctime + 0.1)  # old enough to be kept in memory
    assert get(s, "later/new.txt").content == b"six"
    file.write_bytes(b"ten")
    os.utime(file, (1e9, 1e9))
    assert get(s, "later/new.txt", if_none_match=first.headers["etag"]).content == b"ten"
    file.unlink()
    assert get(s, "later/new.txt").status_code == 404


def test_no_path_leads_out_or_to_a_dotfile_or_a_listing(s):
    links = {"out": s.folder / "secret", "up": "..", "env": ".env", "loop": "loop", "in": "a.txt"}
    for name, target in (links | {"twin": "../files-private", "a.txt.gz": "../secret"}).items():
        (s.files / name).symlink_to(target)
    os.mkfifo(s.files / "fifo")
    for name in (
        *("../secret", "%2e%2e/secret", "..%2fsecret", "sub/../../secret", "..\\secret", "%252e%252e/secret"),
        *(f"/{s.folder}/secret", f"%2f{s.folder}/secret", "a.txt%00", "%ff", "x" * 5000, "a/" * 5000 + "b"),
        *(".env", "%2eenv", ".git/config", "sub/../.env", "", "sub", "sub/", "a.txt/", "a.txt/b"),
        *("out", "up/secret", "env", "loop", "twin/secret", "fifo"),
    ):
        status, body, _ = as_sent(s, f"/static/{name}")
        assert (status, b"SECRET" in body) == (404, False), name
    assert get(s, "in").content == as_sent(s, "/static/a.txt", **{"accept-encoding": "gzip"})[1] == TEXT


@pytest.mark.parametrize("name", ["a.txt", "large.bin"])
def test_validators(s, name):
    etag, date = (get(s, name).headers[key] for key in ("etag", "last-modified"))
    old = "Mon, 01 Jan 2001 00:00:00 GMT"
    for headers, status in [
        ({"if_none_match": etag}, 304),
        ({"if_none_match": f'"other", W/{etag}'}, 304),
        ({"if_none_match": "*"}, 304),
        ({"if_none_match": etag, "range": "bytes=0-1"}, 304),
        ({"if_none_match": '"other"', "if_modified_since": date}, 200),
        ({"if_modified_since": date}, 304),
        ({"if_modified_since": old}, 200),
        ({"if_modified_since": "1 Jan 99999999999999999999 00:00:00 GMT"}, 200),
        ({"if_match": etag, "if_unmodified_since": old}, 200),
        ({"if_match": f"W/{etag}"}, 412),
        ({"if_unmodified_since": old}, 412),
        ({"range": "bytes=0-1", "if_range": etag}, 206),
        ({"range": "bytes=0-1", "if_range": date}, 206),
        ({"range": "bytes=0-1", "if_range": f"W/{etag}"}, 200),
        ({"range": "bytes=0-1", "if_range": old}, 200),
    ]:
        assert get(s, name, **headers).status_code == status, headers
    assert get(s, name, if_none_match=etag).headers["etag"] == etag


@pytest.mark.parametrize(("name", "whole"), [("a.txt", TEXT), ("large.bin", LARGE)], ids=["small", "large"])
def test_ranges(s, name, whole):
    size = len(whole)
    for asked, start, stop in [
        ("0-0", 0, 1),
        ("7-", 7, size),
        ("-5", size - 5, size),
        (f"-{size + 1}", 0, size),
        (f"{size - 1}-{10**30}", size - 1, size),
        (f"{size // 3}-{size // 2}", size // 3, size // 2 + 1),
    ]:
        reply = get(s, name, range=f"bytes={asked}")
        assert (reply.status_code, reply.content) == (206, whole[start:stop]), asked
        assert reply.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
    past = get(s, name, range=f"bytes={size}-")
    assert (past.status_code, past.headers["content-range"]) == (416, f"bytes */{size}")
    for ignored in ("bytes=5-1", "bytes=a-b", "lines=0-1", "bytes=0-1,5-6", "bytes"):
        assert get(s, name, range=ignored).content == whole


def test_types(s):
    for name, kind in {
        "a.CSS": "text/css; charset=utf-8",
        "a.mjs": "text/javascript; charset=utf-8",
        "a.svg": "image/svg+xml",
        "a.woff2": "font/woff2",
        "a.wasm": "application/wasm",
        "a.tar.gz": "application/gzip",
        "a.svgz": "application/octet-stream",
        "README": "application/octet-stream",
    }.items():
        (s.files / name).touch()
        assert (get(s, name).headers["content-type"], get(s, name).headers.get("content-encoding")) == (
            kind,
            None,
        )


def test_precompressed_variants(s):
    bodies = {None: b"plain", "gzip": gzip.compress(LARGE, 1), "br": b"brotli", "zstd": b"zstd"}
    for suffix, body in zip(("", ".gz", ".br", ".zst"), bodies.values(), strict=True):
        (s.files / f"app.js{suffix}").write_bytes(body)
    tags = set()
    for accepted, encoding in {
        "gzip, deflate, br, zstd": "br",
        "GZIP": "gzip",
        "br;q=0, zstd;q=0.1, gzip;q=0.5": "gzip",
        "*, br;q=0": "zstd",
        "gzip;q=0": None,
        "": None,
    }.items():
        _, body, headers = as_sent(s, "/static/app.js", **{"accept-encoding": accepted})
        assert (headers["content-encoding"], body == bodies[encoding]) == (encoding, True), accepted
        assert (headers["content-type"], headers["vary"]) == (
            "text/javascript; charset=utf-8",
            "Accept-Encoding",
        )
        tags.add(headers["etag"])
    assert len(tags) == 4
    assert get(s, "app.js", accept_encoding="gzip", range="bytes=1-").content == b"lain"
    os.utime(s.files / "app.js.gz", (1e9, 1e9))
    assert get(s, "app.js", accept_encoding="gzip").content == b"plain"


def test_a_download_keeps_its_file_if_that_is_replaced_and_is_cut_if_it_shrinks(s):
    def download(change):
        (file := s.files / "film").write_bytes(LARGE * 10)
        with s.own.stream("GET", "/static/film") as reply:
            change(file)
            return reply.read()

    def replace(file):
        (draft := s.folder / "draft").write_bytes(b"short")
        draft.replace(file)

    assert download(replace) == LARGE * 10
    with pytest.raises(httpx.RemoteProtocolError):
        download(lambda file: os.truncate(file, 1))
    with socket.create_connection(s.address.split(":")) as leaving:
        leaving.sendall(b"GET /static/large.bin HTTP/1.1\r\nhost: x\r\n\r\n")
        leaving.recv(1)
    eventually(lambda: not [file for file in s.front.open_files() if file.path.startswith(str(s.files))])


def test_files_are_served_while_the_app_is_frozen_or_stopped(s):
    os.kill(pid := s.app("site")["pid"], signal.SIGSTOP)
    try:
        assert get(s, "large.bin").content == LARGE
    finally:
        os.kill(pid, signal.SIGCONT)
    assert s.cli("stop", "site").returncode == 0
    assert (get(s, "a.txt").content, s.own.get("/page").status_code) == (TEXT, 503)
    assert s.cli("start", "site").returncode == 0


@pytest.mark.long
def test_a_slow_disk_holds_up_no_other_folder_and_a_token_guards_files(serve, tmp_path):
    for name in ("slow", "quick"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}-file").write_text(name)
    s = serve(
        f"""
        [apps.one]
        app = "sample:app"
        timeout = 2
        static = {{ "/slow" = "{tmp_path}/slow", "/quick" = "{tmp_path}/quick" }}
        [apps.broken]
        app = "missing:app"
        auth = "app"
        static = {{ "/quick" = "{tmp_path}/quick" }}
        """,
        env={"PYTHONPATH": str(APPS / "slow_disk"), "SUPERVISOR_TOKEN": "sesame"},
    )
    assert s.http.get("/one/quick/quick-file").status_code == 401
    assert s.http.get("/broken/quick/quick-file").text == "quick"
    s.http.headers["authorization"] = "Bearer sesame"
    waiting = []
    for count in range(1, 5):  # until all of the folder's threads are stuck
        waiting.append(background(s.http.get, "/one/slow/slow-file"))
        s.noted("disk", count)
    assert s.http.get("/one/quick/quick-file").text == "quick"
    assert s.http.post("/one/echo", json=1).json() == 1
    assert [reply.result().status_code for reply in waiting] == [504] * 4
    s.open_gate("disk")
    assert s.http.get("/one/slow/slow-file").text == "slow"


@pytest.mark.long
def test_downloads_that_nobody_reads_give_way_and_leave_the_apps_caps_alone(serve, tmp_path):
    (tmp_path / "film").write_bytes(LARGE)
    # The timeout also bounds each read of the disk, and a thousand of those are queued at once.
    s = serve(f'[apps.one]\napp = "sample:app"\ntimeout = 5\nmax_calls = 2\nstatic."/s" = "{tmp_path}"')
    client = H2Connection()
    client.initiate_connection()
    client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
    head = [(":method", "GET"), (":scheme", "http"), (":authority", "localhost"), (":path", "/one/s/film")]
    for stream in range(1, 2200, 2):
        client.send_headers(stream, head, end_stream=True)
    with socket.create_connection(s.listeners["http"].split(":"), timeout=40) as stopped:
        stopped.sendall(client.data_to_send())
        statuses = []
        while len(statuses) < 1100:
            events = client.receive_data(stopped.recv(1 << 16))
            statuses += [dict(one.headers)[b":status"] for one in events if isinstance(one, ResponseReceived)]
        assert statuses.count(b"200") > 900
        assert s.http.post("/one/echo", json=1).json() == 1
        eventually(lambda: s.http.get("/one/s/film").content == LARGE)
        assert len(s.front.open_files()) < 1100
    eventually(lambda: not [file for file in s.front.open_files() if file.path.endswith("/film")])


def test_an_app_with_a_user_is_served_only_what_that_user_may_read(tmp_path):
    (tmp_path / "file").touch(0o644)
    owner, stranger = User(os.geteuid(), frozenset()), User(os.geteuid() + 1, frozenset())
    os.close(open_within(str(tmp_path), "file", owner)[0])
    with pytest.raises(PermissionError):  # it may read the file, but not enter the folder
        open_within(str(tmp_path), "file", stranger)
    os.close(open_within("/etc", "passwd", stranger)[0])


@pytest.mark.parametrize(
    ("static", "message"),
    [
        ('"files"', "should be a table"),
        ('{ static = "files" }', "'static' is not the start of a URL's path"),
        ('{ "/a/../b" = "files" }', "is not the start of a URL's path"),
        ('{ "/a" = "" }', "a path can't be empty"),
        ('{ "/a" = 1 }', "should be text"),
    ],
)
def test_a_mistake_is_named(tmp_path, static, message):
    (tmp_path / "apps.toml").write_text(f'[apps.a]\napp = "a:b"\nstatic = {static}')
    with pytest.raises(ConfigError, match=f"apps.a.static.*{message}"):
        load(str(tmp_path / "apps.toml"))
