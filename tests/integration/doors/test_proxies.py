"""The nginx and Caddy examples under deploy/, in front of an app's own Unix socket."""

import getpass
import gzip
import os
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest
from websockets.sync.client import connect

import certificates
from harness import ROOT, background, free_port, http_client
from programs import SYSTEM_PYTHON, server

SOCKET = "/run/app-supervisor/shop.sock"
SCRIPT = b"console.log('hello');\n" * 200


@pytest.fixture(scope="module")
def shop(serve_for_module):
    with tempfile.TemporaryDirectory() as name:  # which, unlike pytest's folders, nginx's user can enter
        (folder := Path(name)).chmod(0o755)
        certificates.make(folder)
        (folder / "plain.js").write_bytes(SCRIPT)
        (folder / "packed.js").write_bytes(SCRIPT)
        (folder / "packed.js.gz").write_bytes(gzip.compress(SCRIPT))
        s = serve_for_module(f"""
            [apps.shop]
            app = "addressed:asgi"
            listen = "unix:{folder}/asgi.sock"
            static = {{ "/static" = "{folder}" }}
            [apps.site]
            app = "addressed:wsgi"
            listen = "unix:{folder}/wsgi.sock"
        """)
        s.public = folder
        yield s


def nginx(folder, path, port):
    site = (ROOT / "deploy/nginx/shop.conf").read_text()
    for theirs, ours in {
        SOCKET: path,
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/letsencrypt/live/shop.example.com/fullchain": f"{folder}/cert",
        "/etc/letsencrypt/live/shop.example.com/privkey": f"{folder}/key",
    }.items():
        site = site.replace(theirs, ours)
    kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (file := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; user {getpass.getuser()}; pid {folder}/pid; error_log stderr;\n"
        f"events {{}} http {{ access_log off; {temporary}\n{site} }}"
    )
    return server("nginx", "-e", "stderr", "-c", file, port=port)


def caddy(folder, path, port):
    site = (ROOT / "deploy/caddy/Caddyfile").read_text().replace(SOCKET, path)
    site = site.replace("shop.example.com {", f"https://:{port} {{\n\ttls {folder}/cert.pem {folder}/key.pem")
    options = (
        "admin off\nauto_https off\nocsp_stapling off\ndefault_bind 127.0.0.1\nservers {\nprotocols h1 h2\n}"
    )
    (file := folder / "Caddyfile").write_text(f"{{\n{options}\n}}\n{site}")
    env = {"XDG_DATA_HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
    return server("caddy", "run", "--config", file, port=port, env=env)


@pytest.mark.parametrize("proxy", [nginx, caddy])
def test_an_asgi_app_and_its_files_through_a_restart_and_an_upgrade(shop, proxy):
    folder, address = shop.public, f"127.0.0.1:{(port := free_port())}"
    trusting = ssl.create_default_context(cafile=folder / "ca.pem")
    with proxy(folder, f"{folder}/asgi.sock", port), http_client(f"https://{address}", trusting) as http:
        seen = http.get("/a", headers={"x-forwarded-for": "192.0.2.7"}).json()
        assert (seen["path"], seen["scheme"], seen["client"]) == ("/a", "https", ["127.0.0.1", 0])
        with connect(f"wss://{address}/chat", ssl=trusting, proxy=None) as websocket:
            assert websocket.recv() == "/chat"
        for name in ("plain.js", "packed.js"):
            reply = http.get(f"/static/{name}", headers={"accept-encoding": "gzip"})
            assert (reply.content, reply.headers["content-encoding"]) == (SCRIPT, "gzip")
        assert http.get("/static/plain.js", headers={"range": "bytes=0-6"}).content == b"console"
        changing = background(lambda: (shop.restart("shop"), shop.upgrade()))
        while not changing.done():
            assert http.post("/a", content=b"once").status_code == 200
        changing.result()


@pytest.mark.parametrize("proxy", [nginx, caddy])
def test_a_wsgi_app_believes_the_proxy_and_not_its_client(shop, proxy):
    folder, port = shop.public, free_port()
    with proxy(folder, f"{folder}/wsgi.sock", port), http_client(f"https://127.0.0.1:{port}") as http:
        lies = {"x-forwarded-ssl": "off", "x-forwarded-proto": "http", "script_name": "/a"}
        seen = http.get("/a/b", headers=lies).json()
    assert (seen["wsgi.url_scheme"], seen["SCRIPT_NAME"], seen["REMOTE_ADDR"]) == ("https", "", "127.0.0.1")
    assert (seen["SERVER_NAME"], seen["SERVER_PORT"]) == ("127.0.0.1", str(port))


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_a_proxy_that_runs_as_another_user_may_connect(shop):
    code = f"import socket; socket.socket(socket.AF_UNIX).connect('{shop.public}/wsgi.sock')"
    assert subprocess.run([SYSTEM_PYTHON, "-c", code], user="nobody", cwd="/").returncode == 0
