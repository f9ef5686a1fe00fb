"""Handlers that start processes, or use gRPC themselves."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import grpc
from scratch import note

from app_worker import App, AppError, ProcessDiedError, run_in_process

app = App()
_LIST = "/grpc.health.v1.Health/Check"


def square(number):
    return number * number


def stay(name):
    note(name)
    time.sleep(1000)


@app.handler
def descendants() -> list[int]:
    """A child, an orphaned grandchild, and one that leaves its session and its environment."""
    child = subprocess.Popen(["sleep", "1000"])
    scripts = ["sleep 1000 >&- & echo $!", "env -i setsid sleep 1000 >&- & echo $!"]
    return [child.pid, *(int(subprocess.check_output(["sh", "-c", script])) for script in scripts)]


@app.handler
def greedy_child(megabytes: int) -> int:
    script = f"import time; kept = b'x' * ({megabytes} << 20); time.sleep(1000)"
    return subprocess.Popen([sys.executable, "-c", script], start_new_session=True).pid


@app.handler
def exit_codes() -> list[int]:
    return [subprocess.run(["sh", "-c", "exit 3"], preexec_fn=os.setsid).returncode for _ in range(100)]


@app.handler
def squares(method: str) -> list[int]:
    with multiprocessing.get_context(method).Pool(2) as pool:  # leaving it terminates the children
        return pool.map(square, range(4))


@app.handler
async def own_grpc(address: str) -> list[str]:
    def blocking():
        with grpc.insecure_channel(address) as channel:
            return channel.unary_unary(_LIST)(b"", timeout=30)

    async with grpc.aio.insecure_channel(address) as channel:
        replies = [await channel.unary_unary(_LIST)(b"", timeout=30), await asyncio.to_thread(blocking)]
    return [reply.hex() for reply in replies]


@app.handler
async def in_process(request: dict):
    work = {
        "square": (square, 7),
        "stay": (stay, request.get("name")),
        "die": (os._exit, 3),
        "raise": (int, "seven"),
        "unpicklable": (square, threading.Lock()),
    }
    try:
        return await run_in_process(*work[request["do"]])
    except (ProcessDiedError, TypeError, ValueError) as error:
        raise AppError(f"{type(error).__name__}: {error}") from None
