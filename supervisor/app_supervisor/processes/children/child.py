"""One process of the front's, of any kind: its descriptors, its signals and its stack dumps."""

import asyncio
import contextlib
import os
import signal
import socket
import stat
import subprocess
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from app_protos.process import marks
from app_protos.process.memory_files import memory_file
from app_protos.process.signals import DUMP_ALL_THREADS, DUMP_ELSEWHERE, DUMP_ONE_THREAD
from app_supervisor.processes.children.child_output import ChildOutput, LineSink

_DUMP_LIMIT = 4 << 20
_DUMP_POLL_SECONDS = 0.01  # a dump is polled, since a write to a file wakes nobody


class Child:
    """A handle that is made before its process, so that a kill can be asked for at any moment.

    `exited` and `gone` are shared futures: wait for them with `asyncio.wait`, which never cancels them.
    """

    def __init__(self, mark: int, log: LineSink, uid: int, minded: bool) -> None:
        """If `minded`, the process will not be our child, and its parent, the minder, reports its exit."""
        loop = asyncio.get_running_loop()
        self.mark = mark
        self.uid = uid
        self.pid = 0
        self.exited: asyncio.Future[int] = loop.create_future()
        # Done once all that it started is dead too, and its last output has been read.
        self.gone: asyncio.Future[None] = loop.create_future()
        # Figures for the process together with its descendants.
        self.memory = 0
        self.cpu_total = 0.0
        self.cpu_of_dead = 0.0
        self.template_memory = 0  # what it shared with its template as it was forked
        self.left_others = False  # some of its descendants outlived it, and were killed
        self._kill_requested = False
        self._last_dump = ""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self.output = ChildOutput(log)
            ours.callback(self.output.close)
            theirs.callback(os.close, self.output.write_end)
            if uid != os.geteuid():  # or it could not open /dev/stdout
                os.fchown(self.output.write_end, uid, -1)
            self._dump_fd = memory_file("stacks")
            ours.callback(os.close, self._dump_fd)
            # Unlike the link, this socket can carry descriptors.
            self.channel, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            ours.enter_context(self.channel).setblocking(False)
            self.far_end = theirs.enter_context(far_end).fileno()
            # What the template that forks it needs.
            self.fds = [self.output.write_end, self._dump_fd, self.far_end]
            self.minder: socket.socket | None = None
            if minded:
                self.minder, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                ours.enter_context(self.minder)
                self.fds.append(theirs.enter_context(far_end).fileno())
            self._ours, self._theirs = ours.pop_all(), theirs.pop_all()

    async def spawn(self, words: list[str], stdin: int = subprocess.DEVNULL, **options: Any) -> int:
        """Make the process by running `words`, and return its pid. `options` are for `Popen`."""
        output = self.output.write_end
        # A session of its own, since Ctrl-C is for the front, which then drains.
        process = subprocess.Popen(
            words, stdin=stdin, stdout=output, stderr=output, start_new_session=True, **options
        )
        process.returncode = 0  # the reaper waits for it, so Popen must not
        return process.pid

    def on_start(self, pid: int) -> None:
        self.pid = self.output.pid = pid
        self._theirs.close()
        if self.minder:
            asyncio.get_running_loop().add_reader(self.minder.fileno(), self._read_exit_code, self.minder)
        if self._kill_requested:
            self.kill()

    def _read_exit_code(self, minder: socket.socket) -> None:
        """Read the exit code from the minder. If the minder was killed, the process died with it."""
        asyncio.get_running_loop().remove_reader(minder.fileno())
        self.on_exit(int(minder.recv(16) or -signal.SIGKILL), 0)

    def on_exit(self, code: int, cpu_seconds: float) -> None:
        self.add_cpu(code, cpu_seconds)
        self.exited.set_result(code)

    def add_cpu(self, _: int, cpu_seconds: float) -> None:
        """Add the CPU time of this process or one of its descendants, once the front has reaped it."""
        self.cpu_of_dead += cpu_seconds
        self.cpu_total = max(self.cpu_total, self.cpu_of_dead)

    def on_gone(self) -> None:
        self._read_dump()
        self._dump_fd = -1
        self._theirs.close()
        self._ours.close()
        self.gone.set_result(None)

    def kill(self) -> None:
        self._kill_requested = True
        self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        if self.pid and not self.exited.done():
            with contextlib.suppress(ProcessLookupError):  # it was reaped before we knew its pid
                os.kill(self.pid, number)

    def set_session_nice(self, nice: int) -> None:
        """Where the scheduler groups processes by session, only the group's value counts between apps."""
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.pid}/autogroup").write_text(str(nice))

    def has_marked(self, pid: int) -> bool:
        """Whether that process carries this one's mark, as its descendants do."""
        return bool(marks.mark_of(pid, [self.mark]))

    def is_runnable(self) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return False

    def threads(self) -> list[int]:
        with contextlib.suppress(OSError):
            return list(map(int, os.listdir(f"/proc/{self.pid}/task")))
        return [self.pid]

    async def dump_stacks(self, seconds: float) -> str:
        """Return a stack dump, which can crash a busy process.

        For a dead one, return what its crash wrote.
        """
        give_up = monotonic() + seconds
        dump = await self._dump(DUMP_ALL_THREADS, give_up)
        if dump.count("hread 0x") >= 100:
            dump = await self._dump(DUMP_ONE_THREAD, give_up)
        return dump

    async def _dump(self, number: int, give_up: float) -> str:
        """Signal the process, and read until its dump has begun to grow and then stopped."""
        before = dump = self._read_dump()
        self.signal(number)
        self.signal(signal.SIGCONT)  # a stopped process runs no handler
        while monotonic() < give_up and not self.exited.done():
            await asyncio.wait([self.exited], timeout=_DUMP_POLL_SECONDS)
            last, dump = dump, self._read_dump()
            if before != last == dump:
                break
        return dump

    def _read_dump(self) -> str:
        if self._dump_fd >= 0:
            dump = os.pread(self._dump_fd, _DUMP_LIMIT, 0)
            if dump.startswith(DUMP_ELSEWHERE):
                note, _, dump = dump.removeprefix(DUMP_ELSEWHERE).partition(b"\0")
                dump = dump or self._read_apps_dump(note)
            self._last_dump = dump.decode(errors="replace")
        return self._last_dump

    def _read_apps_dump(self, note: bytes) -> bytes:
        """Read a crash dump from the app's own faulthandler file. We may be root, so the app must own it."""
        if not self.exited.done() or self.exited.result() in (0, -signal.SIGKILL):
            return b""
        start, _, path = note.partition(b" ")
        with contextlib.suppress(OSError, ValueError, OverflowError), contextlib.ExitStack() as stack:
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            if stat.S_ISREG((status := os.fstat(fd)).st_mode) and status.st_uid == self.uid:
                text = os.pread(fd, _DUMP_LIMIT, max(int(start), status.st_size - _DUMP_LIMIT))
                return b"".join(text.rpartition(b"Fatal Python error")[1:]) if b"Fatal Py" in text else b""
        return b""
