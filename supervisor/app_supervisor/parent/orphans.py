"""Clear up after a front. The parent is a subreaper, so it adopts all that a dead front had started."""

import os
import signal
import time

_PATIENCE_SECONDS = 2  # a process in uninterruptible sleep may never die
_PF_EXITING = 4


class Orphans:
    def __init__(self) -> None:
        # Children that no front started: from before an `exec`, or those that PID 1 adopts in a container.
        self._strangers = _list_children()

    def note_strangers(self, fronts: set[int]) -> None:
        """Record the children that no front started.

        A living front adopts its own orphans, so any child that we gain while no front is exiting is a
        stranger.
        """
        children = _list_children() - fronts
        if children <= self._strangers or not any(map(_is_exiting, fronts)):
            self._strangers = children

    def kill(self, fronts: set[int]) -> None:
        """Kill the orphans of dead fronts, sparing the living `fronts`.

        This repeats until none is left, since each death hands us that process's children.
        """
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while (pids := _list_children() - fronts - self._strangers) and time.monotonic() < give_up:
            for pid in pids:
                try:
                    os.kill(pid, signal.SIGKILL)
                except PermissionError:
                    self._strangers.add(pid)
            time.sleep(0.002)
            for pid in pids:
                os.waitpid(pid, os.WNOHANG)


def _list_children() -> set[int]:
    return set(map(int, _read("/proc/thread-self/children").split()))


def _is_exiting(pid: int) -> bool:
    """Whether a process is exiting. One with many threads orphans its children before it can be reaped."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
    return not fields or fields[0] == b"Z" or bool(int(fields[6]) & _PF_EXITING)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
