"""The front's link with its parent."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import signal
from collections.abc import Callable

import anyio

from app_protos.process.memory_files import memory_file
from app_supervisor.parent import protocol as say

_PR_SET_PDEATHSIG = 1

OnMessage = Callable[[list[str], int | None], None]


class ParentLink:
    def __init__(self) -> None:
        self.role = os.environ.pop(say.ROLE)
        self.inherited = say.take_descriptors()  # descriptors by name; each user pops its own
        self.on_death: Callable[[], None] = lambda: None  # ends all that the front has started
        self._channel = say.Channel(self.inherited.pop(say.CHANNEL))
        self._has_unsent = asyncio.Event()
        self._report = self.inherited.pop(say.REPORT, None)
        if (stderr := self.inherited.pop(say.STDERR, None)) is not None:
            os.dup2(stderr, 2)
            os.close(stderr)
        self._parent = os.getppid()
        # Have the kernel send SIGCONT when the parent dies. SIGKILL would leave nobody to kill the workers,
        # whereas SIGCONT can be handled, and wakes even a stopped process.
        signal.signal(signal.SIGCONT, lambda *_: self._follow_parent(os.getppid() != self._parent))
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)

    @property
    def has_predecessor(self) -> bool:
        """Whether another front serves until this one is ready."""
        return self.role in (say.UPGRADE, say.ROLLBACK)

    @property
    def is_rerun(self) -> bool:
        """Whether this front runs what an earlier one ran, rather than what is on disk."""
        return self.role in (say.RECOVERY, say.ROLLBACK)

    def send(self, *words: str, fd: int | None = None) -> None:
        self._channel.send(*words, fd=fd)
        if self._channel.unsent:
            self._has_unsent.set()

    async def flush(self) -> None:
        while self._channel.unsent:
            await asyncio.sleep(0.002)
            self._channel.flush()

    def keep(self, name: str, fd: int) -> None:
        """Have the parent hold a copy of `fd`, in place of any of that name."""
        self.send(say.KEEP, name, fd=fd)

    def keep_bytes(self, name: str, contents: bytes) -> None:
        with open(memory_file("kept"), "wb") as file:
            file.write(contents)
            file.flush()
            self.keep(name, file.fileno())

    def close_inherited(self) -> None:
        while self.inherited:
            os.close(self.inherited.popitem()[1])

    def report(self, failure: str) -> None:
        """Report why this front failed to the operator who asked for the upgrade."""
        if self._report is not None:
            os.write(self._report, f"{failure}\n".encode(errors="backslashreplace"))

    async def roll_back(self, failure: str) -> None:
        """Ask for this upgrade to be undone. Returns if that fails, and so no front will take over from us.

        Parents of release 0.2.0 don't say so. But every process has closed the report by then, and that
        frees a lock that we leave on it.
        """
        assert self._report is not None
        self.report(failure)
        fcntl.flock(self._report, fcntl.LOCK_EX)
        with open(f"/proc/self/fd/{self._report}", "rb") as reopened:
            os.close(self._report)
            self._report = None
            self.send(say.ROLL_BACK)
            while True:
                with contextlib.suppress(BlockingIOError):
                    return fcntl.flock(reopened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await anyio.sleep(0.02)

    async def run(self, hang_timeout: float, handlers: dict[str, OnMessage]) -> None:
        """Send heartbeats to the parent, and pass each of its messages to the handler for its first word."""

        def read() -> None:
            while message := self._channel.receive():
                (word, *arguments), fd = message
                if word in handlers:
                    handlers[word](arguments, fd)
            self._follow_parent(not self._channel.is_open)

        loop = asyncio.get_running_loop()
        loop.add_reader(self._channel.socket.fileno(), read)
        try:
            while True:
                self.send(say.BEAT, str(hang_timeout))
                await self.flush()
                self._has_unsent.clear()
                with anyio.move_on_after(min(0.5, hang_timeout / 4)):
                    await self._has_unsent.wait()
        finally:
            loop.remove_reader(self._channel.socket.fileno())

    def _follow_parent(self, is_dead: bool) -> None:
        if is_dead:
            try:
                self.on_death()
            finally:
                os._exit(1)


def read_all(fd: int) -> bytes:
    """Read a whole file without moving its offset, which other processes share."""
    return os.pread(fd, os.fstat(fd).st_size, 0)
