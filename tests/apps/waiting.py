"""One route for each way of waiting for ever, behind middleware of the app's own."""

import asyncio
import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import anyio.to_thread
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import StreamingResponse
from scratch import note, wait_at

from app_worker import App, context, run_in_process
from app_worker.app_call import current_call

api = FastAPI()
app = App(asgi=api)
held, async_held = threading.Lock(), asyncio.Semaphore(0)
held.acquire()
silent, _peer = socket.socketpair()
processes = ProcessPoolExecutor(2)
two = ThreadPoolExecutor(2, thread_name_prefix="two")
SLEEPER = [sys.executable, "-Sc", "import time; time.sleep(600)"]
seen = {}


@api.middleware("http")
async def count(request, call_next):
    seen.setdefault(request.url.path.rpartition("/")[2], []).append(int(context().call_id, 16))
    return await call_next(request)


@app.handler
async def where(route: str) -> str:
    host = current_call.get().host
    return host.stacks.snapshot(host.calls.values(), seen.get(route, [])).place


@app.handler
async def held_calls() -> int:
    return len(current_call.get().host.calls) - 1


@api.get("/thread_lock")
def thread_lock():
    with held:
        pass


@api.get("/thread_socket")
def thread_socket():
    return silent.recv(int("1")).decode()


@api.get("/thread_queue")
def thread_queue():
    queue.Queue().get()


@api.get("/thread_child")
def thread_child():
    subprocess.run(SLEEPER)


@api.get("/task_lock")
async def task_lock():
    async with async_held:
        pass


async def inner():
    await async_held.acquire()


async def tick():
    while True:
        await asyncio.sleep(1)


@api.get("/in_gather")
async def in_gather():
    await asyncio.gather(inner(), tick())


@api.get("/in_group")
async def in_group():
    async with anyio.create_task_group() as group:
        group.start_soon(inner)
        group.start_soon(tick)


@api.get("/in_wait_for")
async def in_wait_for():
    await asyncio.wait_for(async_held.acquire(), 600)


@api.get("/in_generator")
async def in_generator():
    async def items():
        yield await inner()

    return await anext(items(), None)


@api.get("/in_stream")
async def in_stream():
    async def items():
        yield await inner()

    return StreamingResponse(items())


@api.get("/task_socket")
async def task_socket():
    near, _far = socket.socketpair()
    reader, _writer = await asyncio.open_connection(sock=near)
    await reader.readline()


@api.get("/library_thread")
async def library_thread():
    await anyio.to_thread.run_sync(queue.Queue().get)


@api.get("/task_child")
async def task_child():
    await (await asyncio.create_subprocess_exec(*SLEEPER)).wait()


@api.get("/own_child")
async def own_child():
    await run_in_process(time.sleep, 600)


def crunch():
    time.sleep(600)


@api.get("/pool_child")
async def pool_child():
    await asyncio.get_running_loop().run_in_executor(processes, crunch)


async def send_mail():
    await asyncio.gather(*(asyncio.wrap_future(two.submit(thread_socket)) for _ in range(2)))


@api.get("/fill")
async def fill(tasks: BackgroundTasks):
    tasks.add_task(send_mail)


@api.get("/behind")
async def behind():
    await asyncio.wrap_future(two.submit(int))


@app.handler
async def start(how: str):
    """Each leaves something at the gate `stuck` when it is cancelled, or gives up by itself."""
    loop = asyncio.get_running_loop()
    if how == "process_pool":
        await loop.run_in_executor(processes, wait_at, "stuck")
    elif how == "own_executor":
        with ThreadPoolExecutor() as executor:
            await loop.run_in_executor(executor, wait_at, "stuck")
    elif how == "subtask":
        await asyncio.wait([asyncio.create_task(asyncio.to_thread(wait_at, "stuck"))])
    elif how == "subprocess":
        program = "import scratch; scratch.wait_at('stuck')"
        await (await asyncio.create_subprocess_exec(sys.executable, "-c", program)).wait()
    else:
        await asyncio.wait_for(asyncio.to_thread(held.acquire), 0.1)


@app.handler
def give_up(how: str):
    if how == "join":
        (thread := threading.Thread(target=wait_at, args=["stuck"], daemon=True)).start()
        thread.join(0.05)
    else:
        with contextlib.suppress(TimeoutError):
            two.submit(wait_at, "stuck").result(0.05)


@app.handler
async def record():
    note("record")
    return os.getpid()
