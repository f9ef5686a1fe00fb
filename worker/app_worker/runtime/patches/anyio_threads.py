"""Patch anyio's `to_thread.run_sync`, which runs FastAPI's plain routes, so that its threads are counted.

They wait out a cancellation and give no sign of it, so a strand here is a thread whose call was cancelled.
"""

import functools
from collections.abc import Callable
from typing import Any

from app_worker.app_call import AppCall
from app_worker.runtime.patches.foreign_pools import ForeignOffload, queue_offload, run_offload


class _AnyioOffload(ForeignOffload):
    pass


def install() -> None:
    try:
        from anyio import to_thread
    except ImportError:  # the app's environment need not have it
        return

    run_sync = to_thread.run_sync

    @functools.wraps(run_sync)
    async def counted_run_sync(
        func: Callable[..., Any], *args: Any, limiter: Any = None, **options: Any
    ) -> Any:
        limiter = limiter or to_thread.current_default_thread_limiter()
        width = max(1, int(min(limiter.total_tokens, 1_000_000)))
        offload = queue_offload(_AnyioOffload, limiter, "anyio", width, func)
        ledger = offload.tally.ledger
        try:
            return await run_sync(run_offload, offload, func, *args, limiter=limiter, **options)
        finally:
            if not offload.finished:
                with ledger.lock:
                    if offload in offload.tally.queued:
                        ledger.finish(offload)
                offload.strand()

    to_thread.run_sync = counted_run_sync  # type: ignore[assignment]


def strand_threads_of(call: AppCall) -> None:
    for offload in list(call.offloads):
        if isinstance(offload, _AnyioOffload):
            offload.strand()
