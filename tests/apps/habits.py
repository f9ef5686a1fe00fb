"""A FastAPI app with the habits that apps pick up under uvicorn. HABIT names what its lifespan does."""

import asyncio
import contextlib
import copy
import io
import logging
import logging.config
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from scratch import await_at, note, path, wait_at

log = logging.getLogger("shop")
executor = ThreadPoolExecutor(1)
tasks = set()

if os.environ.get("HABIT") == "process":  # a script's way to await something
    with contextlib.closing(asyncio.get_event_loop()) as first_loop:
        first_loop.run_until_complete(asyncio.sleep(0))


def make_task(loop, coro, **options):
    return asyncio.Task(coro, loop=loop, **options)


def configure(habit):
    file = path(f"{habit}.notes")
    match habit:
        case "debug":
            logging.basicConfig(filename=file, level=logging.DEBUG, format="%(name)s %(message)s")
        case "plain":
            logging.basicConfig(filename=file, format="%(name)s %(message)s")
        case "dict":
            formatters = {"own": {"format": "%(name)s %(message)s"}}
            handlers = {"file": {"class": "logging.FileHandler", "filename": file, "formatter": "own"}}
            loggers = {"shop": {"level": "INFO", "handlers": ["file"], "propagate": False}}
            logging.config.dictConfig(
                {"version": 1, "formatters": formatters, "handlers": handlers, "loggers": loggers}
            )
        case "process":
            sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "utf-8", line_buffering=True)
            signal.signal(signal.SIGUSR1, lambda *_: note("signalled"))
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, note, "signalled")
            asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", make_task))


@contextlib.asynccontextmanager
async def lifespan(app):
    configure(os.environ.get("HABIT"))
    yield


app = FastAPI(lifespan=lifespan)


@app.get("/log")
async def write_logs(first: str = ""):
    configure(first)
    for level in ("debug", "info", "warning"):
        getattr(log, level)(f"a line at {level}")
    logging.info("a bare line")
    logging.getLogger("uvicorn.error").info("through the server")
    print("a printed line")


@app.get("/broken")
async def broken():
    raise LookupError("the reason why")


def job(name, gate):
    wait_at(gate)
    note("finished", name)


async def watcher():
    try:
        await await_at("never")
    finally:
        note("finished", "task")


@app.get("/jobs/{gate}")
async def start_jobs(gate: str):
    loop = asyncio.get_running_loop()
    executor.submit(job, "executor", gate)
    executor.submit(job, "queued in the executor", gate)
    loop.run_in_executor(None, job, "default executor", gate)
    threading.Thread(target=job, args=("thread", gate), name="mailer").start()
    await asyncio.to_thread(lambda: threading.Thread(target=job, args=("thread of a thread", gate)).start())
    tasks.add(loop.create_task(asyncio.to_thread(job, "to_thread", gate)))
    tasks.add(loop.create_task(watcher()))


@app.get("/idle")
def leave_idle_threads():
    executor.submit(int).result()
    tasks.add(processes := ProcessPoolExecutor(1))
    processes.submit(int).result()
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def where(request: Request):
    return [request.scope["root_path"], request.url.path, request.url_for("where").path]


rooted = FastAPI()
rooted.root_path = "/api"
rooted.get("/where")(where)
wrapped = CORSMiddleware(rooted)
unrooted = FastAPI()
unrooted.get("/where")(where)


def copying(app):
    ways = {b"dict": dict, b"copy": copy.copy, b"deepcopy": copy.deepcopy}

    async def middleware(scope, receive, send):
        way = ways.get(scope.get("query_string"))
        await app(way(scope) if way else scope.copy(), receive, send)

    return middleware


copied, copied_rooted = copying(unrooted), copying(rooted)


async def behind_a_proxy(scope, receive, send):
    scope["root_path"] = "/api"
    await unrooted(scope, receive, send)
