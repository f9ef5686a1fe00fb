"""What a proxy says of a request reaches an app as under gunicorn, or under uvicorn."""

import contextlib
import os
import subprocess
import sys

import httpx
import pytest

from harness import APPS, eventually, free_address, http_client

HEADERS = [
    {},
    {"host": "shop.example"},
    {"host": "shop.example:8443", "x-forwarded-proto": "https"},
    {"host": "shop.example", "x-forwarded-ssl": "on"},
    {"x-forwarded-ssl": "off"},
    {"x-forwarded-protocol": "ssl"},
    {"x-forwarded-proto": "https", "x-forwarded-ssl": "on"},
    {"x-forwarded-proto": "http", "x-forwarded-ssl": "on"},
    {"x-forwarded-proto": "https, http"},
    {"script_name": "/shop"},
    {"script_name": "/shop/"},
    {"script_name": ""},
    {"script_name": "/elsewhere"},
    {"script-name": "/shop"},
    {"x-forwarded-for": "unknown"},
    {"x-forwarded-for": ""},
]


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module("""
        [apps.wsgi]
        app = "addressed:wsgi"
        listen = ["127.0.0.1:0", "unix:wsgi.sock"]
        [apps.prefixed]
        app = "addressed:wsgi"
        listen = "127.0.0.1:0"
        env.SCRIPT_NAME = "/shop"
        [apps.asgi]
        app = "addressed:asgi"
        listen = "127.0.0.1:0"
    """)


def seen(address, headers, path="/shop/caf%C3%A9", **options):
    with http_client(address, **options) as http:
        reply = http.get(path, headers={"host": "localhost"} | headers)
    if reply.status_code != 200:
        return reply.status_code
    found = reply.json()
    if found.get("SERVER_PORT") == address.rpartition(":")[2]:
        found["SERVER_PORT"] = "its own"
    return found


def test_a_wsgi_app_sees_what_it_would_under_gunicorn(s):
    theirs = [free_address(), f"unix:{s.folder}/gunicorn.sock"]
    options = [f"--bind={address}" for address in theirs] + ["--log-level=critical", "--no-control-socket"]
    command = [sys.executable, "-m", "gunicorn", *options, "addressed:wsgi"]

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return seen(theirs[1], {})

    with subprocess.Popen(command, cwd=APPS, env=os.environ | {"SCRATCH": str(s.folder)}) as gunicorn:
        try:
            eventually(is_up)
            for here, there in zip(s.app("wsgi")["listen"], theirs, strict=True):
                for headers in HEADERS:
                    assert seen(here, headers) == seen(there, headers), (here, headers)
            untrusted = {"local_address": "127.0.0.9"}
            for headers in HEADERS:
                here = s.app("wsgi")["listen"][0]
                assert seen(here, headers, **untrusted) == seen(theirs[0], headers, **untrusted), headers
        finally:
            gunicorn.terminate()


def test_script_name_from_the_environment_or_below_the_apps_own_prefix(s):
    found = seen(s.app("prefixed")["listen"][0], {}, "/shop/a")
    assert (found["SCRIPT_NAME"], found["PATH_INFO"]) == ("/shop", "/a")
    found = seen(s.listeners["http"], {"script_name": "/shop"}, "/wsgi/shop/a")
    assert (found["SCRIPT_NAME"], found["PATH_INFO"]) == ("/wsgi/shop", "/a")


def test_an_asgi_app_is_spared_gunicorns_headers(s):
    found = seen(s.app("asgi")["listen"][0], {"x-forwarded-ssl": "on", "script_name": "/shop"})
    assert (found["scheme"], found["root_path"]) == ("http", "")


@pytest.mark.parametrize(
    ("hops", "client"),
    [
        ("unknown", "127.0.0.1"),
        ("_hidden, ::1", "::1"),
        ("192.0.2.7, unknown", "127.0.0.1"),  # so what comes before it may be the client's own invention
        ("unknown, 192.0.2.7", "192.0.2.7"),
        ("198.51.100.1, 192.0.2.7:4711, 127.0.0.1", "192.0.2.7"),
        ("[2001:db8::1]:80", "2001:db8::1"),
        ("fe80::1%<b>", "127.0.0.1"),
        ("<script>", "127.0.0.1"),
    ],
)
def test_the_client_is_always_an_address(s, hops, client):
    assert seen(s.app("wsgi")["listen"][0], {"x-forwarded-for": hops})["REMOTE_ADDR"] == client
    assert seen(s.app("asgi")["listen"][0], {"x-forwarded-for": hops})["client"][0] == client
