"""One accepted socket: it reads and writes in turns, and is closed when its peer stays silent."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import cast

from app_protos import turns
from app_supervisor.doors.net import limits

log = logging.getLogger("app_supervisor")

WRITE_SIZE = 512 << 10  # the most that one step writes
_READ_AHEAD = 64 << 10
# Input is parsed in slices. They grow while they are quick, as a large body's are, and shrink when they are
# full of small requests or messages.
_SMALLEST_SLICE = 512
_SLICE_SECONDS = 0.0002


class ProtocolDriver:
    """Drives the protocol of one connection: HTTP/1.1, HTTP/2 or WebSocket."""

    largest_slice = 64 << 10
    body_left = 0  # bytes that are sure to be one body's, and so need no slicing

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection

    def feed(self, data: bytes) -> None:
        raise NotImplementedError

    def on_writable(self) -> None:
        """Called when the connection is no longer `blocked`."""

    def on_eof(self) -> None:
        self.connection.close()

    def on_idle(self) -> None:
        self.connection.close()

    def on_lost(self) -> None:
        """Called when the connection is gone, and nothing more can be read or written."""

    def is_dispensable(self) -> bool:
        """Whether the connection can close without cutting a call. A half-sent request is not yet a call."""
        return bool(self.connection.idle_since)

    # A drain calls `warn`, waits while any connection `may_bring_calls`, and then calls `seal`.

    def warn(self, grace: float) -> None:
        """Ask the client to take its next call elsewhere. It has `grace` seconds, which may be 0."""

    def may_bring_calls(self) -> bool:
        return True

    def is_between_requests(self) -> bool:
        """Whether another process could carry on from here, knowing nothing of what came before."""
        return False

    def seal(self) -> None:
        """Take no new request, and close once those under way are answered."""
        self.connection.close()


class Connection(asyncio.Protocol):
    """One accepted socket. Its driver is created once any TLS handshake is over."""

    transport: asyncio.Transport
    addresses: tuple[str, str, str, str]  # the client's host and port, and then ours

    def __init__(
        self, make_driver: Callable[["Connection"], ProtocolDriver], client: tuple[str, int], is_secure: bool
    ) -> None:
        self.driver = ProtocolDriver(self)
        self.is_made = False
        self.grace: float | None = None  # the grace period of a drain; None until one begins
        self._make_driver = make_driver
        self.loop = asyncio.get_running_loop()
        self.client = client
        self.is_secure = is_secure
        self.lost = asyncio.Event()
        self.group: object = None  # the group whose turns it shares: the app that it last called
        self.last_pids: dict[str, int] = {}  # the worker that it last reached in each app
        self.keeps_alive = True  # false once the front is about to go
        self.has_served = False
        self.idle_since = monotonic()  # 0 while a request is under way
        self.idle_limit = limits.IDLE_SECONDS
        self.closing = False
        self.blocked = False  # it has output that the peer has yet to take
        self._unread: deque[bytes] = deque()
        self._unread_size = 0
        self._read_from = 0  # the offset in `_unread[0]`
        self._slice = 8 << 10
        self._eof = False
        self.is_held = False
        self._feeding = False
        self._reading = True
        self._unsent: deque[memoryview] = deque()
        self._written = 0
        self._full = False  # the transport's write buffer is full

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        server = transport.get_extra_info("sockname") or ("", 0)
        self.addresses = self.client[0], str(self.client[1]), server[0], str(server[1])
        self.is_made = True
        self._timer = self.loop.call_later(self.idle_limit, self._check_idle)
        self.switch_to(self._make_driver(self), b"")

    def connection_lost(self, error: Exception | None) -> None:
        if not self.is_made:  # its TLS handshake failed
            return
        self._stop()
        self.lost.set()
        self.driver.on_lost()
        # Free the parser and its buffers now, with no wait for the collector.
        self.driver = ProtocolDriver(self)

    # Reading.

    def data_received(self, data: bytes) -> None:
        if self.closing:
            return
        if len(data) <= _SMALLEST_SLICE and not (self._unread or self.is_held) and turns.is_free(self.group):
            began = monotonic()
            self._feed(data)  # the fast path, which most requests take
            turns.charge(self.group, monotonic() - began)
        else:
            self._unread.append(data)
            self._unread_size += len(data)
        if self._unread and not self._feeding and not self.is_held:
            self._feeding = True
            turns.take(self._feed_slice, self.group)
        if self._unread_size > _READ_AHEAD and self._reading and not self.closing:
            self._reading = False
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        self._eof = True
        if not self._unread and not self.closing:
            self.driver.on_eof()
        return not self.is_secure  # TLS has no half-close

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def hold(self) -> None:
        """Feed the driver nothing more, until `release`."""
        self.is_held = True

    def release(self) -> None:
        self.is_held = False
        if self._unread and not self._feeding:
            self._feeding = True
            turns.later(self._feed_slice, self.group)

    def switch_to(self, driver: ProtocolDriver, unread: bytes) -> None:
        """Change protocols.

        `unread` is input that the previous driver was fed, but that is for the new one.
        """
        self.driver = driver
        self._slice = min(self._slice, driver.largest_slice)
        if unread:
            if self._read_from:
                self._unread[0], self._read_from = self._unread[0][self._read_from :], 0
            self._unread.appendleft(unread)
            self._unread_size += len(unread)
        if self.grace is not None:
            driver.warn(self.grace)

    def _feed_slice(self) -> bool:
        if self._unread and not self.is_held:
            data, began = self._next_slice(), monotonic()
            self._feed(data)
            fits = int(len(data) * _SLICE_SECONDS / (monotonic() - began + 1e-6))
            if len(data) >= _SMALLEST_SLICE:  # a shorter slice is too quick to time
                self._slice = max(_SMALLEST_SLICE, min(fits, 2 * self._slice, self.driver.largest_slice))
            if self._eof and not self._unread and not self.closing:
                self.driver.on_eof()
        if not self._reading and self._unread_size <= _READ_AHEAD and not (self.closing or self._eof):
            self._reading = True
            self.transport.resume_reading()
        self._feeding = bool(self._unread) and not self.is_held
        return self._feeding

    def _next_slice(self) -> bytes:
        start = self._read_from
        self._read_from += max(self._slice, self.driver.body_left)
        data = self._unread[0][start : self._read_from]
        if self._read_from >= len(self._unread[0]):
            self._unread.popleft()
            self._read_from = 0
        self._unread_size -= len(data)
        return data

    def _feed(self, data: bytes) -> None:
        try:
            self.driver.feed(data)
        except Exception:
            log.exception("a connection failed in the front")
            self.abort()

    # Writing.

    def write(self, data: bytes) -> None:
        if self.closing:
            return
        if len(data) <= WRITE_SIZE and not self._unsent:
            self._written += len(data)
            self.transport.write(data)
        else:
            self.blocked = True
            self._unsent.append(memoryview(data))
            if len(self._unsent) == 1:
                turns.later(self._write_piece, self.group)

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
            # Copy, since a view would keep the whole body in memory after it has left the app's buffer.
            piece = bytes(data[:WRITE_SIZE])
            self._written += len(piece)
            self.transport.write(piece)
        if self.blocked and not (self._unsent or self._full or self.closing):
            self.blocked = False
            self.driver.on_writable()
            return False
        return bool(self._unsent) and not self._full

    def progress(self) -> object:
        """A value that changes while the peer reads, however slowly."""
        return self._written, self._undelivered()

    def _undelivered(self) -> int:
        """The kernel can hold megabytes, so the transport's buffer alone would hide slow progress."""
        in_kernel = 0
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or not on Linux
            number = self.transport.get_extra_info("socket").fileno()
            (in_kernel,) = struct.unpack("i", fcntl.ioctl(number, termios.TIOCOUTQ, bytes(4)))
        return in_kernel + self.transport.get_write_buffer_size()

    # Closing.

    def warn(self, grace: float) -> None:
        self.grace = grace
        self.driver.warn(grace)

    def pass_on(self, send: Callable[[int], None]) -> None:
        """If the connection is idle, give its descriptor to `send` and close ours, unseen by the client."""
        busy = self.closing or self.is_secure or self._eof or self._unread or self._unsent
        if not busy and self.driver.is_between_requests() and not self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):
                send(self.transport.get_extra_info("socket").fileno())
                self.abort()

    def _check_idle(self) -> None:
        left = self.idle_since + self.idle_limit - monotonic() if self.idle_since else self.idle_limit
        self._timer = self.loop.call_later(left if left > 0 else limits.CLOSING_SECONDS, self._check_idle)
        if left <= 0:
            self.driver.on_idle()

    def close(self, peer_is_done: bool = False) -> None:
        """Close once what was written has arrived, or has stopped arriving.

        To close a socket whose peer is still sending would reset it, and lose the end of the last reply.
        """
        if self.closing:
            return
        self._stop()
        if (peer_is_done or self._eof) and not self.is_secure:  # TLS would give a slow reader too little time
            self.transport.close()
        elif not self.transport.is_closing():
            self.transport.pause_reading()
            self.end_output()
        self._linger(0.005, None, monotonic())

    def _linger(self, pause: float, undelivered: int | None, since: float) -> None:
        def check() -> None:
            now, left = monotonic(), self._undelivered()
            if left == undelivered and now > since + limits.CLOSING_SECONDS:
                self.abort()
                return
            if not left and not self.transport.is_closing():
                self.transport.close()
            self._linger(min(2 * pause, 1), left, since if left == undelivered else now)

        self._timer = self.loop.call_later(pause, check)

    def end_output(self) -> None:
        if self.transport.can_write_eof():
            with contextlib.suppress(OSError):
                self.transport.write_eof()

    def abort(self, reset: bool = False) -> None:
        """With `reset`, the peer sees an error, where it might take a close for the end of a reply."""
        if self.lost.is_set():
            return
        self._stop()
        if reset:
            with contextlib.suppress(OSError, AttributeError):
                sock = self.transport.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def _stop(self) -> None:
        self.closing = True
        self._timer.cancel()
        self._unread.clear()
        self._unsent.clear()
        self._unread_size = self._read_from = 0


class StallWatch:
    """Calls `on_stall` once `progress` has given the same value for `patience` seconds."""

    def __init__(self, progress: Callable[[], object], patience: float, on_stall: Callable[[], None]) -> None:
        self._progress, self._patience, self._on_stall = progress, patience, on_stall
        self._last: object = self  # a sentinel, unequal to any real progress
        self._since = monotonic()
        self._wait()

    def cancel(self) -> None:
        self._timer.cancel()

    def _wait(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(min(self._patience / 8, 1), self._check)

    def _check(self) -> None:
        if (progress := self._progress()) != self._last:
            self._last, self._since = progress, monotonic()
        if monotonic() - self._since < self._patience:
            self._wait()
        else:
            self._on_stall()
