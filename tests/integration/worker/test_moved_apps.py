"""A visitor's whole stay, across a restart, here and under the usual server. Each app has its virtualenv."""

import base64
import contextlib
import hashlib
import json
import os
import random
import shutil
import socket

import httpx
import pytest
from websockets.sync.client import connect

import beside_gunicorn
from beside_uvicorn import uvicorn
from comparing import steady
from programs import OWN_APPS, sh, virtualenv

FRIEND, STRANGER = {"origin": "https://shop.example"}, {"origin": "https://evil.example"}
FILE = random.Random(1).randbytes(3 << 20)
DIGEST = hashlib.sha256(FILE).hexdigest()
ENV = {"PYTHONHASHSEED": "1", "RADICALE_CONFIG": "radicale.ini"}


class Visitor:
    """Keeps its cookies, and a record of each reply. `start` starts the server anew, and gives its URL."""

    def __init__(self, client, start):
        self.client, self._start, self.seen = client, start, []
        self.restart()

    def restart(self):
        self.client.base_url = self._start()

    def ask(self, status, method, path, **options):
        reply = self.client.request(method, path, **options)
        assert reply.status_code == status, (method, path, reply.text[:2000])
        self.seen.append((method, steady(beside_gunicorn.view(reply))))
        return reply

    def check_cors(self, path, allowed, refused):
        for origin, status in ((FRIEND, allowed), (STRANGER, refused)):
            reply = self.ask(
                status, "OPTIONS", path, headers=origin | {"access-control-request-method": "POST"}
            )
            named = reply.headers.get("access-control-allow-origin") == origin["origin"]
            assert named == (origin is FRIEND)


@pytest.fixture
def compare(serve, tmp_path):
    """Run `visit` on a copy of `folder` under each server. Returns our supervisor."""

    def compare(visit, python, target, folder, wsgi):
        assert not {"protobuf", "ngh2", "grpcio"} & set(sh(python, "-m", "pip", "list").split())
        ours, theirs = (shutil.copytree(folder, tmp_path / name) for name in ("ours", "theirs"))
        table = f'[apps.one]\napp = "{target}"\npython = "{python}"\nlisten = "127.0.0.1:0"'
        s, records = serve(table, directory=ours, env=ENV, start=False), []

        def start_ours():
            s.restart("one") if s.process else s.start()
            return f"http://{s.app('one')['listen'][0]}"

        def start_theirs():
            running.close()
            usual = beside_gunicorn.gunicorn if wsgi else uvicorn
            client = running.enter_context(usual(python, target, cwd=theirs, env=s.env))
            client.get("/favicon.ico")  # which waits for it
            return client.base_url

        with contextlib.ExitStack() as running:
            for start in (start_theirs, start_ours):
                with httpx.Client(headers={"host": "app.example"}, timeout=60, trust_env=False) as client:
                    visit(visitor := Visitor(client, start))
                records.append(visitor.seen)
        for expected, got in zip(*records, strict=True):
            assert got == expected
        assert s.incidents() == []
        return s

    return compare


WAGTAIL_SETTINGS = """
WAGTAIL_ENABLE_UPDATE_CHECK, WAGTAIL_GRAVATAR_PROVIDER_URL, DEBUG = False, None, False
from .base import MIDDLEWARE
MIDDLEWARE.insert(0, "corsheaders.middleware.CorsMiddleware")
CORS_ALLOWED_ORIGINS = ["https://shop.example"]
SESSION_ENGINE = "django.contrib.sessions.backends.file"
"""


def test_wagtail(compare, tmp_path):
    python = virtualenv(tmp_path / "venv", "wagtail", "django-cors-headers", "gunicorn")
    sh(python.with_name("wagtail"), "start", "cms", cwd=tmp_path)
    (tmp_path / "cms/cms/settings/local.py").write_text(WAGTAIL_SETTINGS)
    # It shows the minute in which a document was added, which may differ between the two servers.
    (templates := tmp_path / "cms/cms/templates/wagtailadmin/shared").mkdir(parents=True)
    (templates / "human_readable_date.html").touch()
    env = os.environ | {"DJANGO_SUPERUSER_PASSWORD": "secret"}
    for command in ("migrate", "createsuperuser --noinput --username admin --email a@example.com"):
        sh(python, "manage.py", *command.split(), cwd=tmp_path / "cms", env=env)

    def visit(v):
        def post(status, path, **options):
            return v.ask(
                status, "POST", path, headers={"x-csrftoken": v.client.cookies["csrftoken"]}, **options
            )

        v.ask(200, "GET", "/", headers=FRIEND)
        v.check_cors("/", 200, 200)
        v.ask(302, "GET", "/admin/")
        v.ask(200, "GET", "/admin/login/")
        v.ask(403, "POST", "/admin/login/", headers=STRANGER)
        post(302, "/admin/login/", data={"username": "admin", "password": "secret"})
        post(302, "/admin/documents/add/", data={"title": "Größe"}, files={"file": ("report.zip", FILE)})
        v.restart()
        assert "Größe" in v.ask(200, "GET", "/admin/documents/").text
        assert v.ask(200, "GET", "/documents/1/report.zip").content == FILE
        v.ask(200, "GET", "/search/?query=home")
        v.ask(404, "GET", "/nothing/")
        post(302, "/admin/logout/")
        v.ask(302, "GET", "/admin/")

    s = compare(visit, python, "cms.wsgi:application", tmp_path / "cms", wsgi=True)
    assert "django" in s.app("one")["shared"] and "starts again" not in s.log()


RADICALE_SETTINGS = """
[auth]
type = htpasswd
htpasswd_filename = users
htpasswd_encryption = plain
delay = 0
[logging]
level = error
[storage]
filesystem_folder = calendars
[headers]
Access-Control-Allow-Origin = https://shop.example
"""
EVENT = (
    "BEGIN:VCALENDAR\r\nVERSION:2.0\r\nPRODID:test\r\nBEGIN:VEVENT\r\nUID:1\r\nDTSTAMP:20270101T000000Z\r\n"
    "DTSTART:20270102T090000Z\r\nSUMMARY:Café\r\nDESCRIPTION:{}\r\nEND:VEVENT\r\nEND:VCALENDAR\r\n"
)
QUERY = '<sync-collection xmlns="DAV:"><prop><getetag/></prop></sync-collection>'


def test_radicale(compare, tmp_path):
    """It has no cookies: each request logs in."""
    (folder := tmp_path / "site").mkdir()
    (folder / "radicale.ini").write_text(RADICALE_SETTINGS)
    (folder / "users").write_text("ann:secret")

    def visit(v):
        v.ask(302, "GET", "/")
        v.ask(200, "GET", "/.web/")
        v.ask(301, "PROPFIND", "/.well-known/caldav")
        v.ask(401, "PROPFIND", "/ann/")
        v.client.auth = ("ann", "secret")
        v.client.headers["accept-encoding"] = "identity"  # or a sync token would change the length
        v.check_cors("/ann/", 200, 200)
        v.ask(201, "MKCALENDAR", "/ann/work/", headers=FRIEND)
        v.ask(201, "PUT", "/ann/work/1.ics", content=EVENT.format("notes " * 30_000))
        v.ask(412, "PUT", "/ann/work/1.ics", content=EVENT.format(""), headers={"if-none-match": "*"})
        v.restart()
        v.ask(207, "PROPFIND", "/ann/work/", headers={"depth": "1"})
        v.ask(207, "REPORT", "/ann/work/", content=QUERY)
        there = f"http://app.example:{v.client.base_url.port}/ann/work/2.ics"
        v.ask(201, "MOVE", "/ann/work/1.ics", headers={"destination": there})
        assert "Café" in v.ask(200, "GET", "/ann/work/2.ics").text
        v.ask(200, "DELETE", "/ann/work/2.ics")
        v.ask(404, "GET", "/ann/work/2.ics")

    python = virtualenv(tmp_path / "venv", "radicale", "gunicorn")
    compare(visit, python, "radicale:application", folder, wsgi=True)


def test_socketio(compare, tmp_path):
    def poll(v, path):
        return v.ask(200, "GET", path, headers=FRIEND).text.split("\x1e")

    def visit(v):
        for has_cookie in ("false", "true"):
            opened = json.loads(poll(v, start := "/socket.io/?EIO=4&transport=polling")[0][1:])
            path = f"{start}&sid={opened['sid']}"
            v.check_cors(path, 200, 400)
            v.ask(200, "POST", path, content="40", headers=FRIEND)
            assert f'42["welcome",{has_cookie}]' in poll(v, path)
            small = FILE[:500_000]
            call = '451-7["digest",{"_placeholder":true,"num":0}]'
            v.ask(200, "POST", path, content=f"{call}\x1eb{base64.b64encode(small).decode()}")
            assert poll(v, path) == [answer := f'437["{hashlib.sha256(small).hexdigest()}"]']
            sock = socket.create_connection(("127.0.0.1", v.client.base_url.port))
            with connect(
                f"ws://app.example{path.replace('polling', 'websocket')}", sock=sock, **FRIEND
            ) as chat:
                chat.send("2probe")
                assert chat.recv() == "3probe"
                for message in ("5", call, small):
                    chat.send(message)
                assert next(message for message in chat if message != "6") == answer
            v.restart()
            v.ask(400, "GET", start + "&sid=forgotten")

    python = virtualenv(tmp_path / "venv", "python-socketio", "uvicorn", "websockets")
    compare(visit, python, "socketio_chat:app", OWN_APPS, wsgi=False)


def count_visits_and_upload(v, uploaded, preflights):
    assert [v.ask(200, "GET", "/visits", headers=one).json() for one in (FRIEND, STRANGER)] == [1, 2]
    v.check_cors("/upload", *preflights)
    v.restart()
    assert v.ask(200, "GET", "/visits").json() == 3
    headers = FRIEND | {"x-csrftoken": v.client.cookies.get("csrftoken", "")}
    assert v.ask(uploaded, "POST", "/upload", files={"data": ("a b.bin", FILE)}, headers=headers).json() == [
        "a b.bin",
        DIGEST,
    ]
    v.ask(405, "GET", "/upload")
    v.ask(404, "GET", "/nothing")


def test_litestar(compare, tmp_path):
    def visit(v):
        count_visits_and_upload(v, 201, (204, 400))
        v.ask(403, "POST", "/upload")
        v.ask(200, "GET", "/schema/openapi.json")

    python = virtualenv(tmp_path / "venv", "litestar[cryptography]", "uvicorn")
    compare(visit, python, "litestar_site:app", OWN_APPS, wsgi=False)


@pytest.fixture(scope="module")
def falcon(tmp_path_factory):
    return virtualenv(tmp_path_factory.mktemp("falcon") / "venv", "falcon", "gunicorn", "uvicorn")


@pytest.mark.parametrize("target", ["create('wsgi')", "asgi"])
def test_falcon(compare, falcon, target):
    def visit(v):
        count_visits_and_upload(v, 200, (200, 200))

    compare(visit, falcon, f"falcon_site:{target}", OWN_APPS, wsgi=target != "asgi")
