"""Find everything that a worker started, however it detached itself.

A process can leave its group, its session, its parent and its environment, but it keeps its
resource limits. Linux has not enforced RLIMIT_LOCKS since 2.4, so a worker stores a number there,
its mark, and every descendant inherits it. The high bits are random for each run of the front.
"""

import contextlib
import os
import re
import resource
import secrets
import signal
import time
from collections.abc import Container

_RLIMIT_LOCKS = 10
_LIMIT = re.compile(rb"Max file locks +(\d+)")


def new_range() -> range:
    start = (1 << 62) | secrets.randbits(30) << 32
    return range(start, start + (1 << 32))


def set_mark(mark: int) -> None:
    resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def find(marks: Container[int], skip: Container[int] = ()) -> dict[int, int]:
    """The mark of each living process that has one of `marks`, by pid."""
    found = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and int(name) not in skip:
            match = _LIMIT.search(_read(f"/proc/{name}/limits"))
            if match and int(match[1]) in marks and not _is_zombie(name):
                found[int(name)] = int(match[1])
    return found


def kill(marks: Container[int], skip: Container[int] = (), patience: float = 5) -> list[int]:
    """Kill until none is left, since they may be forking. Returns those that would not die."""
    give_up = time.monotonic() + patience
    while (pids := find(marks, skip)) and time.monotonic() < give_up:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
    return list(pids)


def _is_zombie(pid: str) -> bool:
    return _read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] in (b"Z", b"X", b"")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:  # it has just exited
        return b""
