"""How much memory and CPU time each worker answers for, and how much memory the host lets us all have."""

import asyncio
import contextlib
import logging
import os
import stat
from collections import defaultdict
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import psutil
from anyio import to_thread

from app_protos.process import marks
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.children.children import Children

log = logging.getLogger("app_supervisor")

_FILES_CHANGE = 4 << 20
_FILES_SECONDS = 10  # the longest gap between scans, since the host's total can hide offsetting changes

_Files = dict[tuple[int, int], int]  # sizes by device and inode


class _Pages(NamedTuple):
    paging: object = None  # the pages are counted again only when this changes
    private: int = 0
    proportional: int = 0  # each shared page divided among the processes that map it
    of_files: int = 0  # the part of `proportional` that maps files held in memory


class MemoryMeter:
    def __init__(self, children: Children) -> None:
        self._total = 0
        self._front_at_rest = 0  # the front's own memory, when it was first measured
        self._children = children
        self._pages: dict[int, _Pages] = {}  # by pid
        self._files: dict[int, _Files] = {}  # by mark
        self._files_on_host, self._files_due = 0, 0.0
        self._failing = False
        self._lock = asyncio.Lock()

    async def measure(self, exactly: bool) -> int:
        """See `Launcher.measure`."""
        async with self._lock:
            # Read first: a process that is reaped during the scan must not count twice.
            dead = {child: child.cpu_of_dead for child in self._children.by_mark.values()}
            try:
                figures = await to_thread.run_sync(self._measure, list(dead), exactly)
            except OSError as error:
                if not self._failing:
                    log.warning("can't measure memory, so the last figures stand for now: %s", error)
                self._failing = True
                return self._total
            self._failing = False
            for child, (memory, cpu_seconds) in figures.items():
                child.memory = memory
                child.cpu_total = max(child.cpu_total, dead[child] + cpu_seconds)
            return self._total

    def _measure(self, children: list[Child], exactly: bool) -> dict[Child, tuple[int, float]]:
        processes, front = marks.list_processes(), os.getpid()
        family = self._children.family(processes)
        known = {} if exactly else self._pages
        self._pages = {pid: _pages(pid, processes[pid].paging, known.get(pid)) for pid in (front, *family)}
        members = defaultdict(list)
        for pid, mark in family.items():
            members[mark].append(pid)
        # Looking at every descriptor is slow, so it waits until the host's count of such memory moves.
        on_host = psutil.virtual_memory().shared
        if exactly or abs(on_host - self._files_on_host) > _FILES_CHANGE or monotonic() > self._files_due:
            devices = _memory_devices()
            self._files = {child.mark: _memory_files(members[child.mark], devices) for child in children}
            self._files_on_host, self._files_due = on_host, monotonic() + _FILES_SECONDS
        figures = {}
        for child in children:
            pages = [self._pages[pid] for pid in members[child.mark]]
            # Pages that a worker shares with its own children are private to none of them, but must still
            # count.
            shares = sum(one.proportional for one in pages) - child.template_memory
            memory = max(sum(one.private for one in pages), shares)
            memory += _unmapped(self._files.get(child.mark, {}), pages)
            figures[child] = memory, sum(processes[pid].cpu_seconds for pid in members[child.mark])
        everyone = list(self._pages.values())
        files = {key: size for found in self._files.values() for key, size in found.items()}
        self._front_at_rest = self._front_at_rest or self._pages[front].proportional
        growth = max(0, self._pages[front].proportional - self._front_at_rest)
        self._total = sum(one.proportional for one in everyone) + _unmapped(files, everyone) - growth
        return figures


def _unmapped(files: _Files, pages: list[_Pages]) -> int:
    return max(0, sum(files.values()) - sum(one.of_files for one in pages))


def _pages(pid: int, paging: object, last: _Pages | None) -> _Pages:
    """Count a process's pages. That is slow, so `last` is reused if the process has touched or freed none."""
    if last and last.paging == paging:
        return last
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_bytes().splitlines()[1:]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        # It has exited, the system has no such file, or it is another user's and we lack ptrace rights.
        return _Pages(paging, 0, resident(pid))
    sizes = defaultdict(int, {name: int(size) << 10 for name, size, *_ in map(bytes.split, lines)})
    private = sizes[b"Private_Clean:"] + sizes[b"Private_Dirty:"] + sizes[b"Private_Hugetlb:"]
    return _Pages(paging, private, sizes[b"Pss:"], sizes[b"Pss_Shmem:"])


def _memory_devices() -> set[int]:
    """The file systems that keep their files in memory."""
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    numbers = [mount[2] for mount in mounts if mount[mount.index(b"-") + 1] in (b"tmpfs", b"ramfs")]
    return {os.makedev(*map(int, number.split(b":"))) for number in numbers}


def _memory_files(pids: list[int], devices: set[int]) -> _Files:
    """Files in memory that these processes are writing or alone keep alive."""
    found: list[os.stat_result] = []
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if _is_held_in_memory(path := f"/proc/{pid}/fd/{fd}", devices):
                        found.append(os.stat(path))
    return {(status.st_dev, status.st_ino): status.st_blocks * 512 for status in found}


def _is_held_in_memory(descriptor: str, devices: set[int]) -> bool:
    target = os.readlink(descriptor)
    if target.startswith("/memfd:"):
        return not target.startswith("/memfd:supervisor-")
    if not target.startswith("/") or (status := os.stat(descriptor)).st_dev not in devices:
        return False
    return not status.st_nlink or bool(os.lstat(descriptor).st_mode & stat.S_IWUSR)  # open for writing


def resident(pid: int) -> int:
    with contextlib.suppress(psutil.Error, OSError):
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
