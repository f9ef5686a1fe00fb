"""Calls that wait for a child process."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.corpus.hangs.case import Case, Row


def convert(seconds: float) -> None:
    time.sleep(seconds)


class StuckProcessPool(Case):
    """FastAPI: both children of a `ProcessPoolExecutor` are stuck"""

    row = Row.OTHER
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
    row = Row.OTHER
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

    row = Row.OTHER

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
