"""A worker that a template forked: its descriptors, its signals, and the clearing up after it."""

import asyncio
import contextlib
import ctypes
import logging
import os
import secrets
import shutil
import signal
from collections.abc import Container
from pathlib import Path
from time import monotonic

import psutil

from app_protos import marks
from app_protos.link_pb2 import ASSIGN
from app_protos.signals import DUMP_ALL_THREADS, DUMP_ONE_THREAD
from app_protos.slate import Slate
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.output import Output
from app_supervisor.processes.worker import Worker, assignment, slots_for
from app_supervisor.tasks import spawn

log = logging.getLogger("app_supervisor")

_DUMP_LIMIT = 4 << 20
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _memory_file(name: bytes) -> int:
    """Not `os.memfd_create`, which Pythons built for old systems, such as conda's, leave out."""
    fd: int = _libc.memfd_create(name, _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class ForkedWorker(Worker):
    def __init__(self, mark: int, output: Output, tmp: Path, ours: Container[int]) -> None:
        super().__init__()
        loop = asyncio.get_running_loop()
        self.mark = mark
        self.token = secrets.token_hex(16)
        self.output = output
        self.linked: asyncio.Future[None] = loop.create_future()
        self.unlinked: asyncio.Future[None] = loop.create_future()
        self.blank_memory = 0
        self._tmp = tmp
        self._ours = ours
        self._slate_fd = _memory_file(b"slate")
        self._dump_fd = _memory_file(b"stacks")
        self._last_dump = ""

    @property
    def fds(self) -> list[int]:
        return [self.output.write_end, self._slate_fd, self._dump_fd]

    def assign(self, name: str, settings: AppSettings, import_only: bool) -> None:
        self.output.app = name
        self.slate = Slate.create(self._slate_fd, slots_for(settings))
        self._tmp.mkdir(0o700, parents=True)
        if settings.user:
            shutil.chown(self._tmp, settings.user)
        env = {"TMPDIR": str(self._tmp)} | settings.env
        self.link.send(0, ASSIGN, assignment(name, settings, env, import_only).SerializeToString())

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def catch_up(self) -> None:
        self.output.catch_up()

    def is_runnable(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return False

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        return 0

    async def dump_stacks(self, seconds: float) -> str:
        give_up = monotonic() + seconds
        dump = await self._dump(DUMP_ALL_THREADS, give_up)
        if dump.count("hread 0x") >= 100:
            dump = await self._dump(DUMP_ONE_THREAD, give_up)
        return dump

    async def _dump(self, number: int, give_up: float) -> str:
        """Read until it has begun, and then stopped, growing."""
        before = dump = self._read_dump()
        self._signal(number)
        self._signal(signal.SIGCONT)  # a stopped process runs no handler
        while monotonic() < give_up and not self.exited.done():
            await asyncio.sleep(0.01)
            last, dump = dump, self._read_dump()
            if before != last == dump:
                break
        return dump

    def _read_dump(self) -> str:
        if self._dump_fd >= 0:
            self._last_dump = os.pread(self._dump_fd, _DUMP_LIMIT, 0).decode(errors="replace")
        return self._last_dump

    def _signal(self, number: int) -> None:
        if self.pid and not self.exited.done():
            os.kill(self.pid, number)

    def on_exit(self, code: int) -> None:
        self.exited.set_result(code)
        spawn(self._clear_up())

    async def _clear_up(self) -> None:
        try:
            await asyncio.sleep(0.015)  # the replacement has the CPU first
            if survivors := await asyncio.to_thread(self._sweep):
                log.warning("worker %d left processes that SIGKILL has not ended: %s", self.pid, survivors)
            if self.linked.done():
                await asyncio.wait([self.unlinked], timeout=1)
        finally:
            self._read_dump()
            os.close(self._slate_fd)
            os.close(self._dump_fd)
            self._dump_fd = -1
            self.output.close()
            self.gone.set_result(None)

    def _sweep(self) -> list[int]:
        survivors = marks.kill({self.mark}, self._ours)
        shutil.rmtree(self._tmp, ignore_errors=True)
        return survivors
