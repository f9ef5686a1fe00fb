"""How test apps tell a test what they did, and wait for its word."""

import asyncio
import os
import time
from pathlib import Path


def path(name):
    return Path(os.environ["SCRATCH"], name)


def note(name, text=None):
    with path(f"{name}.notes").open("a") as file:
        file.write(f"{os.getpid() if text is None else text}\n")


def wait_at(gate):
    note(gate)
    opened = path(f"{gate}.gate")
    while not (opened.exists() or time.sleep(0.01)):  # all waiters stand on this line
        pass


async def await_at(gate):
    note(gate)
    opened = path(f"{gate}.gate")
    while not opened.exists():
        await asyncio.sleep(0.01)
