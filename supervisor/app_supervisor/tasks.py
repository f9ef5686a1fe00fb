"""What the front often asks of asyncio."""

import asyncio
import logging
from collections.abc import Coroutine
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("app_supervisor")

_running: set[asyncio.Task[Any]] = set()
_next_rest = 0.0


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that nobody awaits. The loop alone would let it be collected, and its failure go unseen."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


async def first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    """Wait until one is done, or the time is up. Neither that nor cancellation touches any of them."""
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


async def give_way() -> None:
    """For long work. `sleep(0)` would retake the GIL before the thread that brings gRPC calls in."""
    global _next_rest
    if monotonic() > _next_rest:
        await asyncio.sleep(0.001)
        _next_rest = monotonic() + 0.002


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        log.error("a task of the front failed", exc_info=task.exception())
