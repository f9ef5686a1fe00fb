"""Give the next front a connection that is between two requests, unseen by its client.

Usually its descriptor is enough. But a TLS session can't leave its process, and nor can bytes that were
already read or are still to be written. Then this front stays in the middle, and pipes the plain bytes.
"""

import json
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.wire.writer import WRITE_SIZE

Successor = Callable[[int], None]
"""Sends a copy of a descriptor to the next front."""

_NOTE_BYTES = 1024  # a pipe opens with a Moved as JSON, padded to this; fronts of all releases must agree


class Moved(NamedTuple):
    """What the next front must know of a connection."""

    local: Any  # as `getsockname` gives it
    peer: Any
    is_secure: bool = False
    grace: float | None = None  # for a pipe, which keeps the old front alive: for how long it may stay open


def move(connection: Connection, successor: Successor) -> None:
    try:
        if (descriptor := connection.descriptor_to_move()) is None:
            connection.switch_to(Pipe(connection, successor), b"")
            connection.release()
        else:
            successor(descriptor)
            connection.abort()
    except OSError:  # out of descriptors
        connection.close()


def describe(sock: socket.socket) -> Moved:
    """Describe a socket that came from `move`. Raises OSError if its client has gone."""
    if local := sock.getsockname():  # a pipe's end has no name
        return Moved(local, sock.getpeername())
    local, peer, is_secure, grace, *_ = json.loads(sock.recv(_NOTE_BYTES, socket.MSG_DONTWAIT))
    return Moved(tuple(local) if isinstance(local, list) else local, tuple(peer), is_secure, grace)


class Pipe(ProtocolDriver):
    """Carries a connection's bytes to the next front and back, until either side closes."""

    def __init__(self, connection: Connection, successor: Successor) -> None:
        super().__init__(connection)
        self._loop = connection.loop
        self._unsent = bytearray()
        self._has_eof = False
        note = Moved(connection.local, connection.client, connection.is_secure, connection.grace or 1)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(json.dumps(note, default=os.fsdecode).encode().ljust(_NOTE_BYTES))
            successor(theirs.fileno())
            self._front = socket.socket(fileno=ours.detach())
        self._front.setblocking(False)
        connection.idle_since = 0  # the next front keeps the time
        self.on_writable()

    def feed(self, data: bytes) -> None:
        self._unsent += data
        self._send()

    def on_eof(self) -> None:
        self._has_eof = True
        self._send()
        self.connection.watch_for_hang_up()

    def _send(self) -> None:
        try:
            del self._unsent[: self._front.send(self._unsent)]
            if self._has_eof and not self._unsent:
                self._front.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # the next front has closed, but its last reply may still be there to read
            self._unsent.clear()
        if self._unsent:
            self.connection.hold()
            self._loop.add_writer(self._front.fileno(), self._send)
        else:
            self._loop.remove_writer(self._front.fileno())
            self.connection.release()

    def on_writable(self) -> None:
        self._loop.add_reader(self._front.fileno(), self._receive)

    def _receive(self) -> None:
        try:
            data = self._front.recv(WRITE_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self.connection.write(data)
        else:
            self.connection.close()
        if self.connection.blocked or self.connection.closing:
            self._loop.remove_reader(self._front.fileno())

    def on_lost(self) -> None:
        self._loop.remove_reader(self._front.fileno())
        self._loop.remove_writer(self._front.fileno())
        self._front.close()

    def may_bring_calls(self) -> bool:
        return False

    def seal(self) -> None:
        """Do nothing: its requests are the next front's."""
