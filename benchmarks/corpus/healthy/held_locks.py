"""A quick route waits for a lock that no other call of it holds. Something else that is alive does."""

import asyncio
import subprocess
import threading
import time
from typing import Any

from django.http import HttpResponse
from fastapi import BackgroundTasks, FastAPI, WebSocket

from benchmarks.corpus.healthy.case import SHORT, Healthy, note, seconds
from benchmarks.corpus.healthy.django_site import django_site
from benchmarks.corpus.healthy.visit import Visit


class HeldByTask(Healthy):
    """FastAPI: a task that the app started holds the index's lock while it rebuilds it"""

    def start_rebuilding(self, rebuild: Any, after_reply: BackgroundTasks) -> None:
        self.task = asyncio.create_task(rebuild())

    def build(self) -> Any:
        api, lock, index = FastAPI(), asyncio.Lock(), ["old"]

        async def rebuild() -> None:
            async with lock:
                await asyncio.to_thread(time.sleep, seconds(SHORT))
                index.append("new")
                note("rebuilt")

        @api.post("/rebuild")
        async def start_rebuilding(after_reply: BackgroundTasks) -> None:
            self.start_rebuilding(rebuild, after_reply)

        @api.websocket("/edit")
        async def edit(socket: WebSocket) -> None:
            async with lock:
                await socket.accept()
                index.append(await socket.receive_text())
            await socket.close()

        @api.get("/search")
        async def search() -> str:
            async with lock:
                return index[-1]

        return api

    def take_lock(self, visit: Visit) -> None:
        visit.post("/rebuild")

    async def play(self, visit: Visit) -> None:
        for _ in range(10):
            await visit.get("/search")
        self.take_lock(visit)
        await visit.pause(0.3)
        async for _ in visit.steps(SHORT):
            visit.get("/search")


class HeldAfterReply(HeldByTask):
    """FastAPI: the same, by a response's background task"""

    def start_rebuilding(self, rebuild: Any, after_reply: BackgroundTasks) -> None:
        after_reply.add_task(rebuild)


class HeldByWebSocket(HeldByTask):
    """FastAPI: the same, by a WebSocket whose user is thinking"""

    def take_lock(self, visit: Visit) -> None:
        async def edit() -> object:
            async with visit.http.ws_connect(visit.url("/edit")) as socket:
                await visit.pause(SHORT)
                await socket.send_str("edited")
                return (await socket.receive()).data

        visit.start(edit())


class HeldByThread(HeldByTask):
    """Django under ASGI: the same, by a thread"""

    def hold(self, lock: threading.Lock, index: list[str]) -> None:
        def rebuild() -> None:
            with lock:
                subprocess.run(["sleep", str(seconds(SHORT))], check=True)
                index.append("new")

        threading.Thread(target=rebuild).start()

    def build(self) -> Any:
        lock, index = threading.Lock(), ["old"]

        def start_rebuilding(_: Any) -> Any:
            self.hold(lock, index)
            return HttpResponse("started")

        def search(_: Any) -> Any:
            with lock:
                return HttpResponse(index[-1])

        return django_site({"rebuild": start_rebuilding, "search": search}, self.server)


class HeldByTimer(HeldByThread):
    """Django under WSGI: the same, until a `threading.Timer` ends a pause"""

    server = "gunicorn"

    def hold(self, lock: threading.Lock, index: list[str]) -> None:
        def resume() -> None:
            index.append("new")
            lock.release()

        lock.acquire()
        threading.Timer(seconds(SHORT), resume).start()
