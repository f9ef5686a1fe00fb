"""Threads that leave the loop short of the GIL, and loops that hang meanwhile."""

import itertools
import os
import threading
import time

from scratch import note, path

from app_worker import App

app = App()


def crunch():
    while not path("calm.gate").exists():
        sum(itertools.repeat(1, 20_000_000))  # one C call, which keeps the GIL throughout


@app.handler
async def starve(threads: int) -> int:
    for _ in range(threads):
        threading.Thread(target=crunch, daemon=True).start()
    return os.getpid()


def count():
    while True:
        pass


@app.handler
async def hang(how: str):
    for _ in range(4):
        threading.Thread(target=count, daemon=True).start()
    note("hung")
    if how == "block":
        time.sleep(600)
    elif how == "poll":
        while True:
            time.sleep(0.001)
    elif how == "spin":
        count()
    else:
        threading.Timer(0.3, hold_gil).start()


def hold_gil():
    sum(itertools.repeat(1))


@app.handler
async def pid() -> int:
    return os.getpid()
