"""Clients that we did not write: curl, nghttp, grpcurl and Node's @grpc/grpc-js."""

import base64
import hashlib
import json
import os
import subprocess

import pytest

import certificates
from harness import ROOT
from programs import OWN_APPS, sh

APPS = '[apps.one]\napp = "sample:app"\nmax_message = "8MiB"\n[apps.bare]\napp = "bare:app"'
BODY = os.urandom(3 << 20)


@pytest.fixture(scope="module", params=["http", "https"])
def s(request, serve_for_module):
    tls = request.param == "https"
    s = serve_for_module(APPS, server='tls_cert = "cert.pem"\ntls_key = "key.pem"' * tls, start=False)
    certificates.make(s.folder)
    (s.folder / "body").write_bytes(BODY)
    (s.folder / "too large").write_bytes(BODY * 3)
    s.start()
    s.tls, s.url = tls, f"{request.param}://{s.listeners['http']}"
    return s


@pytest.mark.parametrize("option", ["--http1.0", "--http1.1", "--http2", "--http2-prior-knowledge"])
def test_curl(s, option):
    def curl(path, *options):
        trust = ["--cacert", "ca.pem", "--noproxy", "*"]
        said = ["-o", "reply", "-w", "%{http_code}"]
        status = sh("curl", "-sS", "-m60", option, *trust, *said, *options, s.url + path, cwd=s.folder)
        return int(status), (s.folder / "reply").read_bytes()

    version = {"--http1.0": "1.0", "--http1.1": "1.1", "--http2": "2" if s.tls else "1.1"}.get(option, "2")
    seen = json.loads(curl("/bare/", "--data-binary", "@body")[1])
    assert (seen["http_version"], seen["body"]) == (version, hashlib.sha256(BODY).hexdigest())
    assert curl("/one/echo", "-d", '"one"') == (200, b'"one"')
    assert curl("/one/raw", "--data-binary", "@body") == (200, BODY)
    assert curl("/one/count", "-d", "2") == (200, b'{"result":0}\n{"result":1}\n')
    assert curl("/one/raw", "--data-binary", "@too large")[0] == 413
    assert curl("/bare/?unread=1", "--data-binary", "@body")[0] == 200
    assert curl("/bare/", "--head")[0] == 200


def test_nghttp(s):
    def nghttp(*options):
        done = subprocess.run(
            ["nghttp", *options], cwd=s.folder, capture_output=True, timeout=120, check=True
        )
        return done.stdout

    assert nghttp("-d", "body", "--padding=200", "-w", "12", f"{s.url}/one/raw") == BODY
    assert nghttp("-m", "50", "--continuation", f"{s.url}/bare/?size=100000&chunks=1") == bytes(10_000_000)
    seen = json.loads(nghttp("-d", "body", "--expect-continue", "--trailer", "a: b", f"{s.url}/bare/"))
    assert seen["body"] == hashlib.sha256(BODY).hexdigest()
    assert json.loads(nghttp("-d", "too large", f"{s.url}/one/raw"))["reason"] == "too_large"


def test_grpcurl(s):
    def grpcurl(*words, request=None):
        options = ["-cacert", s.folder / "ca.pem"] if s.tls else ["-plaintext"]
        options += ["-d", json.dumps(request)] if request else []
        command = ["grpcurl", *options, s.listeners["grpc"], *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        return done.stdout + done.stderr

    def call(method, handler, payload):
        request = {"app": "one", "handler": handler, "payload": base64.b64encode(payload).decode()}
        return grpcurl(f"app_supervisor.v1.Gateway/{method}", request=request)

    assert "app_supervisor.v1.Gateway" in grpcurl("list").split()
    assert "rpc Stream" in grpcurl("describe")
    assert base64.b64decode(json.loads(call("Call", "echo", b"[1]"))["payload"]) == b"[1]"
    assert call("Stream", "count", b"100").count("payload") == 100
    assert "Code: NotFound" in call("Call", "nope", b"1")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check", request={"service": "one"})) == {
        "status": "SERVING"
    }


def test_grpc_js(serve, tmp_path):
    s = serve(APPS)
    sh("npm", "install", "--silent", "--prefix", tmp_path, "@grpc/grpc-js", "@grpc/proto-loader")
    command = ["node", OWN_APPS / "gateway_client.js", ROOT / "protos/app_protos/gateway.proto"]
    env = {"PATH": os.environ["PATH"], "NODE_PATH": str(tmp_path / "node_modules")}
    assert json.loads(sh(*command, s.listeners["grpc"], env=env)) == {
        "many": [str(number) for number in range(500)],
        "large": True,
        "compressed": [True, True],
        "items": list(range(2000)),
        "refused": [5, " 100% é "],
        "tooLarge": 8,
        "late": 4,
    }
    s.noted("endless")
