"""A request's whole body, kept in a temporary file, so that a slow client holds no thread of a WSGI app."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable
from io import BytesIO
from typing import IO, Self, TypeVar

from app_protos.errors import CallError
from app_supervisor.routing.app_queue import AppQueue

T = TypeVar("T")

_ALWAYS_IN_MEMORY = 128 << 10
_on_disk: Counter[str] = Counter()  # the bytes in each app's files


class SpooledBody:
    """Use it with `with`. Its methods raise CallError if max_spooled or the disk has no room."""

    def __init__(self, queue: AppQueue, window: int) -> None:
        self.size = 0
        self._window = min(window, queue.settings.max_message)
        self._unwritten = BytesIO()
        self.is_on_disk = False
        self._queue = queue
        self._written = 0
        self._file: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        _on_disk[self._queue.name] -= self._written
        self._written = 0
        if file := self._file:
            self._file = None
            asyncio.get_running_loop().run_in_executor(None, file.close)  # freeing a large file is slow

    @property
    def _in_memory(self) -> int:
        """The most to keep in memory: the call's window, while max_buffered has plenty of room."""
        buffer = self._queue.buffer
        return max(_ALWAYS_IN_MEMORY, self._window if buffer.has_room(buffer.limit // 2) else 0)

    def check_room(self, size: int) -> None:
        """Check that the body may grow to `size`. An app's only upload may pass max_spooled."""
        name, limit = self._queue.name, self._queue.settings.max_spooled
        others = _on_disk[name] - self._written
        if others and size > self._in_memory and others + size > limit:
            raise CallError("overloaded", f"{name}'s uploads are at its max_spooled of {limit} bytes")

    async def add(self, piece: bytes, is_last: bool) -> None:
        self.size += len(piece)
        self._unwritten.write(piece)
        if self.held > self._in_memory or (is_last and self.is_on_disk):
            self.check_room(self.size)
            data, self.is_on_disk = self.take_unwritten(), True
            _on_disk[self._queue.name] += len(data)
            self._written += len(data)
            await _on_thread(lambda: self._write(data, is_last))

    @property
    def held(self) -> int:
        """How much of the body is in memory."""
        return self._unwritten.tell()

    def take_unwritten(self) -> bytes:
        """Return what is in memory, which is all of a body that is not on disk."""
        data, self._unwritten = self._unwritten.getvalue(), BytesIO()
        return data

    async def read(self, size: int) -> bytes:
        """Return the next piece of a body that is whole and on disk."""
        file = self._file
        assert file
        return await _on_thread(lambda: file.read(size))

    def _write(self, data: bytes, is_last: bool) -> None:
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        file.write(data)
        file.flush()
        if is_last:
            file.seek(0)


async def _on_thread(step: Callable[[], T]) -> T:
    """Use the disk from a thread, since a slow one must not hold up the other apps."""
    try:
        return await asyncio.to_thread(step)
    except OSError as error:
        message = f"the request's body can't be kept in a temporary file: {error.strerror}"
        raise CallError("overloaded", message) from None
