"""Patch `concurrent.futures`, so that the threads and processes of any executor are counted.

A strand here is a running future that was cancelled, or that a call waited for in vain.
"""

import asyncio
import functools
import re
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from app_worker.app_call import current_call
from app_worker.runtime.patches.foreign_pools import ForeignOffload, queue_offload, run_offload, tallies
from app_worker.threads.ledger import PoolTally


class _ProcessPoolOffload(ForeignOffload):
    in_child = True


def install() -> None:
    _patch_thread_pools()
    _patch_process_pools()
    _patch_futures()
    _patch_shutdown(ThreadPoolExecutor)
    _patch_shutdown(ProcessPoolExecutor)


def _patch_thread_pools() -> None:
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def counted_submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(self).__name__ == "InterpreterPoolExecutor":
            return submit(self, fn, *args, **kwargs)  # it pickles its work
        name = re.sub(r"[-_]?\d+$", "", self._thread_name_prefix)[:64] or "executor"
        offload = queue_offload(ForeignOffload, self, name, self._max_workers, fn)
        ledger = offload.tally.ledger
        try:
            future: Any = submit(self, run_offload, offload, fn, *args, **kwargs)
        except BaseException:
            ledger.finish(offload)
            raise
        future.offload = offload
        future.add_done_callback(lambda _: ledger.finish(offload))
        return future

    ThreadPoolExecutor.submit = counted_submit  # type: ignore[method-assign]


def _patch_process_pools() -> None:
    """Count a ProcessPoolExecutor's jobs.

    A child can't report that it has started a job. But jobs start in order, so the oldest count as running.
    """
    submit: Callable[..., Any] = ProcessPoolExecutor.submit

    def start_oldest(tally: PoolTally) -> None:
        with tally.ledger.lock:
            while tally.queued and len(tally.running) < tally.width:
                tally.ledger.start(next(iter(tally.queued)))

    def finish(future: Any) -> None:
        offload = future.offload
        offload.succeeded = not future.cancelled() and future.exception() is None
        offload.tally.ledger.finish(offload)
        offload.tally.ledger.log_strand_return(offload)
        start_oldest(offload.tally)

    @functools.wraps(submit)
    def counted_submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: Any = submit(self, fn, *args, **kwargs)
        future.offload = queue_offload(
            _ProcessPoolOffload, self, "ProcessPoolExecutor", self._max_workers, fn
        )
        start_oldest(future.offload.tally)
        future.add_done_callback(finish)
        return future

    ProcessPoolExecutor.submit = counted_submit  # type: ignore[method-assign]


def _patch_futures() -> None:
    cancel, result = Future.cancel, Future.result

    @functools.wraps(cancel)
    def counted_cancel(self: Any) -> bool:
        cancelled = cancel(self)
        if not cancelled and (offload := vars(self).get("offload")):
            offload.strand()
        return cancelled

    @functools.wraps(result)
    def counted_result(self: Any, timeout: float | None = None) -> Any:
        try:
            return result(self, timeout)
        except TimeoutError:
            if not self.done() and (offload := vars(self).get("offload")):
                offload.awaited = True  # not a strand yet, since the caller may be polling
            raise
        finally:
            del self  # or the future's exception and its traceback would form a cycle

    Future.cancel = counted_cancel  # type: ignore[method-assign]
    Future.result = counted_result  # type: ignore[method-assign]


def _patch_shutdown(executor: Any) -> None:
    """Keep a cancelled call from joining its stuck thread on the loop, which would freeze every other call.

    `with ThreadPoolExecutor()` in a coroutine would do that, and so would asgiref 3.11 under Django.
    """
    shutdown = executor.shutdown

    @functools.wraps(shutdown)
    def shutdown_off_loop(self: Any, wait: bool = True, **options: Any) -> None:
        call, tally = current_call.get(), tallies.get(id(self))
        would_freeze = call and call.cancelled and tally and tally.strands and _is_on_loop()
        shutdown(self, wait and not would_freeze, **options)

    executor.shutdown = shutdown_off_loop


def _is_on_loop() -> bool:
    try:
        return hasattr(asyncio.get_running_loop(), "pools")
    except RuntimeError:
        return False
