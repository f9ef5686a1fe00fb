"""Handlers for workflows to run."""

import os
import time

from google.protobuf.timestamp_pb2 import Timestamp
from scratch import await_at, note, path, wait_at

from app_worker import App, AppError, context

app = App()


@app.handler
def double(number: int) -> int:
    return 2 * number


@app.handler
def note_number(number: int) -> None:
    note("numbers", number)


@app.handler
def raw(request: bytes) -> bytes:
    return request[::-1]


@app.handler
def tick(request: Timestamp) -> Timestamp:
    return Timestamp(seconds=request.seconds + 1)


@app.handler
def wait(gate: str) -> str:
    wait_at(gate)
    return os.environ.get("HOST", "")


@app.handler
def sleep(seconds: float) -> dict:
    note("slept")
    time.sleep(seconds)
    return {"remaining": context().time_remaining(), "metadata": context().metadata}


@app.handler
def hang_once(gate: str) -> int:
    if context().metadata["temporal-attempt"] == "1":
        wait_at(gate)
    first = int(path(f"{gate}.notes").read_text())
    assert not os.path.exists(f"/proc/{first}"), "the first attempt still runs"
    return int(context().metadata["temporal-attempt"])


@app.handler
def resume() -> object:
    if context().last_details is None:
        context().heartbeat({"done": 3})
        raise RuntimeError("on purpose")
    return context().last_details


@app.handler
def refuse(retryable: bool) -> None:
    note(f"refused-{retryable}")
    raise AppError("no", retryable=retryable)


@app.handler
def decline() -> None:
    from temporalio.exceptions import ApplicationError

    note("declined")
    raise ApplicationError("no", {"card": 4}, type="Declined", non_retryable=True)


@app.handler
def write_when_cancelled() -> None:
    note("began")
    while not context().cancelled:
        time.sleep(0.01)
    wait_at("writing")


on_loop = App()


@on_loop.handler
async def block(seconds: float) -> None:
    note("blocked")
    time.sleep(seconds)


@on_loop.handler
async def block_once() -> str:
    if context().metadata["temporal-attempt"] == "1":
        wait_at("never")
    return context().metadata["temporal-attempt"]


@on_loop.handler
async def until_cancelled() -> None:
    try:
        await await_at("never")
    finally:
        note("cancelled")
