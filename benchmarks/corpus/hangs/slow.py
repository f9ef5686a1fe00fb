"""Apps that are only slow."""

import asyncio
import json
import os
import time
from typing import Any

from benchmarks.corpus.hangs.case import Case


class _Slow(Case):
    row = None
    patient = True


class LongPoll(_Slow):
    """FastAPI: long polls, with no news for a while"""

    async def work(self) -> None:
        await asyncio.sleep(self.seconds_until_news())

    def seconds_until_news(self) -> float:
        """Every process hears of it at once, as from a database."""
        try:
            return os.stat(os.environ["CASE_TRIPPED"]).st_mtime + 2 * self.hang_timeout - time.time()
        except FileNotFoundError:
            return 0


class OneSlowReport(_Slow):
    """FastAPI `def`: one slow report among quick ones"""

    def work(self) -> None:
        if self.tripped:
            self.tripped = False
            time.sleep(2 * self.hang_timeout)


class AlwaysSlow(_Slow):
    """Flask: a route that has always taken longer than `hang_timeout`"""

    host = "flask"
    warm_up_calls = 0
    rate = 0.1

    def work(self) -> None:
        time.sleep(1.5 * self.hang_timeout)


class DeclaredTimeout(_Slow):
    """A handler: it turns slow in this worker only, within its declared timeout"""

    host = "handler"
    declared_timeout = 20

    async def start(self) -> None:
        self.ready_at = 0.0

    async def work(self) -> None:
        await asyncio.sleep(self.ready_at - time.monotonic())

    async def trip(self) -> None:
        self.ready_at = time.monotonic() + 2 * self.hang_timeout


class SlowBackgroundTasks(_Slow):
    """FastAPI: thousands of background tasks wait, and are healthy"""

    async def work(self) -> None:
        pass

    async def remind(self) -> None:
        await asyncio.sleep(600)

    def after_trip(self) -> list[Any]:
        return [self.remind] * 2000


class BusyThreads(_Slow):
    """FastAPI `def`: 30 threads parse JSON, and starve the loop of the GIL"""

    def start(self) -> None:
        self.document = json.dumps([1.2345678901234] * 200_000)

    def work(self) -> None:
        pass

    def crunch(self) -> None:
        while time.monotonic() < self.until:
            json.loads(self.document)

    def trip(self) -> None:
        self.until = time.monotonic() + 1.5 * self.hang_timeout

    def after_trip(self) -> list[Any]:
        return [self.crunch] * 30
