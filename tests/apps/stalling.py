"""Routes that stall: through the fault of their own process once it is poisoned, or of a dependency."""

import asyncio
import contextlib
import os
import select
import time

from fastapi import BackgroundTasks, FastAPI, Response, WebSocket
from fastapi.responses import StreamingResponse
from scratch import note, path

from app_worker import App

pulse = asyncio.Event()


@contextlib.asynccontextmanager
async def lifespan(_):
    async def beat():
        while True:
            await asyncio.sleep(0.01)
            pulse.set()
            pulse.clear()

    beating = asyncio.create_task(beat())
    yield
    beating.cancel()


api = FastAPI(lifespan=lifespan)
app = App(asgi=api)
poisoned = False
note("imports")


def is_held_up():
    return poisoned or path("outage").exists()


def query():
    while is_held_up():
        select.select([], [], [], 0.01)  # as a driver waits on its socket


@app.handler
async def poison() -> int:
    global poisoned
    poisoned = True
    return os.getpid()


@app.handler
async def on_loop(seconds: float = 0) -> int:
    await asyncio.sleep(seconds)
    while is_held_up():
        await pulse.wait()
    return os.getpid()


@api.get("/polling")
async def polling() -> int:
    while is_held_up():
        await asyncio.sleep(0.01)
    return os.getpid()


@app.handler
def plain(seconds: float = 0) -> int:
    note("running")
    time.sleep(seconds)
    query()
    return os.getpid()


@app.handler(timeout=100)
def declared() -> int:
    query()
    return os.getpid()


@app.handler
async def unaffected(seconds: float = 0) -> int:
    await asyncio.sleep(seconds)
    return os.getpid()


@app.handler
def plain_unaffected(_: float = 0) -> int:
    return os.getpid()


@api.get("/orders/{number}")
def order(number: int):
    note("running")
    query()
    return os.getpid()


for number in range(int(os.environ.get("ROUTES", 0))):
    api.get(f"/thin{number}")(on_loop)
    api.get(f"/free{number}")(unaffected)


@api.get("/export")
async def export():
    def pieces():
        yield " "
        query()
        yield str(os.getpid())

    return StreamingResponse(pieces())


@api.get("/healthz")
async def healthz():
    is_broken = is_held_up() or os.environ.get("BROKEN")
    return Response(status_code=500 if is_broken else 200)


@api.post("/signup")
async def signup(tasks: BackgroundTasks):
    tasks.add_task(asyncio.sleep, 1000)


@api.websocket("/events")
async def events(socket: WebSocket):
    await socket.accept()
    await asyncio.Event().wait()


def bare(environ, start_response):
    global poisoned
    poisoned |= environ["PATH_INFO"] == "/poison"
    if environ["PATH_INFO"].startswith("/orders"):
        query()
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
