"""Shared memory that carries large payloads one way, beside a link.

A payload that went in a frame would be copied by protobuf, by HTTP/2 and by the kernel, at both ends. Here
the writer copies it in and the reader copies it out, so the writer can't change what the reader has checked.
The ring holds nothing but payloads: the link says where each is, and when it has been read.
"""

import asyncio
import contextlib
import mmap
from typing import BinaryIO

RING_BYTES = 2 << 20
_IDLE_SECONDS = 1.0


class Ring:
    """`RING_BYTES` of a mapping, from `start`. Pieces are read in the order in which they were put."""

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory, self._start = memory, start
        self._unread: list[int] = []  # the offset of each piece, oldest first
        self._end = 0  # of the newest piece
        self._was_used = False  # since the timer was set
        self._timer: asyncio.TimerHandle | None = None

    # The writer's end.

    def put(self, piece: bytes | memoryview) -> int | None:
        """Copy a piece in and return its offset, or None if there is no room yet."""
        size = len(piece)
        if self._memory.closed or (at := self._find_room(size)) is None:
            return None
        self._memory[self._start + at : self._start + at + size] = piece
        self._unread.append(at)
        self._end, self._was_used = at + size, True
        return at

    def _find_room(self, size: int) -> int | None:
        if not self._unread:
            return 0
        oldest, end = self._unread[0], self._end
        if end <= oldest:  # it has wrapped round
            return end if end + size <= oldest else None
        if end + size <= RING_BYTES:
            return end
        return 0 if size <= oldest else None

    def free(self, count: int) -> None:
        """Note that the oldest `count` pieces have been read."""
        del self._unread[:count]
        if not self._timer:
            self._release_if_idle()

    def _release_if_idle(self) -> None:
        """Give the pages back to the kernel, so that an idle app pays nothing for its rings."""
        self._timer = None
        if self._was_used:
            self._was_used = False
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._release_if_idle)
        elif not self._unread:  # otherwise `free` comes here again
            with contextlib.suppress(OSError, ValueError):  # the mapping may have been closed
                self._memory.madvise(mmap.MADV_REMOVE, self._start, RING_BYTES)

    # The reader's end.

    def copy_out(self, at: int, size: int, into: BinaryIO) -> None:
        if at + size > RING_BYTES:
            raise ValueError("the other end of the link named bytes that are outside its ring")
        into.write(memoryview(self._memory)[self._start + at : self._start + at + size])
