"""An app whose background task fails as its settings say, or while the test keeps its broker down."""

import asyncio
import os

from scratch import note, path

from app_worker import App

app = App()
failures_left = int(os.environ.get("FAILURES", 0))


@app.handler
def pid() -> int:
    return os.getpid()


@app.background
async def consume():
    global failures_left
    note("consuming")
    if failures_left:
        failures_left -= 1
        await asyncio.sleep(float(os.environ.get("AFTER", 0)))
        raise ValueError("a bug")
    while not path("broker.down").exists():
        await asyncio.sleep(0.02)
    raise ConnectionError("the broker is down")
