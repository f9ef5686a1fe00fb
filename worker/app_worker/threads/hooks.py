"""Patch executors, anyio and joins, to count the threads and processes of code that doesn't use our pools.

These pools are counted, never capped. In an executor, a strand is a running future that was cancelled, or
that a call waited for in vain. anyio's threads wait out a cancellation and give no such sign, so there a
strand is a thread whose call was cancelled.
"""

import asyncio
import contextlib
import functools
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakValueDictionary

from app_worker import forks
from app_worker.app_call import AppCall, Unpooled, current_call
from app_worker.threads.ledger import Ledger, Offload, PoolTally
from app_worker.threads.pool import Pools


class _ForeignOffload(Offload):
    """Work in a pool that a library or the app made, rather than in one of the worker's."""

    # Keeps the pool alive, and so its id unique, for as long as its tally is.
    pool: object


class _AnyioOffload(_ForeignOffload):
    pass


class _ProcessPoolOffload(_ForeignOffload):
    in_child = True


_tallies: WeakValueDictionary[int, PoolTally] = WeakValueDictionary()


@functools.cache
def install() -> None:
    """Apply the patches. Call this before any library has taken its own reference to what is patched."""
    _patch_thread_pools()
    _patch_process_pools()
    _patch_futures()
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        _patch_shutdown(executor)
    _patch_wait(threading.Thread, "join", threading.Thread.is_alive)
    _patch_wait(BaseProcess, "join", _process_runs)
    # Not `wait`, which is also how a program checks that a daemon of its own has stayed up.
    _patch_wait(subprocess.Popen, "communicate", lambda child: child.poll() is None)
    with contextlib.suppress(ImportError):
        _patch_anyio()
    os.register_at_fork(after_in_child=_renew_lock)


def strand_anyio_threads(call: AppCall) -> None:
    for offload in list(call.offloads):
        if isinstance(offload, _AnyioOffload):
            offload.strand()


def _renew_lock() -> None:
    """Give a forked child a new lock. Another thread may have held the old one at the fork."""
    Pools.fallback.ledger.lock = threading.RLock()


def _queue(kind: type[_ForeignOffload], pool: object, name: str, width: int, func: object) -> Offload:
    ledger = Pools.fallback.ledger
    with ledger.lock:
        tally = _tallies.get(id(pool))
        if tally is None or not (tally.queued or tally.running):
            tally = _tallies[id(pool)] = ledger.open_tally(name, width, capped=False)
        tally.width = width
        offload = kind(tally, func)
        offload.pool = pool
        ledger.queue(offload)
    return offload


def _run(ledger: Ledger, offload: Offload, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    offload.thread = threading.get_ident()
    if not ledger.start(offload):
        return None
    pid = os.getpid()
    try:
        result = func(*args, **kwargs)
        offload.succeeded = True
        return result
    except asyncio.CancelledError:
        # asgiref raises this in a cancelled request's thread: after the view has returned if the view is
        # plain, or at once if it is async. So a delay since the cancellation means that the view finished.
        offload.succeeded = 0 < offload.stranded_at < time.monotonic() - 0.1
        raise
    finally:
        forks.exit_if_forked(pid, sys.exception())
        ledger.finish(offload)
        ledger.log_strand_return(offload)


def _patch_thread_pools() -> None:
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def counted_submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(self).__name__ == "InterpreterPoolExecutor":
            return submit(self, fn, *args, **kwargs)  # it pickles its work
        name = re.sub(r"[-_]?\d+$", "", self._thread_name_prefix)[:64] or "executor"
        offload = _queue(_ForeignOffload, self, name, self._max_workers, fn)
        ledger = offload.tally.ledger
        try:
            future: Any = submit(self, _run, ledger, offload, fn, *args, **kwargs)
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
        future.offload = _queue(_ProcessPoolOffload, self, "ProcessPoolExecutor", self._max_workers, fn)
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
        call, tally = current_call.get(), _tallies.get(id(self))
        would_freeze = call and call.cancelled and tally and tally.strands and _is_on_loop()
        shutdown(self, wait and not would_freeze, **options)

    executor.shutdown = shutdown_off_loop


def _is_on_loop() -> bool:
    try:
        return hasattr(asyncio.get_running_loop(), "pools")
    except RuntimeError:
        return False


def _patch_wait(kind: Any, method: str, runs: Callable[[Any], bool]) -> None:
    """Count a thread or process that a call waits for as that call's work, even after the wait times out."""
    wait = getattr(kind, method)

    @functools.wraps(wait)
    def counted_wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (call := current_call.get()):
            return wait(self, *args, **kwargs)
        waiting = True  # no polling during the wait, which could reap the child before its waiter does
        work = Unpooled(lambda: waiting or runs(self), self.ident if kind is threading.Thread else None)
        work.awaited = True
        call.offloads.add(work)
        try:
            return wait(self, *args, **kwargs)
        finally:
            waiting = False
            call.forget_ended_work()

    setattr(kind, method, counted_wait)


def _process_runs(process: BaseProcess) -> bool:
    try:
        return process.is_alive()
    except (ValueError, AssertionError):  # it has been closed, or this is a fork of its parent
        return False


def _patch_anyio() -> None:
    from anyio import to_thread

    run_sync = to_thread.run_sync

    @functools.wraps(run_sync)
    async def counted_run_sync(
        func: Callable[..., Any], *args: Any, limiter: Any = None, **options: Any
    ) -> Any:
        limiter = limiter or to_thread.current_default_thread_limiter()
        width = max(1, int(min(limiter.total_tokens, 1_000_000)))
        offload = _queue(_AnyioOffload, limiter, "anyio", width, func)
        ledger = offload.tally.ledger
        try:
            return await run_sync(_run, ledger, offload, func, *args, limiter=limiter, **options)
        finally:
            if not offload.finished:
                with ledger.lock:
                    if offload in offload.tally.queued:
                        ledger.finish(offload)
                offload.strand()

    to_thread.run_sync = counted_run_sync  # type: ignore[assignment]
