"""Find everything that a worker started, however it detached itself.

Parent links find most of it. An orphan has lost its link, so each worker also has a number, its mark,
which it stores where descendants inherit it. No one place is enough:

- RLIMIT_LOCKS, which Linux has not enforced since 2.4. `su` resets it, and a hard limit forbids it.
- An environment variable, which `env -i` and `su -` clear.
- The set of ignored real-time signals, which outlasts all of those but holds only the mark's low bits.
  Only workers use it: a `command` is promised default signals.

A mark's high bits are random for each front, so that no supervisor takes another's processes for its own.
"""

import contextlib
import os
import re
import resource
import secrets
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping
from typing import NamedTuple

RLIMIT_LOCKS = 10
VARIABLE = "SUPERVISOR_MARK"
_SIGNALS = range(46, 64)
_PLACES = {
    "limits": re.compile(rb"Max file locks +(\d+)"),
    "environ": re.compile(rb"%b=(\d{1,20})" % VARIABLE.encode()),
}
_IGNORED = re.compile(rb"SigIgn:\s+([0-9a-f]+)")
_TICKS = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    parent: int
    dead: bool  # a zombie
    cpu_seconds: float  # includes the children that it has waited for
    paging: tuple[bytes, bytes]  # minor faults and resident size: these change as it uses memory


def new_range() -> range:
    """Choose the marks that one front gives to its processes."""
    start = (1 << 62) | secrets.randbits(30) << 32 | secrets.randbits(len(_SIGNALS))
    return range(start, start + (1 << 31))


def set_mark(mark: int) -> None:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))
    os.environ[VARIABLE] = str(mark)
    if os.geteuid() == 0:  # only root can run `su` without a password, or kill what `su` starts
        for bit, number in enumerate(_SIGNALS):
            with contextlib.suppress(OSError):  # emulators reserve some signals
                signal.signal(number, signal.SIG_IGN if mark >> bit & 1 else signal.SIG_DFL)


def mark_of(pid: int, marks: Container[int]) -> int:
    """Which of `marks` the process has, or 0. It is safe to ask this of any process on the host."""
    for name, pattern in _PLACES.items():
        if (match := pattern.search(_read(pid, name))) and int(match[1]) in marks:
            return int(match[1])
    return 0


def mark_of_orphan(pid: int, marks: Collection[int]) -> int:
    """Like `mark_of`, for a known descendant of the front. For those, the mark's low bits are enough."""
    if mark := mark_of(pid, marks):
        return mark
    match, mask = _IGNORED.search(_read(pid, "status")), (1 << len(_SIGNALS)) - 1
    bits = int(match[1], 16) >> (_SIGNALS[0] - 1) & mask if match else 0
    return next((mark for mark in marks if mark & mask == bits), 0) if bits else 0


def list_processes() -> dict[int, Process]:
    processes = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := _read(pid, "stat").rpartition(b") ")[2].split():
            # A process whose main thread has exited shows as a zombie while its other threads run.
            dead = fields[0] in b"ZX" and int(fields[17]) <= 1
            cpu_seconds = sum(map(int, fields[11:15])) / _TICKS
            processes[pid] = Process(int(fields[1]), dead, cpu_seconds, (fields[7], fields[21]))
    return processes


def with_descendants(marked: Mapping[int, int], processes: Mapping[int, Process]) -> dict[int, int]:
    """Extend `marked`, which maps pids to marks, with the descendants of those processes."""
    children = defaultdict(list)
    for pid, process in processes.items():
        children[process.parent].append(pid)
    found, queue = dict(marked), list(marked)
    for parent in queue:
        for child in children[parent]:
            if child not in found:
                found[child] = found[parent]
                queue.append(child)
    return found


def kill(choose: Callable[[dict[int, Process]], Collection[int]], patience: float = 5) -> list[int]:
    """Kill the processes that `choose` picks, repeatedly, since they may be forking.

    Returns those that are still alive after `patience` seconds.
    """
    give_up = time.monotonic() + patience
    while True:
        processes = list_processes()
        pids = [pid for pid in choose(processes) if not processes[pid].dead]
        if not pids or time.monotonic() > give_up:
            return pids
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)


def kill_marked(marks: Container[int]) -> None:
    """Kill every process on the host that has one of `marks`, and its descendants."""

    def choose(processes: dict[int, Process]) -> Collection[int]:
        return with_descendants({pid: mark for pid in processes if (mark := mark_of(pid, marks))}, processes)

    kill(choose)


def _read(pid: int, name: str) -> bytes:
    """Read one of a process's files in /proc, or b"" if the process is gone or may not be read.

    Running out of descriptors raises OSError, so that it is not mistaken for the process's exit.
    """
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall() if name == "environ" else file.read(4096)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
