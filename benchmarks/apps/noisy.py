"""An app to flood: with calls, stream items, WebSocket messages or log lines."""

import asyncio
from typing import Any

from app_worker import App
from benchmarks.apps import ours


async def listen(scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (await receive())["type"] == "websocket.receive":
            pass


app = App(asgi=listen)
app.handler(ours.echo)
app.handler(ours.items)


@app.handler
async def shout(request: bytes) -> bytes:
    for _ in range(100):
        print("a line of about the usual length, written as fast as the app can\n" * 100)
        await asyncio.sleep(0)
    return request
