"""Keep a folder's disk off the front's loop. Each has its own threads, so a slow one delays no other."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from app_protos.errors import CallError
from app_supervisor.doors.static.folder import PIECE_BYTES, File, Folder

T = TypeVar("T")

_THREADS = 4
_MOST_SENT = 4 << 20  # by the kernel, in one trip to a thread
_PIECE_AFTER_SENDING = 96 << 10  # just enough to block a connection whose socket is full
_MOST_WAITING = 16384  # requests, counting those that have timed out and are still in a thread's queue

Query = tuple[str, tuple[str, ...]]  # a file's name, and the encodings that will do
Found = File | CallError | None
OnFound = Callable[[Found], None]


class Disk:
    def __init__(self, folder: Folder, timeout: float) -> None:
        self.folder = folder
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(_THREADS, "static")
        self._loop = asyncio.get_running_loop()
        self._next: dict[Query, list[OnFound]] = {}
        self._waiting = 0

    def find(self, query: Query, on_found: OnFound) -> None:
        """Look for a file. All that are asked for on one pass of the loop share one trip to a thread."""
        if self._waiting >= _MOST_WAITING:
            raise CallError("app_unavailable", "the disk that has this file does not answer")
        self._waiting += 1
        if not self._next:
            self._loop.call_soon(self._send_batch)
        self._next.setdefault(query, []).append(on_found)

    def _send_batch(self) -> None:
        batch, self._next = self._next, {}
        queries, count = list(batch), sum(map(len, batch.values()))

        def look() -> None:
            self._loop.call_soon_threadsafe(finish, [self._look_for(query) for query in queries])

        def finish(results: list[Found]) -> None:
            timer.cancel()
            self._waiting -= count
            tell(results)

        def time_out() -> None:
            tell([self._too_slow()] * len(queries))

        def tell(results: list[Found]) -> None:
            for query, result in zip(queries, results, strict=True):
                for on_found in batch.pop(query, ()):
                    on_found(result)

        timer = self._loop.call_later(self._timeout, time_out)
        self._threads.submit(look)

    def _look_for(self, query: Query) -> Found:
        try:
            return self.folder.find(*query)
        except OSError as error:
            return _unreadable(error)

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread. Raises CallError."""
        try:
            async with asyncio.timeout(self._timeout):
                return await self._loop.run_in_executor(self._threads, work)
        except TimeoutError:
            raise self._too_slow() from None
        except OSError as error:
            raise _unreadable(error) from None

    def run_later(self, work: Callable[[], object]) -> None:
        self._threads.submit(work)

    def _too_slow(self) -> CallError:
        return CallError("deadline_exceeded", f"the disk did not answer within {self._timeout:.3g} s")


class OpenFile:
    """A large file that is being sent. A cancelled read may still be running, so all of it takes a lock."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.socket: int | None = None  # a copy of the client's descriptor, which `close` closes
        self._fd: int | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    async def open(self, file: File) -> File | None:
        """Returns the file as it is now."""

        def open_file() -> File | None:
            with self._lock:
                if self._is_closed or not (opened := self._disk.folder.open(file.name, file.encoding)):
                    return None
                self._fd, current = opened
                return current

        return await self._disk.run(open_file)

    async def advance(self, start: int, stop: int, may_send: bool) -> tuple[int, bytes]:
        """Return how many bytes from `start` went straight to `socket`, and the piece that follows those.

        The kernel sends them with no copy, for as long as the socket has room. The piece goes through the
        connection, which knows how to wait for its client, and which finds any error that stopped the kernel.
        """

        def send_and_read() -> tuple[int, bytes]:
            with self._lock:
                if self._fd is None:
                    return 0, b""
                sent = 0
                if may_send and self.socket is not None:
                    with contextlib.suppress(OSError):
                        sent = os.sendfile(self.socket, self._fd, start, min(_MOST_SENT, stop - start - 1))
                size = _PIECE_AFTER_SENDING if sent else PIECE_BYTES
                return sent, os.pread(self._fd, min(size, stop - start - sent), start + sent)

        sent, piece = await self._disk.run(send_and_read)
        if not piece:
            raise CallError("app_unavailable", "the file shrank while it was being sent")
        return sent, piece

    def close(self) -> None:
        def close_file() -> None:
            with self._lock:
                descriptors, self._fd, self._is_closed = (self.socket, self._fd), None, True
                for fd in descriptors:
                    if fd is not None:
                        os.close(fd)

        self._disk.run_later(close_file)


def _unreadable(error: OSError) -> CallError:
    return CallError("app_unavailable", f"the file can't be read: {error.strerror}")
