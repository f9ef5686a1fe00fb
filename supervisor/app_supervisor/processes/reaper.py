"""The one place that waits for children, so that no exit is lost and none is left a zombie."""

import asyncio
import contextlib
import ctypes
import os
import signal
import time
from collections import deque
from collections.abc import Callable

_PR_SET_CHILD_SUBREAPER = 36


class Reaper:
    def __init__(self) -> None:
        self.watched: dict[int, Callable[[int], None]] = {}
        # A worker can die before its template has told us its pid.
        self._unclaimed: deque[tuple[int, int, float]] = deque(maxlen=1000)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        loop = asyncio.get_running_loop()
        # uvloop's own add_signal_handler forbids this signal.
        signal.signal(signal.SIGCHLD, lambda *_: loop.call_soon_threadsafe(self._reap))

    def watch(self, pid: int, born_after: float, on_exit: Callable[[int], None]) -> None:
        """Until `on_exit` is called, the pid can't be another process's, so it is safe to signal."""
        for dead, code, when in self._unclaimed:
            if dead == pid and when >= born_after:
                on_exit(code)
                return
        self.watched[pid] = on_exit

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = found[0], os.waitstatus_to_exitcode(found[1])
                if on_exit := self.watched.pop(pid, None):
                    on_exit(code)
                else:
                    self._unclaimed.append((pid, code, time.monotonic()))
