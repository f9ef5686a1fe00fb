"""The thread that watches the event loop, which can't see for itself what holds it up.

It must be the only one. Native code that holds the GIL lets just one waiting thread in as it returns, and
that is the only chance to see whose code it was.
"""

import logging
import threading
import time
from types import FrameType

from app_protos.blame import blame, is_suspect
from app_worker.runtime.diagnostics import backtraces
from app_worker.runtime.diagnostics.stacks import WATCH_THREAD
from app_worker.runtime.link_call import CallHost
from app_worker.runtime.slow_calls.loop_runs import LoopRuns

log = logging.getLogger("app_worker")

_BLOCKED_SECONDS = 1.0
_LOOK_SECONDS = 0.02
# Busy threads delay this thread as much as they delay the loop. So if this thread has had the GIL this many
# times while the loop stayed in one piece of work, the loop is not merely waiting for the GIL.
_TURNS = 16


class LoopWatch:
    """Tells the front whether a silent loop is stuck or only short of the GIL, and logs what blocks it.

    While the worker has calls, it also takes the samples for `runs`.
    """

    def __init__(self, host: CallHost, hang_timeout: float, runs: LoopRuns | None) -> None:
        """Call this on the loop's thread, which under a WSGI app may not be the main one."""
        self._slate = host.slate
        self._directory = host.directory
        self._hang_timeout = hang_timeout
        self._runs = runs
        self._loop_thread = threading.get_ident()
        self._logged: set[str] = set()

    def start(self) -> None:
        threading.Thread(target=self._watch, name=WATCH_THREAD, daemon=True).start()

    def _watch(self) -> None:
        """The front leaves this thread out of its stack dumps by this function's name, so keep the name."""
        while True:
            due = self._slate.beat_due()
            silent_at = due + min(_BLOCKED_SECONDS, self._hang_timeout / 4)
            self._pause(max(_LOOK_SECONDS, silent_at - time.monotonic()))
            if self._slate.beat_due() == due and time.monotonic() >= silent_at:
                self._follow_silence(due)

    def _pause(self, seconds: float) -> None:
        """Sleep for at most this long."""
        if self._runs:
            self._runs.sample_within(seconds, self._loop_thread)
        else:
            time.sleep(seconds)

    def _follow_silence(self, due: float) -> None:
        work, since, turns = None, due, 0
        while self._slate.beat_due() == due:
            frame, now = backtraces.current_frames()[self._loop_thread], time.monotonic()
            if (current := _outermost_work(frame)) is not work:
                work, since, turns = current, now if work else since, 0
            turns += 1
            self._slate.note_loop(now, stuck=turns > _TURNS and now - since > self._hang_timeout / 2)
            if turns > _TURNS and now - since > _BLOCKED_SECONDS:
                self._log_once(frame)
            self._pause(_LOOK_SECONDS if turns <= _TURNS else 5 * _LOOK_SECONDS)
        self._slate.note_loop(time.monotonic(), stuck=False)

    def _log_once(self, frame: FrameType) -> None:
        place = blame(backtraces.describe(backtraces.of_thread(frame)), self._directory)
        if place not in self._logged:
            self._logged.add(place)
            log.warning("the loop has been blocked for over a second in %s; give that work to a pool", place)


def _outermost_work(innermost: FrameType) -> FrameType:
    """The outermost frame of app or library code. It stays the same throughout one callback or task step."""
    found, frame = innermost, innermost.f_back
    while frame:
        if is_suspect(frame.f_code.co_filename):
            found = frame
        frame = frame.f_back
    return found
