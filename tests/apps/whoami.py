"""A web app, beside a handler, that answers with its worker's pid."""

import asyncio
import os

from scratch import await_at, note

from app_worker import App


async def site(scope, receive, send):
    if scope["type"] == "lifespan":
        if gate := os.environ.get("START_GATE"):
            await receive()
            await await_at(gate)
            await send({"type": "lifespan.startup.complete"})
        return
    if scope["path"].endswith("/wait"):
        await await_at(scope["query_string"].decode())
    elif scope["path"].endswith("/note"):
        note(scope["query_string"].decode(), "ran")
    elif scope["path"].endswith("/sleep"):
        await asyncio.sleep(float(scope["query_string"]))
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"%d" % os.getpid()})


app = App(asgi=site)


@app.handler
async def pid() -> int:
    return os.getpid()
