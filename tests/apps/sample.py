"""One handler for each way of behaving, and of misbehaving."""

import asyncio
import contextlib
import ctypes
import logging
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from google.protobuf.timestamp_pb2 import Timestamp
from pydantic import BaseModel
from scratch import await_at, note, path, wait_at

from app_worker import App, AppError, CallEndedError, context, run_in_thread

NAME = os.environ.get("NAME", "sample")
if path(f"{NAME}.broken").exists():
    note("failed")
    raise RuntimeError("this release is broken")
if path(f"{NAME}.slow").exists():
    wait_at("import")


@contextlib.asynccontextmanager
async def lifespan():
    note(f"{NAME}.life", f"start {os.getpid()}")
    yield {"greeting": "hello"}
    note(f"{NAME}.life", f"stop {os.getpid()}")


app = App(lifespan=lifespan)
driver = app.pool("driver", threads=2)
private = ThreadPoolExecutor(2, thread_name_prefix="library")
kept = []


class Person(BaseModel):
    name: str
    age: int


@app.handler
async def echo(request):
    return request


@app.handler
def plain_echo(request):
    return request


@app.handler
async def raw(request: bytes) -> bytes:
    return request


@app.handler
async def sized(size: int) -> bytes:
    return b"x" * size


@app.handler
async def older(request: Person) -> Person:
    """A year on."""
    return Person(name=request.name, age=request.age + 1)


@app.handler
async def tick(request: Timestamp) -> Timestamp:
    return Timestamp(seconds=request.seconds + 1)


@app.handler
async def pid() -> int:
    return os.getpid()


@app.handler
async def about() -> dict:
    here = context()
    metadata = {
        name: value.hex() if isinstance(value, bytes) else value for name, value in here.metadata.items()
    }
    return {
        "app": here.app,
        "handler": here.handler,
        "call_id": here.call_id,
        "state": here.state,
        "metadata": metadata,
        "remaining": here.time_remaining(),
        "in_thread": await run_in_thread(lambda: [context().call_id, threading.current_thread().name]),
        "env": dict(os.environ),
        "uid": os.getuid(),
    }


@app.handler
async def count(up_to: int) -> AsyncIterator[int]:
    for number in range(up_to):
        yield number


@app.handler
def plain_count(up_to: int) -> Iterator[int]:
    yield from range(up_to)


@app.handler
async def chunks(sizes: list[int]) -> AsyncIterator[bytes]:
    for size in sizes:
        yield b"x" * size


@app.handler
async def endless() -> AsyncIterator[bytes]:
    try:
        while True:
            yield os.urandom(50_000)
    finally:
        note("endless", "closed")


@app.handler
async def one_then_fail() -> AsyncIterator[int]:
    yield 1
    raise AppError("no more", code="OUT_OF_RANGE")


@app.handler(idempotent=True)
async def one_then_wait(gate: str) -> AsyncIterator[int]:
    yield os.getpid()
    await await_at(gate)
    yield os.getpid()


@app.handler
async def refuse(request: dict):
    raise AppError(**request)


@app.handler
async def fail(size: int):
    raise ValueError("postgres://ann:hunter2@db/x " + "y" * size)


@app.handler
async def wait(gate: str) -> int:
    try:
        await await_at(gate)
    except asyncio.CancelledError:
        note(f"{gate}.cancelled")
        raise
    return os.getpid()


@app.handler(idempotent=True, timeout=50)
async def wait_again(gate: str) -> int:
    return await wait(gate)


@app.handler(timeout=0.2)
async def brief():
    await asyncio.Event().wait()


@app.handler
async def forever():
    await asyncio.Event().wait()


@app.handler
async def record(name: str) -> int:
    note(name)
    return os.getpid()


@app.handler(pool=driver)
def plain_record(name: str) -> int:
    note(name)
    return os.getpid()


@app.handler(pool=driver)
def plain_wait(gate: str) -> int:
    context().label(tenant="acme")
    wait_at(gate)
    return os.getpid()


@app.handler(idempotent=True)
async def offload_record(name: str) -> int:
    await driver.run(note, name)
    return os.getpid()


@app.handler
async def offload(request: dict) -> int:
    gate, loop = request["gate"], asyncio.get_running_loop()
    match request["how"]:
        case "pool":
            await driver.run(wait_at, gate)
        case "default":
            await run_in_thread(wait_at, gate)
        case "to_thread":
            await asyncio.to_thread(wait_at, gate)
        case "executor":
            await loop.run_in_executor(private, wait_at, gate)
        case "submit":
            await asyncio.wrap_future(private.submit(wait_at, gate))
        case "anyio":
            import anyio.to_thread

            await anyio.to_thread.run_sync(wait_at, gate)
    return os.getpid()


@app.handler
async def give_up(gate: str) -> str:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.2):
            await driver.run(wait_at, gate)
    return "gave up"


@app.handler
async def in_background(gate: str):
    private.submit(wait_at, gate)


@app.handler(progress_timeout=0.5)
def report_then_stall(gate: str):
    context().heartbeat({"done": 3})
    wait_at(gate)
    try:
        context().heartbeat({"done": 4})
    except CallEndedError:
        note("ended")


@app.handler(progress_timeout=1)
async def report(gate: str) -> str:
    while not path(f"{gate}.gate").exists():
        context().heartbeat({"done": 7})
        await asyncio.sleep(0.02)
    return "finished"


@app.handler
async def ignore_cancellation():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)


@app.handler
async def block(gate: str) -> int:
    wait_at(gate)
    return os.getpid()


@app.handler
async def hold_gil():
    note("gil")
    ctypes.PyDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)


@app.handler
def hold_gil_in_thread():
    ctypes.PyDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)


@app.handler
async def deadlock(threads: int = 0):
    for _ in range(threads):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    note("deadlock")
    lock = threading.Lock()
    with lock, lock:
        pass


@app.handler
async def spin(gate: str) -> int:
    note(gate)
    while not path(f"{gate}.gate").exists():
        sum(range(100_000))
    return os.getpid()


@app.handler
def spin_in_thread(seconds: float) -> int:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(1000))
    return os.getpid()


@app.handler
async def crash(how: str = "exit"):
    note("crash")
    if how == "segfault":
        ctypes.string_at(0)
    os._exit(7)


@app.handler(idempotent=True)
async def crash_again():
    await crash()


@app.handler
async def grow(megabytes: int) -> int:
    kept.append(memory := mmap.mmap(-1, megabytes << 20, flags=mmap.MAP_PRIVATE))
    for at in range(0, len(memory), 4096):
        memory[at] = 1
    return os.getpid()


@app.handler
async def say(text: str) -> str:
    print(text)
    logging.getLogger("sample").warning("%s", text)
    return context().call_id


@app.handler
def flood(how: str):
    if how == "long":
        print("z" * 10_000_000)
    elif how == "binary":
        os.write(1, b"\xff\xfe bad \x1b[2J bytes\n")
    else:
        for number in range(200_000):
            print("line", number)
    sys.stdout.flush()


@app.handler
async def become_stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=threading.Event().wait, daemon=False).start()
