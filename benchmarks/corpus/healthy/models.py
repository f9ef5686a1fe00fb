"""Models that are slow to load, or that run one job at a time on a device that can't be shared."""

import asyncio
import contextlib
import fcntl
import os
import subprocess
import threading
from collections.abc import AsyncIterator
from typing import Any

import flask
from django.http import HttpResponse
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from benchmarks.corpus.healthy.case import LONG, SHORT, Healthy, note, seconds
from benchmarks.corpus.healthy.django_site import django_site
from benchmarks.corpus.healthy.visit import Visit


def use_device(hang_timeouts: float) -> None:
    """Work as native code does, with no sleep or timeout in sight. Two users at once leave a note."""
    with open(f"{os.environ['CASE_EFFECTS']}.device", "w") as device:
        try:
            fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("ran out of device memory")
        subprocess.run(["sleep", str(seconds(hang_timeouts))], check=True)


def load_model() -> dict[str, str]:
    note("loaded the model")
    use_device(LONG)
    return {"tea": "chá"}


class LazyModel(Healthy):
    """FastAPI: the first call loads a model behind a lock, and the others queue"""

    def build(self) -> Any:
        api, lock, model = FastAPI(), asyncio.Lock(), dict[str, str]()

        @api.post("/translate/{word}")
        async def translate(word: str) -> str:
            async with lock:
                if not model:
                    model.update(await asyncio.to_thread(load_model))
            return model[word]

        return api

    async def play(self, visit: Visit) -> None:
        async for _ in visit.steps(LONG + 0.5):
            visit.post("/translate/tea")


class FlaskLazyModel(LazyModel):
    """Flask: the same, with threads"""

    server = "gunicorn"

    def build(self) -> Any:
        app, lock, model = flask.Flask(__name__), threading.Lock(), dict[str, str]()

        @app.post("/translate/<word>")
        def translate(word: str) -> str:
            with lock:
                if not model:
                    model.update(load_model())
            return model[word]

        return app


class OneAtATime(Healthy):
    """FastAPI: generations take turns on one device, and one is very long"""

    longest = LONG

    def build(self) -> Any:
        api, lock = FastAPI(), asyncio.Lock()

        @api.post("/generate/{length}")
        async def generate(length: float) -> float:
            async with lock:
                await asyncio.to_thread(use_device, length)
            return length

        return api

    async def play(self, visit: Visit) -> None:
        for _ in range(3):
            await visit.post("/generate/0.15")
        visit.post(f"/generate/{self.longest}")
        await visit.pause(0.1)
        async for _ in visit.steps(self.longest):
            visit.post("/generate/0.02")


class DjangoOneAtATime(OneAtATime):
    """Django under WSGI: the same, with threads"""

    server = "gunicorn"

    def build(self) -> Any:
        lock = threading.Lock()

        def generate(_: Any, length: str) -> Any:
            with lock:
                use_device(float(length))
            return HttpResponse(length)

        return django_site({"generate/<length>": generate}, self.server)


class StreamedOneAtATime(OneAtATime):
    """FastAPI: a stream of tokens holds the lock, and others wait for their first"""

    def build(self) -> Any:
        api, lock = FastAPI(), asyncio.Lock()

        async def tokens(length: float) -> AsyncIterator[str]:
            async with lock:
                for number in range(5):
                    await asyncio.to_thread(use_device, length / 5)
                    yield f"data: {number}\n\n"

        @api.post("/generate/{length}")
        async def generate(length: float) -> StreamingResponse:
            return StreamingResponse(tokens(length), media_type="text/event-stream")

        return api


class Batcher(OneAtATime):
    """FastAPI: one task answers calls in batches, and one batch is slow"""

    longest = SHORT

    def build(self) -> Any:
        requests = asyncio.Queue[tuple[float, asyncio.Future[float]]]()

        async def answer_batches() -> None:
            while True:
                batch = [await requests.get()]
                batch += [requests.get_nowait() for _ in range(requests.qsize())]
                await asyncio.to_thread(use_device, max(length for length, _ in batch))
                for length, reply in batch:
                    reply.set_result(length)

        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            task = asyncio.create_task(answer_batches())
            yield
            task.cancel()

        api = FastAPI(lifespan=lifespan)

        @api.post("/generate/{length}")
        async def generate(length: float) -> float:
            requests.put_nowait((length, reply := asyncio.Future[float]()))
            return await reply

        return api
