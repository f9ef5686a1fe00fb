"""Web apps that say how a request reached them."""

import json
import os

from lab import Plain
from lab_pb2_grpc import add_LabServicer_to_server
from scratch import wait_at

from app_worker import App

ENVIRON = (
    *("SCRIPT_NAME", "PATH_INFO", "SERVER_NAME", "SERVER_PORT", "REMOTE_ADDR", "wsgi.url_scheme"),
    "HTTP_SCRIPT_NAME",
)
SCOPE = ("path", "root_path", "scheme", "server", "client")

if os.environ.get("BROKEN"):
    raise RuntimeError("this release is broken")


def wsgi(environ, start_response):
    if environ["PATH_INFO"].startswith("/wait/"):
        wait_at(environ["PATH_INFO"].removeprefix("/wait/"))
    start_response("200 OK", [("Content-Type", "application/json"), ("Who", os.environ.get("WHO", "-"))])
    seen = {key: environ.get(key) for key in ENVIRON} | {"has port": "REMOTE_PORT" in environ}
    return [json.dumps(seen).encode()]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": json.dumps({k: scope[k] for k in SCOPE}).encode()})
    elif scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": scope["path"]})
        await send({"type": "websocket.close"})


everything = App(wsgi=wsgi, grpc=lambda server: add_LabServicer_to_server(Plain(), server))


@everything.handler
async def secret() -> str:
    return "from a handler"
