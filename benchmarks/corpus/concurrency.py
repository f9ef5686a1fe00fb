"""Cases that need only Python: locks, queues, pools, child processes and the GIL."""

import asyncio
import json
import logging
import multiprocessing
import os
import queue
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from benchmarks.corpus.case import Case


def _in_thread(func: Any, *args: Any) -> None:
    threading.Thread(target=func, args=args, daemon=True).start()


class LockOrder(Case):
    """Django under ASGI: two threads take two locks in opposite orders"""

    host = "django"
    callers = "wait"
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

        _in_thread(take, self.accounts, self.stock)
        _in_thread(take, self.stock, self.accounts)
        both.wait()


class SemaphoreLeak(Case):
    """Django async view: an error path forgets to release a semaphore"""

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

    host = "flask"
    waits_on = "a lock"

    def start(self) -> None:
        self.reader, writer = os.pipe()
        self.log = logging.Logger("audit")
        self.log.addHandler(logging.StreamHandler(os.fdopen(writer, "w")))

    def work(self) -> None:
        self.log.info("served")

    def trip(self) -> None:
        _in_thread(self.log.info, "x" * (1 << 20))


class DeadBatcher(Case):
    """FastAPI: the task that answers a batching queue has died"""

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

    host = "django_wsgi"
    waits_on = "a queue"

    def start(self) -> None:
        self.events: queue.Queue[bool] = queue.Queue(1)
        _in_thread(all, iter(self.events.get, None))

    def work(self) -> None:
        self.events.put(True)

    def trip(self) -> None:
        self.events.put(False)
        self.events.put(True)


class AbandonedRefresh(Case):
    """FastAPI: every call waits for one token refresh, whose task was cancelled"""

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


def convert(seconds: float) -> None:
    time.sleep(seconds)


class StuckProcessPool(Case):
    """FastAPI: both children of a `ProcessPoolExecutor` are stuck"""

    stands_in = "convert"
    waits_on = "a child process"

    def start(self) -> None:
        self.executor = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))

    async def work(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self.executor, convert, 0)

    def trip(self) -> None:
        self.leaked = [self.executor.submit(convert, 600) for _ in range(2)]


class KilledPoolChild(Case):
    """Flask: a `multiprocessing.Pool` child is killed while it holds the queue's lock"""

    # https://github.com/python/cpython/issues/96062
    host = "flask"
    waits_on = "a child process"

    def start(self) -> None:
        self.pool = multiprocessing.get_context("spawn").Pool(1)

    def work(self) -> None:
        self.pool.apply(int)

    def trip(self) -> None:
        child = self.pool.apply(os.getpid)
        time.sleep(0.2)  # until it waits for its next job
        os.kill(child, 9)


class FullStderr(Case):
    """FastAPI `def`: a helper process blocks on its stderr, which nothing reads"""

    def start(self) -> None:
        program = "import sys\nfor size in sys.stdin: sys.stderr.write('x' * int(size)); print()"
        pipe = subprocess.PIPE
        self.helper: Any = subprocess.Popen([sys.executable, "-Suc", program], 0, None, pipe, pipe, pipe)
        self.lock = threading.Lock()

    def work(self) -> None:
        with self.lock:
            self.helper.stdin.write(b"0\n")
            self.helper.stdout.readline()

    def trip(self) -> None:
        self.helper.stdin.write(b"1000000\n")


class LoopWaitsForItself(Case):
    """FastAPI: `run_coroutine_threadsafe(...).result()` on the loop's own thread"""

    async def work(self) -> None:
        if self.tripped:
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), asyncio.get_running_loop()).result()


class Backtracking(Case):
    """FastAPI `def`: a regular expression backtracks for ever, and holds the GIL"""

    def work(self) -> None:
        re.fullmatch(r"(a+)+", "a" * 60 + "!" * self.tripped)


class _Slow(Case):
    hang = False
    callers = "wait"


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
    quick_at_first = False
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
