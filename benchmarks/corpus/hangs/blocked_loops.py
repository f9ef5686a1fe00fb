"""Code that stops the event loop itself."""

import asyncio
import re

from benchmarks.corpus.hangs.case import Case, Row


class LoopWaitsForItself(Case):
    """FastAPI: `run_coroutine_threadsafe(...).result()` on the loop's own thread"""

    row = Row.LEAK

    async def work(self) -> None:
        if self.tripped:
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), asyncio.get_running_loop()).result()


class Backtracking(Case):
    """FastAPI `def`: a regular expression backtracks for ever, and holds the GIL"""

    row = Row.OTHER

    def work(self) -> None:
        re.fullmatch(r"(a+)+", "a" * 60 + "!" * self.tripped)
