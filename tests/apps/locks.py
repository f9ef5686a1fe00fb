"""One lock, and many ways to hold it until the gate `release` opens, or to leak it."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from typing import Annotated

from fastapi import Depends, FastAPI, Response, WebSocket
from fastapi.responses import RedirectResponse, StreamingResponse
from scratch import note, path

lock, thread_lock, pool = asyncio.Semaphore(1), threading.Lock(), queue.Queue()
pool.put("connection")
wanted, tasks, sessions = asyncio.Event(), [], set()
note("imports")


async def until_released():
    while not path("release.gate").exists():
        await asyncio.sleep(0.05)


def resume():
    lock.release()


async def refresher():
    await wanted.wait()
    async with lock:
        await until_released()


async def scheduler():
    while True:
        await asyncio.sleep(0.05)


LIBRARY = """
def compute(depth):
    if depth:
        return compute(depth - 1)
    while not path("release.gate").exists():
        time.sleep(0.05)
"""
library = {"path": path, "time": time}
exec(compile(LIBRARY, "/site-packages/library.py", "exec"), library)
model_wanted = threading.Event()


def load_model():
    model_wanted.wait()
    with thread_lock:
        library["compute"](150)


@contextlib.asynccontextmanager
async def lifespan(_):
    threading.Thread(target=load_model, daemon=True).start()
    tasks.extend(map(asyncio.create_task, (refresher(), scheduler())))
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/pid")
async def pid():
    return os.getpid()


@app.get("/lock")
async def take_lock():
    async with lock:
        return os.getpid()


@app.get("/thread_lock")
def take_thread_lock():
    with thread_lock:
        return os.getpid()


@app.get("/pool")
def take_from_pool():
    connection = pool.get()
    pool.put(connection)
    return os.getpid()


@app.websocket("/idle")
async def idle(socket: WebSocket):
    await socket.accept()
    await socket.receive_text()
    await lock.acquire()
    lock.release()


@app.get("/leak")
async def leak():
    await lock.acquire()
    thread_lock.acquire()
    pool.get()


@app.get("/hold/task")
async def in_task():
    wanted.set()


@app.get("/hold/timer")
async def in_timer():
    await lock.acquire()
    asyncio.get_running_loop().call_later(600, lambda: lock.release())


@app.get("/hold/thread_timer")
def in_thread_timer():
    thread_lock.acquire()
    timer = threading.Timer(600, thread_lock.release)
    timer.daemon = True
    timer.start()


@app.get("/hold/deep")
def deep_in_a_library():
    model_wanted.set()


@app.get("/hold/callback")
async def in_callback():
    await lock.acquire()
    tasks.append(asyncio.create_task(until_released()))
    tasks[-1].add_done_callback(lambda _: lock.release())


@app.get("/hold/helper")
async def in_helper():
    await lock.acquire()
    await until_released()
    resume()


async def slot():
    async with lock:
        yield


@app.get("/hold/dependency")
async def in_dependency(_: Annotated[None, Depends(slot)]):
    async def items():
        yield "start"
        await until_released()

    return StreamingResponse(items())


@app.get("/hold/pool")
def hold_connection():
    connection = pool.get()
    while not path("release.gate").exists():
        time.sleep(0.05)
    pool.put(connection)


@app.post("/login")
async def login():
    sessions.add("one")


@app.api_route("/orders", methods=["GET", "POST"])
async def orders(refusal: str = "redirect"):
    note("orders")
    if not sessions:
        if refusal == "stream":
            return StreamingResponse(iter(["no", "session"]), 401)
        return RedirectResponse("login") if refusal == "redirect" else Response(status_code=404)
    if path("outage").exists():
        await wanted.wait()
    return os.getpid()
