"""How much memory each worker answers for, and how much the host lets us all have."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from app_protos import marks
from app_supervisor.processes.forked import ForkedWorker


class _Usage(NamedTuple):
    stamp: object = None
    private: int = 0
    proportional: int = 0


class Meter:
    def __init__(self, all_marks: range) -> None:
        self._marks = all_marks
        self._known: dict[int, _Usage] = {}
        self._lock = asyncio.Lock()

    async def measure(self, workers: list[ForkedWorker], others: list[int], exactly: bool) -> int:
        async with self._lock:
            return await asyncio.to_thread(self._measure, workers, others, exactly)

    def _measure(self, workers: list[ForkedWorker], others: list[int], exactly: bool) -> int:
        owners = {worker.pid: worker.mark for worker in workers} | dict.fromkeys(others, 0)
        owners |= marks.find(self._marks, skip=owners)
        self._known = {
            pid: _usage(pid, _Usage() if exactly else self._known.get(pid, _Usage())) for pid in owners
        }
        private, proportional = Counter[int](), Counter[int]()
        for pid, usage in self._known.items():
            private[owners[pid]] += usage.private
            proportional[owners[pid]] += usage.proportional
        for worker in workers:
            # Pages that it shares with a child of its own are private to neither, yet they are its.
            worker.memory = max(private[worker.mark], proportional[worker.mark] - worker.blank_memory)
        return proportional.total()


def _usage(pid: int, last: _Usage) -> _Usage:
    """Walking a process's pages is slow, so it is skipped if it has touched or freed none."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b") ")[2].split()
        stamp = (fields[7], fields[21])  # minor faults, resident pages
        if stamp == last.stamp:
            return last
        try:
            full = psutil.Process(pid).memory_full_info()
            return _Usage(stamp, full.uss, full.pss)
        except psutil.AccessDenied:  # another user's, in a container without ptrace rights
            rough = psutil.Process(pid).memory_info()
            return _Usage(stamp, 0, rough.rss)
    except (OSError, IndexError, psutil.Error):
        return _Usage()


def resident(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def cgroup_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit on our cgroup or above it, in either version."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                    limits.append(
                        int((root / "sys/fs/cgroup" / mount / folder.relative_to("/") / name).read_text())
                    )
    return min((limit for limit in limits if limit < 1 << 60), default=None)
