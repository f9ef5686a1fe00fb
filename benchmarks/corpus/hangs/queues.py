"""Calls that wait for a task or thread that will never answer."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.corpus.hangs.case import Case, Row, in_thread


class DeadBatcher(Case):
    """FastAPI: the task that answers a batching queue has died"""

    row = Row.OTHER

    async def start(self) -> None:
        self.requests: asyncio.Queue[asyncio.Future[None] | None] = asyncio.Queue()
        self.batcher = asyncio.create_task(self.answer())

    async def answer(self) -> None:
        while reply := await self.requests.get():
            reply.set_result(None)
        raise ValueError("one request was malformed")

    async def work(self) -> None:
        self.requests.put_nowait(reply := asyncio.get_running_loop().create_future())
        await reply

    async def trip(self) -> None:
        self.requests.put_nowait(None)


class DeadConsumer(Case):
    """Django under WSGI: a bounded queue's consumer thread has ended"""

    row = Row.OTHER
    host = "django_wsgi"
    waits_on = "a queue"

    def start(self) -> None:
        self.events: queue.Queue[bool] = queue.Queue(1)
        in_thread(all, iter(self.events.get, None))

    def work(self) -> None:
        self.events.put(True)

    def trip(self) -> None:
        self.events.put(False)
        self.events.put(True)


class AbandonedRefresh(Case):
    """FastAPI: every call waits for one token refresh, whose task was cancelled"""

    row = Row.OTHER
    waits_on = "an event"

    async def start(self) -> None:
        self.fresh = asyncio.Event()
        self.fresh.set()

    async def work(self) -> None:
        await asyncio.gather(self.fresh.wait(), asyncio.sleep(0))

    async def trip(self) -> None:
        self.fresh.clear()


class NestedSubmit(Case):
    """FastAPI: an executor's jobs wait for jobs in the same executor"""

    row = Row.LEAK
    stands_in = "outer"
    waits_on = "a future"

    def start(self) -> None:
        self.executor = ThreadPoolExecutor(2)

    async def work(self) -> None:
        await asyncio.wrap_future(self.executor.submit(int))

    def outer(self, both: threading.Barrier) -> None:
        both.wait()
        self.executor.submit(int).result()

    def trip(self) -> None:
        both = threading.Barrier(2)
        self.leaked = [self.executor.submit(self.outer, both) for _ in range(2)]
