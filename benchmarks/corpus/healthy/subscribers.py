"""Subscribers that wait on a queue, with no timer, for news that is long in coming."""

import asyncio
import queue
from collections.abc import AsyncIterator, Iterator
from typing import Any

import flask
from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse

from benchmarks.corpus.healthy.case import LONG, Healthy
from benchmarks.corpus.healthy.visit import Visit


class QuietEvents(Healthy):
    """FastAPI: server-sent events, silent after a greeting"""

    greets = True

    def build(self) -> Any:
        api, inboxes = FastAPI(), list[asyncio.Queue[str]]()

        async def news() -> AsyncIterator[str]:
            inboxes.append(inbox := asyncio.Queue[str]())
            if self.greets:
                yield "data: welcome\n\n"
            yield f"data: {await inbox.get()}\n\n"

        @api.get("/events")
        async def events() -> StreamingResponse:
            return StreamingResponse(news(), media_type="text/event-stream")

        @api.websocket("/socket")
        async def over_websocket(socket: WebSocket) -> None:
            await socket.accept()
            await socket.receive_text()
            async for item in news():
                await socket.send_text(item)
            await socket.close()

        @api.post("/publish")
        async def publish() -> int:
            for inbox in inboxes:
                inbox.put_nowait("news")
            return len(inboxes)

        return api

    def subscribe(self, visit: Visit) -> None:
        visit.get("/events")

    async def play(self, visit: Visit) -> None:
        async for _ in visit.steps(LONG):
            self.subscribe(visit)
        await visit.pause(0.5)
        visit.post("/publish")


class SilentEvents(QuietEvents):
    """FastAPI: server-sent events, silent from the start"""

    greets = False


class QuietWebSockets(SilentEvents):
    """FastAPI: WebSockets that subscribe, and then hear nothing"""

    def subscribe(self, visit: Visit) -> None:
        async def listen() -> object:
            async with visit.http.ws_connect(visit.url("/socket")) as socket:
                await socket.send_str("subscribe")
                return [message.data async for message in socket]

        visit.start(listen())


class FlaskEvents(QuietEvents):
    """Flask: server-sent events, each on a thread that waits on a queue"""

    server = "gunicorn"

    def build(self) -> Any:
        app, inboxes = flask.Flask(__name__), list[queue.Queue[str]]()

        def news() -> Iterator[str]:
            inboxes.append(inbox := queue.Queue[str]())
            yield "data: welcome\n\n"
            yield f"data: {inbox.get()}\n\n"

        @app.get("/events")
        def events() -> flask.Response:
            return flask.Response(news(), mimetype="text/event-stream")

        @app.post("/publish")
        def publish() -> str:
            for inbox in inboxes:
                inbox.put("news")
            return str(len(inboxes))

        return app
