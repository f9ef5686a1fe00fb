"""Count the threads of code that never heard of us. Every patch to a library's threads is here.

These pools are counted, never capped or changed. In a ThreadPoolExecutor, a strand is a running
future that was cancelled. anyio's threads wait out a cancellation and give no such sign, so
there it is a thread whose call has expired.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from app_worker.call import Call
from app_worker.threads.ledger import Ledger, Offload, Tally
from app_worker.threads.pool import Pools


class _Foreign(Offload):
    # Keeps the pool alive, and so its id unique, for as long as its tally is.
    pool: object


class _InAnyio(_Foreign):
    pass


_tallies: WeakValueDictionary[int, Tally] = WeakValueDictionary()


@functools.cache
def install() -> None:
    """Before any library has taken its own reference to what is patched."""
    _patch_executors()
    with contextlib.suppress(ImportError):
        _patch_anyio()


def strand_anyio_threads(call: Call) -> None:
    for offload in list(call.offloads):
        if isinstance(offload, _InAnyio):
            Pools.fallback.ledger.give_up(offload)


def _queue(
    ledger: Ledger, kind: type[_Foreign], pool: object, name: str, width: int, func: object
) -> Offload:
    with ledger.lock:
        tally = _tallies.get(id(pool))
        if tally is None or not (tally.queued or tally.running):
            tally = _tallies[id(pool)] = ledger.open(name, width, capped=False)
        tally.width = width
        offload = kind(tally, func)
        offload.pool = pool
        ledger.queue(offload)
    return offload


def _run(ledger: Ledger, offload: Offload, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    offload.thread = threading.get_ident()
    if not ledger.start(offload):
        return None
    try:
        return func(*args, **kwargs)
    finally:
        ledger.finish(offload)
        ledger.announce_return(offload)


def _patch_executors() -> None:
    submit: Callable[..., Any] = ThreadPoolExecutor.submit
    cancel = Future.cancel

    @functools.wraps(submit)
    def counted_submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(self).__name__ == "InterpreterPoolExecutor":
            return submit(self, fn, *args, **kwargs)  # it pickles its work
        ledger = Pools.fallback.ledger
        name = re.sub(r"[-_]?\d+$", "", self._thread_name_prefix)[:64] or "executor"
        offload = _queue(ledger, _Foreign, self, name, self._max_workers, fn)
        try:
            future: Any = submit(self, _run, ledger, offload, fn, *args, **kwargs)
        except BaseException:
            ledger.finish(offload)
            raise
        future.give_up = functools.partial(ledger.give_up, offload)
        future.add_done_callback(lambda _: ledger.finish(offload))
        return future

    @functools.wraps(cancel)
    def counted_cancel(self: Any) -> bool:
        cancelled = cancel(self)
        if not cancelled and "give_up" in vars(self):
            self.give_up()
        return cancelled

    ThreadPoolExecutor.submit = counted_submit  # type: ignore[method-assign]
    Future.cancel = counted_cancel  # type: ignore[method-assign]


def _patch_anyio() -> None:
    from anyio import to_thread

    run_sync = to_thread.run_sync

    @functools.wraps(run_sync)
    async def counted_run_sync(
        func: Callable[..., Any], *args: Any, limiter: Any = None, **options: Any
    ) -> Any:
        ledger = Pools.fallback.ledger
        limiter = limiter or to_thread.current_default_thread_limiter()
        width = max(1, int(min(limiter.total_tokens, 1_000_000)))
        offload = _queue(ledger, _InAnyio, limiter, "anyio", width, func)
        try:
            return await run_sync(_run, ledger, offload, func, *args, limiter=limiter, **options)
        finally:
            if not offload.finished:
                with ledger.lock:
                    if offload in offload.tally.queued:
                        ledger.finish(offload)
                ledger.give_up(offload)

    to_thread.run_sync = counted_run_sync  # type: ignore[assignment]
