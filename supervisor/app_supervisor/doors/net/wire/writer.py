"""A socket's output: write it in turns, and know how much of it has reached the peer."""

import asyncio
import contextlib
import os
import socket
from collections import deque
from time import monotonic
from typing import cast

from app_protos.transport import turns
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.wire import kernel

WRITE_SIZE = 512 << 10  # the most that one step writes
_LARGEST_VIEWED = 2 << 20


class Writer(asyncio.Protocol):
    """The writing half of a `Connection`."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.group: object = None  # the group whose turns it shares: the app that it last called
        self.closing = False
        self.is_lost = False
        self.blocked = False  # it has output that the peer has yet to take
        self.written = 0  # bytes given to the transport
        self.confirmed = 0  # how many of those the peer has shown that it read, by answering a ping
        self._unsent: deque[memoryview] = deque()
        self._full = False  # the transport's write buffer is full
        self._delivered = 0  # how many bytes had reached the peer at the last look
        self._took_at = monotonic()
        self._resets_on_close = False

    @property
    def _socket(self) -> socket.socket:
        return cast(socket.socket, self.transport.get_extra_info("socket"))

    def _on_writable(self) -> None:
        """Called when it is no longer `blocked`."""

    def write(self, data: bytes) -> None:
        if self.closing:
            return
        if len(data) <= WRITE_SIZE and not self._unsent:
            self.written += len(data)
            self.transport.write(data)
        else:
            self.blocked = True
            self._unsent.append(memoryview(data))
            if len(self._unsent) == 1:
                turns.later(self._write_piece, self.group)

    def write_together(self, parts: tuple[bytes, ...]) -> None:
        """Like `write` for each part, but with one system call if they fit in a step."""
        size = sum(map(len, parts))
        if size <= WRITE_SIZE and not self._unsent and not self.closing:
            self.written += size
            self.transport.writelines(parts)
        else:
            for part in filter(None, parts):
                self.write(part)

    @property
    def is_flushed(self) -> bool:
        """Whether the kernel has all that was written."""
        return not (self.closing or self._unsent or self.transport.get_write_buffer_size())

    def copy_descriptor(self) -> int:
        return os.dup(self._socket.fileno())

    def pause_writing(self) -> None:
        self._full = self.blocked = True

    def resume_writing(self) -> None:
        self._full = False
        turns.later(self._write_piece, self.group)

    def _write_piece(self) -> bool:
        if self._unsent and not self._full:
            data = self._unsent.popleft()
            if len(data) > WRITE_SIZE:
                self._unsent.appendleft(data[WRITE_SIZE:])
            piece = data[:WRITE_SIZE]
            self.written += len(piece)
            # A view keeps its whole body in memory, even once that has left the app's buffer.
            self.transport.write(piece if len(cast(bytes, data.obj)) <= _LARGEST_VIEWED else bytes(piece))
        if self.blocked and not (self._unsent or self._full or self.closing):
            self.blocked = False
            self._on_writable()
            return False
        return bool(self._unsent) and not self._full

    # The peer's progress. Bytes in our buffers, or in the kernel's, have not been delivered.

    def backlog(self) -> int:
        """How many bytes of output have yet to reach the peer."""
        return self._in_transit() + self.queued

    @property
    def queued(self) -> int:
        """The part of the backlog that has not been given to the transport."""
        return sum(map(len, self._unsent))

    def took_at(self) -> float:
        """When the peer was last seen to take output. Only a call to this looks, so call it regularly."""
        delivered = self.written - self._in_transit()
        if delivered > self._delivered:
            self._took_at = monotonic()
        self._delivered = delivered  # it can fall, since the kernel also counts the overhead of each write
        return self._took_at

    @property
    def may_be_far_behind(self) -> bool:
        """Whether much output may still be unread, if only in the peer's own buffers."""
        return self.written - self.confirmed > limits.FAR_BEHIND_BYTES

    def _in_transit(self) -> int:
        if self.is_lost:
            return 0
        return kernel.undelivered(self._socket) + self.transport.get_write_buffer_size()

    # The end of the output.

    def end_output(self) -> None:
        if not self.transport.is_closing():
            with contextlib.suppress(OSError):
                self.transport.write_eof()

    def reset_on_close(self, reset: bool) -> None:
        """Use this while the peer would take a plain close for the end of its reply. `close` undoes it."""
        if reset != self._resets_on_close:
            self._resets_on_close = reset
            kernel.set_reset_on_close(self._socket, reset)
