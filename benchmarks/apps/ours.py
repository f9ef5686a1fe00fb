"""Handlers for the supervisor, in bytes."""

import asyncio
import importlib
import os
import time
from collections.abc import AsyncIterator, Iterator

from app_worker import App

for library in os.environ.get("LIBRARIES", "").split():
    importlib.import_module(library)

app = App()


@app.handler
async def echo(request: bytes) -> bytes:
    return request


@app.handler
async def items(count: bytes) -> AsyncIterator[bytes]:
    for _ in range(int(count)):
        yield b"x" * 100


@app.handler
def plain_items(count: bytes) -> Iterator[bytes]:
    for _ in range(int(count)):
        yield b"x" * 100


@app.handler
def block(request: bytes) -> bytes:
    time.sleep(0.01)
    return request


@app.handler
async def compute(request: bytes) -> bytes:
    sum(number * number for number in range(50_000))
    return request


@app.handler
async def wait(seconds: bytes) -> bytes:
    await asyncio.sleep(float(seconds))
    return seconds


@app.handler
async def pid() -> bytes:
    return b"%d" % os.getpid()


@app.handler
async def hang() -> bytes:
    time.sleep(3600)
    return b""


@app.handler
async def crash() -> bytes:
    os._exit(1)
