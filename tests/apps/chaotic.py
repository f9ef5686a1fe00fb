"""The chaos run's app. Each execution is noted, and a file lock shows any overlap on a key."""

import asyncio
import contextlib
import ctypes
import fcntl
import itertools
import os
import threading
import time
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

from flowing import digest, pieces
from scratch import note, path

from app_worker import App, context, run_in_thread

if path(f"{os.environ['NAME']}.broken").exists():
    raise RuntimeError("this release is broken")


async def web(scope, receive, send):
    """Replies with its upload's digest, and then a body of the size that it is asked for."""
    if scope["type"] != "http":
        return
    query = {name: int(value) for name, value in parse_qsl(scope["query_string"].decode())}
    with executing({"id": query["id"], "key": ""}):
        upload, more = b"", True
        while more and (message := await receive())["type"] == "http.request":
            upload, more = upload + message["body"], message["more_body"]
        first = digest(upload)
        headers = [(b"content-length", b"%d" % (len(first) + query["size"]))] * query["sized"]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for piece in itertools.chain([first], pieces(query["size"])):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


app = App(asgi=web)
kept = []
stalled = threading.Event()


def is_held_up():
    return stalled.is_set() or path(f"{os.environ['NAME']}.outage").exists()


@contextlib.contextmanager
def executing(job):
    note("executions", f"{job['id']} {os.getpid()}")
    with contextlib.ExitStack() as stack:
        if job["key"]:  # the kernel lets go of the lock only when the work ends, or its process does
            file = stack.enter_context(path(f"{context().app}-{job['key']}.lock").open("w"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note("overlaps", job["id"])
        yield


@app.handler
async def on_loop(job: dict) -> int:
    with executing(job):
        await asyncio.sleep(job["seconds"])
        while is_held_up():
            await asyncio.sleep(0.02)
    return job["id"]


@app.handler
def plain(job: dict) -> int:
    with executing(job):
        time.sleep(job["seconds"])
        while is_held_up():
            time.sleep(0.02)
    return job["id"]


@app.handler(idempotent=True)
async def again(job: dict) -> int:
    return await run_in_thread(plain, job)


@app.handler(idempotent=True)
async def stream(job: dict) -> AsyncIterator[int]:
    with executing(job):
        for part in range(3):
            await asyncio.sleep(job["seconds"] / 3)
            yield job["id"] + part


@app.handler
async def bulk(job: dict) -> AsyncIterator[bytes]:
    with executing(job):
        for piece in pieces(job["size"]):
            yield piece


@app.handler
async def fault(kind: str):
    if kind == "stall":
        stalled.set()
    if kind == "exit":
        os._exit(1)
    if kind == "segfault":
        ctypes.string_at(0)
    if kind == "block":
        threading.Event().wait()
    if kind == "gil":
        ctypes.PyDLL(None).sleep(1000)
    if kind == "grow":
        kept.append(b"x" * (100 << 20))
    while kind == "spin":
        pass
    while kind == "deaf":
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
