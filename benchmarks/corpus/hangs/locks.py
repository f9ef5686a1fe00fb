"""Deadlocks, and locks that are never released."""

import asyncio
import logging
import os
import threading
import time

from benchmarks.corpus.hangs.case import Case, Row, in_thread


class LockOrder(Case):
    """Django under ASGI: two threads take two locks in opposite orders"""

    row = Row.LEAK
    host = "django"
    waits_on = "a lock"

    def start(self) -> None:
        self.accounts, self.stock = threading.Lock(), threading.Lock()

    def work(self) -> None:
        with self.accounts, self.stock:
            pass

    def trip(self) -> None:
        both = threading.Barrier(3)

        def take(first: threading.Lock, second: threading.Lock) -> None:
            with first:
                both.wait()
                second.acquire()

        in_thread(take, self.accounts, self.stock)
        in_thread(take, self.stock, self.accounts)
        both.wait()


class SemaphoreLeak(Case):
    """Django async view: an error path forgets to release a semaphore"""

    row = Row.LEAK
    host = "django"
    waits_on = "a lock"

    def start(self) -> None:
        self.slots = asyncio.Semaphore(1)

    async def work(self) -> None:
        async with self.slots:
            pass

    async def trip(self) -> None:
        await self.slots.acquire()


class SemaphoreLeakUnderLoad(SemaphoreLeak):
    """A handler: the same, at 200 calls a second"""

    host = "handler"
    rate = 200


class ExclusiveLeak(SemaphoreLeak):
    """FastAPI: the same, in an `exclusive` app"""

    host = "fastapi"
    row = Row.OWN_LOCK
    exclusive = True


class ColdStart(SemaphoreLeak):
    """FastAPI: the same, and a new worker's first calls wait for a cache to fill"""

    host = "fastapi"
    warm_at = 0.0

    async def work(self) -> None:
        self.warm_at = self.warm_at or time.monotonic() + self.hang_timeout / 10
        await asyncio.sleep(self.warm_at - time.monotonic())
        await super().work()


class FullLogPipe(Case):
    """Flask: a log handler writes to a pipe that nothing reads any more"""

    row = Row.OTHER
    host = "flask"
    waits_on = "a lock"

    def start(self) -> None:
        self.reader, writer = os.pipe()
        self.log = logging.Logger("audit")
        self.log.addHandler(logging.StreamHandler(os.fdopen(writer, "w")))

    def work(self) -> None:
        self.log.info("served")

    def trip(self) -> None:
        in_thread(self.log.info, "x" * (1 << 20))
