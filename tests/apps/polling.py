"""Apps that have work with no caller."""

import asyncio
import contextlib
import os
import threading
import time

from fastapi import FastAPI
from scratch import note, path, wait_at

from app_worker import App, context

never = threading.Lock()
never.acquire()


@contextlib.asynccontextmanager
async def lifespan():
    yield
    note("life", f"ended {os.getpid()}")


app = App(lifespan=lifespan)


@app.background(progress_timeout=float(os.environ.get("PROGRESS", 60)))
def poll():
    note("polling")
    try:
        while True:
            context().heartbeat()
            if path(f"{os.getpid()}.hang").exists():
                never.acquire()
            time.sleep(0.02)
    finally:
        note("leaving")
        wait_at("left")
        note("life", f"stopped {os.getpid()}")


async def poller():
    await asyncio.sleep(0.05)
    raise ValueError("the poller broke")


@contextlib.asynccontextmanager
async def with_task(_):
    task = asyncio.create_task(poller())
    yield
    task.cancel()


@contextlib.asynccontextmanager
async def with_group(_):
    async with asyncio.TaskGroup() as group:
        group.create_task(poller())
        yield


task_api, group_api = FastAPI(lifespan=with_task), FastAPI(lifespan=with_group)
