"""Samples of what the event loop is running. `LoopWatch`'s thread takes them, and the loop reads them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from app_protos.blame import is_suspect
from app_worker.runtime.diagnostics import backtraces
from app_worker.runtime.diagnostics.positions import Position
from app_worker.runtime.link_call import CallHost

_RUNS_KEPT = 512
_LATE_SECONDS = 0.1


class LoopRun(NamedTuple):
    """Where the loop stood, at the end of some span of time."""

    began: float
    ended: float
    position: Position
    call: int  # whose task it ran, or 0
    blocks: bool  # its beat was late, so all that it serves was held up


class LoopRuns:
    def __init__(self, host: CallHost, interval: float, after_block: Callable[[], None]) -> None:
        """The loop calls `after_block` as soon as it runs again. That must call `read`."""
        self.unread: deque[LoopRun] = deque(maxlen=_RUNS_KEPT)
        self.has_slow_calls = False  # if not, only a blocked loop is sampled
        self.unblocked_at = 0.0
        self._host = host
        self._interval = interval
        self._after_block = after_block
        self._is_busy = threading.Event()
        self._since = 0.0

    def set_busy(self, is_busy: bool) -> None:
        """Nothing is sampled while the worker has no calls."""
        self._since = time.monotonic()
        (self._is_busy.set if is_busy else self._is_busy.clear)()

    def read(self) -> list[LoopRun]:
        """Take the unread runs. Only the loop calls this, so a block among them has just ended.

        Native code that holds the GIL may be over before the thread can look. So a block's last run lasts
        until now, and nothing that is seen afterwards gets any of that time.
        """
        runs, since = [self.unread.popleft() for _ in range(len(self.unread))], self.unblocked_at
        runs = [run._replace(began=max(run.began, since)) for run in runs if run.ended > since]
        if blocking := [at for at, run in enumerate(runs) if run.blocks]:
            self.unblocked_at = time.monotonic()
            runs[blocking[-1] :] = [runs[blocking[-1]]._replace(ended=self.unblocked_at)]
        return runs

    def sample_within(self, seconds: float, loop_thread: int) -> None:
        """Sleep for at most `seconds`, and then take a sample if one is due."""
        if not self._is_busy.is_set():
            if not self._is_busy.wait(seconds):
                return
        elif (left := self._since + self._interval - time.monotonic()) > 0:
            time.sleep(min(seconds, left))
        if (now := time.monotonic()) >= self._since + self._interval:
            blocks = now > self._host.slate.beat_due() + _LATE_SECONDS
            if blocks or (self.has_slow_calls and asyncio.current_task(self._host.loop)):
                self._sample(now, blocks, loop_thread)
            self._since = now

    def _sample(self, now: float, blocks: bool, loop_thread: int) -> None:
        task = asyncio.current_task(self._host.loop)
        position = Position.of_thread(backtraces.current_frames()[loop_thread])
        # With no frame of the app's or a library's, the loop was only short of the GIL.
        is_at_work = any(is_suspect(code.co_filename) for code, _ in position.backtrace)
        if is_at_work and task is asyncio.current_task(self._host.loop):
            calls = self._host.calls.copy().values() if task else ()
            owners = (call.number for call in calls if call.task is task or task in (call.subtasks or ()))
            self.unread.append(LoopRun(self._since, now, position, next(owners, 0), blocks))
            if blocks:
                self._host.loop.post(self._after_block)
