"""A thread that samples what the event loop is running, which the loop can't see for itself."""

import asyncio
import threading
import time
from collections import deque
from typing import NamedTuple

from app_worker.runtime.diagnostics import backtraces
from app_worker.runtime.diagnostics.stacks import WATCH_THREAD, Position
from app_worker.runtime.link_call import CallHost

_RUNS_KEPT = 512
_LATE_SECONDS = 0.1


class Run(NamedTuple):
    """Where the loop stood, at the end of some span of time."""

    began: float
    ended: float
    position: Position
    call: int  # whose task it ran, or 0
    blocks: bool  # its beat was late, so all that it serves was held up


class LoopRuns:
    def __init__(self, host: CallHost, interval: float) -> None:
        self.unread: deque[Run] = deque(maxlen=_RUNS_KEPT)
        self.has_slow_calls = False  # if not, only a blocked loop is sampled
        self._host = host
        self._interval = interval
        self._loop_thread = threading.get_ident()
        self._is_busy = threading.Event()
        self._since = 0.0

    def start(self) -> None:
        threading.Thread(target=self._watch, name=WATCH_THREAD, daemon=True).start()

    def set_busy(self, is_busy: bool) -> None:
        """The thread sleeps for as long as the worker has no calls."""
        self._since = time.monotonic()
        (self._is_busy.set if is_busy else self._is_busy.clear)()

    def _watch(self) -> None:
        """The front leaves this thread out of its stack dumps by this function's name, so keep the name."""
        last: Run | None = None
        while self._is_busy.wait():
            time.sleep(self._interval)
            now, run, due = time.monotonic(), None, self._host.slate.beat_due()
            blocks = now > due + _LATE_SECONDS
            if blocks or (self.has_slow_calls and asyncio.current_task(self._host.loop)):
                run = self._sample(now, blocks)
            # Native code that holds the GIL keeps this thread waiting, and may be over before it can look.
            # That time belongs to the block that it last saw, and not to whatever runs now.
            saw_block = run and blocks and self._host.slate.beat_due() == due
            was_kept_waiting = time.monotonic() > self._since + self._interval + _LATE_SECONDS
            if last and last.blocks and was_kept_waiting and not saw_block:
                now = time.monotonic()
                run, last = last._replace(began=self._since, ended=now), None
            else:
                last = run
            if run:
                self.unread.append(run)
            self._since = now

    def _sample(self, now: float, blocks: bool) -> Run | None:
        task = asyncio.current_task(self._host.loop)
        frame = backtraces.current_frames().get(self._loop_thread)
        if not frame:
            return None
        position = Position("thread", backtraces.of_thread(frame), builtin=backtraces.builtin_in(frame))
        calls = self._host.calls.copy().values() if task else ()
        owners = (call.number for call in calls if call.task is task or task in (call.subtasks or ()))
        run = Run(self._since, now, position, next(owners, 0), blocks)
        return run if task is asyncio.current_task(self._host.loop) else None
