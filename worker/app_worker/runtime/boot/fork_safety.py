"""Find what an import left behind that two forks of this process could not safely share."""

import contextlib
import fcntl
import gc
import os
import socket
import stat
import threading
from pathlib import Path
from typing import NamedTuple

# jemalloc, which pyarrow and polars bring, looks after its own thread across a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class Baseline(NamedTuple):
    """What was there before an import, such as a thread that `sitecustomize` started."""

    descriptors: set[int]
    threads: list[threading.Thread]

    @classmethod
    def now(cls) -> "Baseline":
        return cls(_open_descriptors(), threading.enumerate())


def _open_descriptors() -> set[int]:
    # The listing includes the descriptor that was used to read it, which is closed by now.
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


def hazard_from_library(before: Baseline) -> str:
    """Describe a thread or socket that an import left behind, or return "" if there is none."""
    for thread in threading.enumerate():
        if thread not in before.threads:
            return f"a thread running ({thread.name})"
    return next(filter(None, map(_socket, _open_descriptors() - before.descriptors)), "")


def hazard_from_app(before: Baseline) -> str:
    """Like `hazard_from_library`, but also look for databases and native threads.

    The check is stricter because an app's forks run side by side, and use everything that it opened.
    """
    gc.collect()
    database = next(filter(None, map(_database, _open_descriptors() - before.descriptors)), "")
    return hazard_from_library(before) or database or _native_thread(before)


def reopen_files() -> None:
    """In a new fork, take an offset of our own in each file that an import left open to read.

    Forks otherwise share one, so each would skip what the others have read. Logs must share it.
    """
    for fd in _open_descriptors():
        path, flags = f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL)
        reads = flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_PATH
        if reads and os.path.isfile(path) and not os.readlink(path).startswith("/memfd:supervisor-"):
            own = os.open(path, flags & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd, os.get_inheritable(fd))
            os.close(own)


def _socket(fd: int) -> str:
    if not stat.S_ISSOCK(os.fstat(fd).st_mode):
        return ""
    with socket.socket(fileno=os.dup(fd)) as copy:
        for word, read in (("to", copy.getpeername), ("on", copy.getsockname)):
            with contextlib.suppress(OSError):
                if address := read():
                    place = f"{address[0]}:{address[1]}" if isinstance(address, tuple) else address
                    return f"a socket open ({word} {place!s})"
    return "a socket open (one with no address, such as an event loop has)"


def _database(fd: int) -> str:
    """Describe `fd` if it looks like a database: a named file that is open to read and write.

    That leaves out logs, which are opened to append, and shared memory, which has no name.
    """
    status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
    if stat.S_ISREG(status.st_mode) and status.st_nlink and flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR:
        return f"a database or another file open for writing ({os.readlink(f'/proc/self/fd/{fd}')})"
    return ""


def _native_thread(before: Baseline) -> str:
    """Describe a native thread that is unsafe to fork, or return "".

    Some libraries, such as OpenBLAS, end their threads before a fork. So this forks once before it looks.
    """
    if len(os.listdir("/proc/self/task")) > 1:
        if (child := os.fork()) == 0:
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
    known = {os.getpid(), *(thread.native_id for thread in before.threads)}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name = (task / "comm").read_text().strip()
            if int(task.name) not in known and name not in _HARMLESS_THREADS:
                return f"a native thread running ({name})"
    return ""
