"""One accepted socket: it feeds its protocol's driver in turns, and closes without losing output."""

import asyncio
import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, cast

from app_protos.transport import turns
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.wire import kernel
from app_supervisor.doors.net.wire.writer import Writer

log = logging.getLogger("app_supervisor")

_READ_AHEAD = 64 << 10
# Input is parsed in slices. They grow while they are quick, as a large body's are, and shrink when they are
# full of small requests or messages.
_SMALLEST_SLICE = 512
_SLICE_SECONDS = 0.0002
_MOST_DISCARDED = 16 << 20  # input that a closing connection reads and drops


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
        """Whether the client may still begin a request that this front would serve."""
        return True

    def pending_apps(self) -> list[str]:
        """The app of each request that has begun and is not a call yet, or "" where that is unknown."""
        return []

    def is_between_requests(self) -> bool:
        """Whether another process could carry on from here, knowing nothing of what came before."""
        return False

    def seal(self) -> None:
        """Take no new request, and close once those under way are answered."""
        self.connection.close()


class _NoDriver(ProtocolDriver):
    """For a connection that is not yet made, or is lost. It holds none, so that no cycle is left."""

    def __init__(self) -> None:
        pass

    def on_eof(self) -> None:
        pass

    on_idle = seal = on_eof


_NO_DRIVER: ProtocolDriver = _NoDriver()


class Connection(Writer):
    """One accepted socket. Its driver is created once any TLS handshake is over."""

    addresses: tuple[str, str, str, str]  # the client's host and port, and then ours

    def __init__(
        self,
        make_driver: Callable[["Connection"], ProtocolDriver],
        on_lost: Callable[["Connection"], None],
        client: tuple[str, int],
        is_secure: bool,
    ) -> None:
        super().__init__()
        self.driver = _NO_DRIVER
        self.is_made = False
        self.raw_transport: asyncio.Transport | None = None  # beneath any TLS, so a handshake can be cut
        self.grace: float | None = None  # the grace period of a drain; None until one begins
        # In an upgrade, gives the connection to the next front. It is called only between requests.
        self.mover: Callable[[Connection], None] | None = None
        self.local: Any = None  # our address, as `getsockname` gives it
        self.is_piped = False  # its socket leads to an earlier front, which holds the client's
        self._make_driver, self._on_lost = make_driver, on_lost
        self.loop = asyncio.get_running_loop()
        self.client = client
        self.is_secure = is_secure
        self.last_pids: dict[str, int] = {}  # the worker that it last reached in each app
        self.keeps_alive = True  # false once the front is about to go
        self.has_served = False
        self.idle_since = monotonic()  # 0 while a request is under way
        self.idle_limit = limits.IDLE_SECONDS
        self._unread: deque[bytes] = deque()
        self._unread_size = 0
        self._read_from = 0  # the offset in `_unread[0]`
        self._slice = 8 << 10
        self._eof = False
        self.is_held = False
        self._feeding = False
        self._reading = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        server = self.local = self.local or transport.get_extra_info("sockname") or ("", 0)
        if not isinstance(server, tuple):  # a Unix socket has a path, and its peer has no address
            server = os.fsdecode(server), ""
        self.addresses = self.client[0], str(self.client[1]), server[0], str(server[1])
        self.is_made = True
        self._timer = self.loop.call_later(self.idle_limit, self._check_idle)
        if self.mover and self.is_secure:  # its handshake outlasted the takeover
            self.mover(self)
        else:
            self.switch_to(self._make_driver(self), b"")

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        self._on_lost(self)
        if not self.is_made:  # its TLS handshake failed
            return
        self._stop()
        self.driver.on_lost()
        self.driver = _NO_DRIVER  # frees the parser and its buffers now, with no wait for the collector

    # Reading.

    def data_received(self, data: bytes) -> None:
        if self.closing:
            self._discard(data)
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
        if self.closing:
            self._timer.cancel()
            self._linger(0.005, 0)
        elif not self._unread:
            self.driver.on_eof()
        return True

    def watch_for_hang_up(self) -> bool:
        """After EOF, abort once the peer is known to have gone, rather than half-closed.

        Returns True if only a write can show that soon. A TCP peer that has gone answers one with a reset.
        """

        def check(pause: float) -> None:
            if not self.closing and kernel.has_hung_up(self._socket):
                self.abort()
            elif not self.closing:
                self.loop.call_later(pause, check, min(2 * pause, 1))

        check(0.001)
        if needs_write := not self.closing and (self.is_piped or self._socket.family != socket.AF_UNIX):
            kernel.probe_often(self._socket)
        return needs_write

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

    def _on_writable(self) -> None:
        self.driver.on_writable()

    # Closing.

    def is_dispensable(self) -> bool:
        """Whether to close this connection if another needs its descriptor."""
        if not self.is_made or self.is_lost:
            return self.raw_transport is not None
        if not self.driver.is_dispensable():
            return False
        would_lose_output = self._resets_on_close or self.transport.get_write_buffer_size()
        return not would_lose_output or monotonic() - self.took_at() >= limits.PATIENCE_SECONDS

    def warn(self, grace: float) -> None:
        self.grace = grace
        self.driver.warn(grace)

    def move_if_idle(self) -> None:
        if self.mover and not self.closing and self.driver.is_between_requests():
            self.mover(self)

    def descriptor_to_move(self) -> int | None:
        """Return the socket's descriptor, if this process holds nothing else of the connection."""
        has_state = self.is_secure or self.is_piped or self._eof or self._unread or self._unsent
        return None if has_state or self.transport.get_write_buffer_size() else self._socket.fileno()

    def _check_idle(self) -> None:
        left = self.idle_since + self.idle_limit - monotonic() if self.idle_since else self.idle_limit
        self._timer = self.loop.call_later(left if left > 0 else limits.CLOSING_SECONDS, self._check_idle)
        if left <= 0 and not self.backlog():  # a client that is still reading its reply is not idle
            self.driver.on_idle()

    def close(self, peer_is_done: bool = False, awaits_peer: bool = False) -> None:
        """Close once what was written has arrived, however long that takes.

        Input that comes after the close resets the connection, and the peer may then drop what it has yet to
        read. `peer_is_done` says that none will come. `awaits_peer` is for protocols whose readers write.
        """
        if self.closing:
            return
        self._stop()
        is_small = self.written <= limits.FAR_BEHIND_BYTES and not self._resets_on_close
        if (peer_is_done or self._eof) and is_small:
            self.transport.close()
            return
        self.end_output()
        if not self._reading and not self._eof:
            self.transport.resume_reading()
        wait = 0.0
        if awaits_peer and not self._eof:
            wait = limits.IDLE_SECONDS if self.grace is None else limits.CLOSING_SECONDS
            wait -= monotonic() - self.idle_since if self.idle_since else 0
        self._timer = self.loop.call_later(0.005, self._linger, 0.01, wait)

    def _linger(self, pause: float, wait: float) -> None:
        """Close when all output has arrived, and the peer has closed too or has had `wait` seconds to."""
        if not self.transport.get_write_buffer_size():  # the kernel would deliver the rest without us
            self.reset_on_close(False)
        is_delivered = monotonic() - self.took_at() >= wait and not self.backlog()
        if is_delivered or kernel.has_hung_up(self._socket):
            self.transport.close()
        else:
            self._timer = self.loop.call_later(pause, self._linger, min(2 * pause, 1), wait)

    def _discard(self, data: bytes) -> None:
        """Drop input while closing, since a peer that can't finish sending may never read."""
        self._unread_size += len(data)
        if self._unread_size > _MOST_DISCARDED:
            self.transport.pause_reading()

    def cut(self) -> None:
        """Close in the middle of a reply, in such a way that the peer knows."""
        if self._resets_on_close:
            self.abort()
        else:
            self.close()

    def abort(self, reset: bool = False) -> None:
        """Close now. With `reset`, the peer sees an error, and what the kernel holds for it is dropped."""
        if self.is_made and not self.is_lost:
            self._stop()
            if reset:
                self.reset_on_close(True)
            self.transport.abort()
        elif self.raw_transport and not self.is_lost:
            self.raw_transport.abort()

    def _stop(self) -> None:
        self.closing = True
        self._timer.cancel()
        self._unread.clear()
        self._unsent.clear()
        self._unread_size = self._read_from = 0
