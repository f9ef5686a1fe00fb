"""python-socketio, whose sessions live in one process's memory."""

import asyncio
from typing import Any

import socketio  # type: ignore[import-untyped]

from benchmarks.corpus.healthy.case import LONG, Healthy, note
from benchmarks.corpus.healthy.visit import Visit


class SocketioPolling(Healthy):
    """python-socketio: clients on long polls sit in a quiet room"""

    transport = "polling"

    def build(self) -> Any:
        server = socketio.AsyncServer(async_mode="asgi")

        async def say(_: str, text: str) -> None:
            note(f"said {text}")
            await server.emit("heard", text)

        server.on("say", say)
        return socketio.ASGIApp(server, socketio_path=None)

    async def play(self, visit: Visit) -> None:
        async def join(says: str = "") -> object:
            client = socketio.AsyncClient(
                http_session=visit.http, reconnection=False, handle_sigint=False, request_timeout=60
            )
            heard, path = asyncio.Queue[str](), f"{visit.prefix}/socket.io"
            client.on("heard", heard.put_nowait)
            client.on("disconnect", heard.put_nowait)
            await client.connect(
                visit.url(""), transports=[self.transport], socketio_path=path, wait_timeout=60
            )
            try:
                if says:
                    await client.call("say", says)
                return await heard.get()
            finally:
                await client.eio.disconnect(abort=True)  # or it would wait for the last poll to end

        async for _ in visit.steps(LONG):
            visit.start(join())
        await visit.pause(0.5)
        visit.start(join(says="hello"))


class SocketioWebSocket(SocketioPolling):
    """python-socketio: the same over WebSockets"""

    transport = "websocket"


class SocketioThreads(SocketioPolling):
    """python-socketio under WSGI: long polls that each hold a thread"""

    server = "gunicorn"

    def build(self) -> Any:
        server = socketio.Server(async_mode="threading")

        def say(_: str, text: str) -> None:
            note(f"said {text}")
            server.emit("heard", text)

        server.on("say", say)
        return socketio.WSGIApp(server)
