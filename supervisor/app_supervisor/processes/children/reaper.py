"""The one place that waits for children, so that no exit is lost and none is left a zombie."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

_PR_SET_CHILD_SUBREAPER = 36

OnExit = Callable[[int, float], None]  # takes the exit code, and the CPU seconds used


class Reaper:
    """Makes this process adopt its orphaned descendants. It takes the exit code of every child."""

    current: ClassVar["Reaper | None"] = None

    def __init__(self, find_owner: Callable[[int], OnExit | None]) -> None:
        """`find_owner` is asked about each zombie that nobody watches, just before it is reaped."""
        self._find_owner = find_owner
        self._watched: dict[int, OnExit] = {}
        # A worker can die before its template has told us its pid.
        self._unclaimed: deque[tuple[int, int, float]] = deque(maxlen=1000)
        self.adopts: bool = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        loop = asyncio.get_running_loop()
        # uvloop's own add_signal_handler forbids this signal.
        signal.signal(signal.SIGCHLD, lambda *_: loop.call_soon_threadsafe(self.reap))
        Reaper.current = self

    def watch(self, pid: int, born_after: float, on_exit: OnExit) -> None:
        """Call `on_exit` when `pid` exits. Until then the pid can't be reused, so it is safe to signal."""
        for dead, code, when in self._unclaimed:
            if dead == pid and when >= born_after:
                on_exit(code, 0)
                return
        self._watched[pid] = on_exit

    def may_have_orphans(self) -> bool:
        """False if every child of this process is a watched one, so that no dead child has left any behind.

        The kernel's list is whole unless a child is reaped while it is read, and only this thread reaps.
        """
        with contextlib.suppress(OSError):  # not every kernel has the list
            lists = [(task / "children").read_text() for task in Path("/proc/self/task").iterdir()]
            return not self.adopts or set(map(int, " ".join(lists).split())) != self._watched.keys()
        return True

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while zombie := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid = zombie.si_pid
                on_exit = self._watched.pop(pid, None)
                tell_owner = None if on_exit else self._find_owner(pid)
                _, status, usage = os.wait4(pid, 0)
                code = os.waitstatus_to_exitcode(status)
                if not on_exit:
                    self._unclaimed.append((pid, code, time.monotonic()))
                if tell := on_exit or tell_owner:
                    tell(code, usage.ru_utime + usage.ru_stime)


async def exit_code(process: subprocess.Popen[Any]) -> int:
    """Wait for a command that the front ran. Call it at once, with no `await` after `Popen`.

    Use this rather than asyncio's subprocesses, which would take SIGCHLD away from the reaper.
    """
    if Reaper.current is None:
        return await asyncio.to_thread(process.wait)
    exited = asyncio.Event()

    def on_exit(code: int, _: float) -> None:
        process.returncode = code
        exited.set()

    Reaper.current.watch(process.pid, time.monotonic(), on_exit)
    await exited.wait()
    return process.returncode
