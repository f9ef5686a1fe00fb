"""Code that we did not write, here and under plain uvicorn or gunicorn, request by request."""

import contextlib
import os
import random
import socket
import sqlite3

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import beside_gunicorn
from beside_uvicorn import uvicorn, view
from comparing import steady
from programs import OWN_APPS, sh, virtualenv

HOST = {"host": "localhost"}
# Its pages leave out any row count or facet that takes more than 5 to 200 ms, so those limits are lifted.
DATASETTE = """
from datasette import database
from datasette.app import Datasette

limit = database.sqlite_timelimit
database.sqlite_timelimit = lambda connection, _: limit(connection, 60_000)
app = Datasette(["shop.db"], secret="s").app()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    packages = [
        "datasette",
        "django",
        "fastapi",
        "gunicorn",
        "httpbin",
        "python-multipart",
        "uvicorn[standard]",
    ]
    return virtualenv(tmp_path_factory.mktemp("real") / "venv", *packages)


@pytest.fixture
def both(serve, python):
    """Clients of one app under each server: at `/` for its host, or under a prefix."""
    with contextlib.ExitStack() as stack:

        def both(target, folder, prefixed=False, wsgi=False):
            hosts = "" if prefixed else 'hosts = ["localhost"]'
            apps = f'[apps.one]\napp = "{target}"\npython = "{python}"\n{hosts}'
            s = serve(apps, directory=folder, env={"PYTHONHASHSEED": "1"})  # Flask lists methods from a set
            if wsgi:
                env = s.env | {"SCRIPT_NAME": "/one" if prefixed else ""}
                theirs = stack.enter_context(beside_gunicorn.gunicorn(python, target, cwd=folder, env=env))
                theirs.base_url = theirs.base_url.join(env["SCRIPT_NAME"])
            else:
                options = ["--root-path", "/one"] if prefixed else []
                theirs = stack.enter_context(uvicorn(python, target, *options, cwd=folder))
            url = s.http.base_url.join("/one" if prefixed else "")
            ours = httpx.Client(base_url=url, timeout=60, trust_env=False)
            for client in (stack.enter_context(ours), theirs):
                client.headers.update(HOST)
                client.view = beside_gunicorn.view if wsgi else view
            return ours, theirs

        yield both


def ask(client, method, path, **options):
    return steady(client.view(client.request(method, path, **options)))


def compare(clients, status, method, path, **options):
    ours, theirs = (ask(client, method, path, **options) for client in clients)
    assert ours == theirs, path
    assert ours[0] == status, path


@pytest.mark.parametrize("prefixed", [False, True])
def test_fastapi_with_uploads_and_websockets(both, prefixed):
    clients = both("uploads:api", OWN_APPS, prefixed)
    for status, path in [
        *((200, path) for path in ("/items/1?q=%C3%A9", "/docs", "/openapi.json", "/events")),
        *((307, path) for path in ("/old", "/items/1/")),
        *((404, "/items/2"), (404, "/a%2Fb"), (405, "/upload"), (422, "/items/x")),
    ]:
        compare(clients, status, "GET", path)
    compare(clients, 201, "POST", "/items", json={"name": "tray", "price": 2})
    compare(clients, 422, "POST", "/items", json={"name": "tray"})
    files = {"file": ("größe.bin", random.Random(1).randbytes(20 << 20))}
    compare(clients, 200, "POST", "/upload", files=files, data={"note": "hello"})
    compare(clients, 500, "GET", "/broken")
    for client in clients:
        url = f"ws://localhost{client.base_url.path}".rstrip("/")
        sock = socket.create_connection(("127.0.0.1", client.base_url.port))
        with connect(f"{url}/chat", sock=sock, subprotocols=["chat"]) as chat:
            chat.send("é")
            chat.send(b"abc")
            assert (chat.subprotocol, chat.recv(), chat.recv()) == ("chat", "É", b"cba")
            with pytest.raises(ConnectionClosed, match=r"received 4000 .*goodbye"):
                chat.recv()


def test_datasette(both, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("create table items (id integer primary key, name text, picture blob)")
        database.executemany(
            "insert into items values (?, ?, ?)", [(n, f"é{n % 7}", b"\0") for n in range(5000)]
        )
    (tmp_path / "site_of_data.py").write_text(DATASETTE)
    clients = both("site_of_data:app", tmp_path)
    for path in (
        *("/", "/shop", "/shop/items", "/shop/items/7", "/shop/items?_facet=name", "/-/static/app.css"),
        *("/shop/items.json?name=%C3%A93", "/shop/items.csv?_stream=on", "/shop.json?sql=select+1"),
        *("/shop/items/7.blob?_blob_column=picture", "/-/settings.json"),
    ):
        compare(clients, 200, "GET", path)
    compare(clients, 200, "HEAD", "/shop/items.json?_shape=array")
    compare(clients, 302, "GET", "/shop/")
    compare(clients, 400, "GET", "/shop.json?sql=drop+table+items")
    compare(clients, 404, "GET", "/shop/nothing")


@pytest.mark.parametrize("prefixed", [False, True])
def test_httpbin(both, tmp_path, prefixed):
    """With no chunked upload, which httpbin refuses unless the server's name is gunicorn."""
    clients = both("httpbin:app", tmp_path, prefixed, wsgi=True)
    for path in (
        *("/", "/get?a=1&a=%C3%A9", "/anything/a%20b/%C3%A9", "/headers", "/ip", "/user-agent", "/html"),
        *("/encoding/utf8", "/image/png", "/xml", "/robots.txt", "/deflate", "/brotli", "/stream/20"),
        *("/bytes/100000?seed=1", "/stream-bytes/100000?seed=1&chunk_size=999", "/range/2000", "/cookies"),
        *("/drip?duration=0.1&numbytes=5", "/response-headers?X-A=1&X-A=2", "/etag/a", "/links/3/1"),
    ):
        compare(clients, 200, "GET", path)
        compare(clients, 200, "HEAD", path)
    for status in (201, 204, 301, 304, 401, 404, 406, 418, 500, 503):
        compare(clients, status, "GET", f"/status/{status}")
    for path in ("/redirect/2", "/absolute-redirect/2", "/relative-redirect/2", "/cookies/set?a=1&b=2"):
        compare(clients, 302, "GET", path)
    compare(clients, 200, "GET", "/cookies")
    compare(clients, 200, "OPTIONS", "/get")
    compare(clients, 405, "POST", "/get")
    compare(clients, 401, "GET", "/basic-auth/a/b")
    compare(clients, 200, "GET", "/basic-auth/a/b", auth=("a", "b"))
    compare(clients, 206, "GET", "/range/2000", headers={"range": "bytes=10-1500"})
    compare(clients, 304, "GET", "/etag/a", headers={"if-none-match": "a"})
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        compare(clients, 200, method, "/anything", json={"é": [1]})
    compare(clients, 200, "POST", "/post", data={"a": ["1", "é"]})
    compare(clients, 200, "POST", "/post", content=random.Random(1).randbytes(3 << 20))
    form = {"content-type": "multipart/form-data; boundary=same"}
    compare(clients, 200, "POST", "/post", files={"file": ("a.txt", b"x" * 300_000)}, headers=form)


@pytest.mark.parametrize("interface", ["asgi", "wsgi"])
@pytest.mark.parametrize("prefixed", [False, True])
def test_django_with_its_admin(both, python, tmp_path, prefixed, interface):
    sh(python, "-m", "django", "startproject", "project", tmp_path)
    sh(python, "manage.py", "migrate", cwd=tmp_path)
    command = ["manage.py", "createsuperuser", "--noinput", "--username", "admin", "--email", "a@example.com"]
    sh(python, *command, cwd=tmp_path, env=os.environ | {"DJANGO_SUPERUSER_PASSWORD": "secret"})
    clients = both(f"project.{interface}:application", tmp_path, prefixed, wsgi=interface == "wsgi")
    compare(clients, 301, "GET", "/admin")
    compare(clients, 302, "GET", "/admin/")
    compare(clients, 403, "POST", "/admin/login/")
    compare(clients, 200, "GET", "/admin/login/")
    for password, status in (("wrong", 200), ("secret", 302)):
        ours, theirs = (
            ask(
                client,
                "POST",
                "/admin/login/",
                data={"username": "admin", "password": password},
                headers={"x-csrftoken": client.cookies["csrftoken"]},
            )
            for client in clients
        )
        assert ours == theirs and ours[0] == status
    for path in ("/admin/", "/admin/auth/user/?q=adm", "/admin/auth/group/add/", "/admin/jsi18n/"):
        compare(clients, 200, "GET", path)
    compare(clients, 404, "GET", "/admin/nothing/")
