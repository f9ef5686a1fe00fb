"""Routes that stall: through the fault of their own process once it is poisoned, or of a dependency."""

import asyncio
import os
import time

from fastapi import BackgroundTasks, FastAPI, Response, WebSocket
from fastapi.responses import StreamingResponse
from scratch import note, path

from app_worker import App

api = FastAPI()
app = App(asgi=api)
poisoned = False
note("imports")


def is_held_up():
    return poisoned or path("outage").exists()


def query():
    while is_held_up():
        time.sleep(0.01)


@app.handler
async def poison() -> int:
    global poisoned
    poisoned = True
    return os.getpid()


@app.handler
async def on_loop(seconds: float = 0) -> int:
    await asyncio.sleep(seconds)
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
