"""Tell an event loop that only waits its turn at the GIL, behind busy threads, from one that is hung.

A thread in the worker looks at a silent loop, and notes on the slate whether it has stayed in one piece
of work. Busy threads can keep that thread from the GIL too. Then the kernel's CPU figures show whether
the GIL is still changing hands, or one thread holds it.
"""

import contextlib
from collections import deque

import psutil

from app_protos.transport.slate import Slate

_PATIENCE = 6  # how many hang_timeouts to wait if the worker's watching thread is silent too
_SAMPLE_SECONDS = 0.2
# A thread that only waits for the GIL uses less of a core than this, and at most one tick of the clock.
_BUSY_SHARE, _BUSY_SECONDS = 0.005, 0.025


class Starvation:
    """Watches one worker's threads for as long as its loop is silent."""

    def __init__(self, pid: int, slate: Slate, hang_timeout: float) -> None:
        self._pid = pid
        self._slate = slate
        self._hang_timeout = hang_timeout
        self._samples: deque[tuple[float, dict[int, float]]] = deque()

    def explains(self, silent: float, now: float) -> bool:
        """Whether GIL starvation explains `silent` seconds of silence. Call this on every check."""
        if silent < self._hang_timeout / 4:
            self._samples.clear()
            return False
        seen_at, stuck = self._slate.loop_seen()
        if stuck and seen_at > self._slate.beat_due():
            return False
        unseen, busy = min(silent, now - seen_at), self._count_busy_threads(now)
        if unseen < self._hang_timeout / 2:
            return busy > 0
        return busy > 1 and unseen < _PATIENCE * self._hang_timeout

    def _count_busy_threads(self, now: float) -> int:
        """Count the threads, other than the loop's, that have used CPU in the last `hang_timeout`."""
        samples = self._samples
        if not samples or now - samples[-1][0] > _SAMPLE_SECONDS:
            # A thread that has just ended still counts, since the loop needs a moment to catch up.
            used = samples[-1][1].copy() if samples else {}
            with contextlib.suppress(psutil.Error, OSError):
                threads = psutil.Process(self._pid).threads()
                used |= {one.id: one.user_time + one.system_time for one in threads if one.id != self._pid}
            samples.append((now, used))
        while len(samples) > 2 and samples[1][0] < now - self._hang_timeout:
            samples.popleft()
        (began, before), (ended, after) = samples[0], samples[-1]
        least = max(_BUSY_SECONDS, _BUSY_SHARE * (ended - began))
        return sum(seconds - before.get(thread, 0) > least for thread, seconds in after.items())
