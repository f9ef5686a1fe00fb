"""Pools as an app sees them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, ClassVar, ParamSpec, TypeVar

from app_worker.threads.ledger import Ledger
from app_worker.threads.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")


class Pool:
    """A bounded set of threads for one dependency. Make one with `App.pool`."""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.threads = threads

    async def run(self, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `func` on one of the pool's threads, with the caller's context variables.

        If the caller is cancelled while the work is queued, it never starts. If it has started,
        its thread is stranded: it runs on, and keeps its slot until it returns.
        """
        result: T = await self.threads_here().submit(func, func, args, kwargs).result
        return result

    async def map(self, func: Callable[[Any], T], items: Iterable[Any], /) -> AsyncIterator[T]:
        """Yield `func(item)` for each item, in order, taking items only as threads come free.

        At `max_offloads` it waits rather than fails. Leaving early gives up the work in flight.
        """
        threads = self.threads_here()
        ledger = threads.ledger
        # Submitting twice the pool's width keeps its threads busy. Under `max_offloads`, though, the queued
        # half would crowd out other calls.
        window = threads.width if ledger.cap else 2 * threads.width
        pending: deque[asyncio.Future[T]] = deque()
        try:
            for item in items:
                while pending and (len(pending) >= window or ledger.waiting or not ledger.has_room()):
                    yield await pending.popleft()
                if not ledger.has_room():
                    await _wait_for_room(ledger)
                pending.append(threads.submit(func, func, (item,)).result)
            while pending:
                yield await pending.popleft()
        finally:
            for result in reversed(pending):  # the queued ones first, so that none starts meanwhile
                result.cancel()

    def threads_here(self) -> Threads:
        """The threads behind this pool in the running worker, or test client."""
        pools: Pools = getattr(asyncio.get_running_loop(), "pools", None) or Pools.fallback
        return pools.threads_of(self)


async def _wait_for_room(ledger: Ledger) -> None:
    ledger.waiting += 1
    try:
        while not ledger.has_room():
            await asyncio.sleep(0.002)
    finally:
        ledger.waiting -= 1


DEFAULT = Pool("default", 8)


async def run_in_thread(func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`Pool.run`, on the worker's default pool."""
    return await DEFAULT.run(func, *args, **kwargs)


class Pools:
    """One worker's pools, at the widths that apps.toml gives them."""

    # The pools for code that is not on the worker's loop: on a loop that the app runs itself, or outside any
    # worker. A worker sets this to its own pools.
    fallback: ClassVar["Pools"]

    def __init__(self, app: str, threads: int, widths: Mapping[str, int], max_offloads: int) -> None:
        self.ledger = Ledger(max_offloads)
        self._app = app
        self._widths = {DEFAULT.name: threads, **widths}
        self._threads: dict[Pool, Threads] = {}

    def threads_of(self, pool: Pool) -> Threads:
        if pool not in self._threads:
            width = self._widths.get(pool.name, pool.threads)
            self._threads.setdefault(pool, Threads(self.ledger, pool.name, f"{self._app}-{pool.name}", width))
        return self._threads[pool]

    def shut_down(self) -> None:
        for threads in self._threads.values():
            threads.shut_down()


Pools.fallback = Pools("app", DEFAULT.threads, {}, 0)
