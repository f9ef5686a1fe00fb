"""Accept connections on a socket, within the descriptors that can be spared, and drain them."""

import asyncio
import contextlib
import errno
import heapq
import logging
import socket
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from app_protos.transport import turns
from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.moving import Moved, Pipe, Successor, move
from app_supervisor.doors.net.wire.tls import Tls

log = logging.getLogger("app_supervisor")

_SHORTEST_DRAIN_SECONDS = 1.0  # for a request that is on its way, and for the answer to a GOAWAY
_UPGRADE_DRAIN_SECONDS = 2.0  # the same, where callers would notice a refusal
_ACCEPT_SECONDS = 0.00003  # about what a new connection takes of the loop, over several passes
_POLL_SECONDS = 0.01
_WARNING_SECONDS = 60
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Capacity:
    """A limit on connections that several listeners share. At the limit, idle connections are closed."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.connections: set[Connection] = set()
        self.open_files = 0  # that are being sent, and take descriptors as connections do
        self._limit = limit
        self._idlest: list[Connection] = []
        self._search_again_at = 0.0
        self._warn_again_at = 0.0

    def has_room(self) -> bool:
        return len(self.connections) + self.open_files < self._limit()

    def make_room(self) -> bool:
        """Make room for one more connection. Returns False if every connection is in use."""
        if self.has_room():
            return True
        now, limit = monotonic(), self._limit()
        if now > self._warn_again_at:
            self._warn_again_at = now + _WARNING_SECONDS
            log.warning("at the limit of %d connections, so idle ones are closed; raise `ulimit -n`", limit)
        if not self._idlest and now > self._search_again_at:
            # Pick many at once, since the search visits every connection.
            spare = (connection for connection in self.connections if connection.is_dispensable())
            self._idlest = heapq.nsmallest(limit // 16 + 1, spare, _worth)
            self._idlest.reverse()
            self._search_again_at = 0 if self._idlest else now + 0.1
        while self._idlest:
            connection = self._idlest.pop()
            if connection.is_dispensable() and connection in self.connections:
                self.connections.remove(connection)
                connection.abort()
                return True
        return now > self._search_again_at and self.make_room()


def _worth(connection: Connection) -> tuple[bool, bool, float]:
    """A sort key for eviction: first connections that never sent a request, then idle ones, then the rest."""
    if connection.idle_since:
        return False, connection.has_served, connection.idle_since
    # Silent readers come last, the longest silent first.
    return True, connection.backlog() > 0, connection.took_at()


def _is_for(ours: Any, its: Any) -> bool:
    """Whether a connection's local address belongs to a listener's."""
    if not (isinstance(ours, tuple) and isinstance(its, tuple)):
        return bool(ours == its)
    return ours[1] == its[1] and ours[0] in (its[0], "::" if ":" in its[0] else "0.0.0.0")


class Listener:
    """Accepts on a bound socket. Another front may share the socket, so it is closed but never shut down."""

    def __init__(
        self,
        sock: socket.socket,
        make_driver: Callable[[Connection], ProtocolDriver],
        capacity: Capacity,
        tls: Callable[[], ssl.SSLContext | None] = lambda: None,
    ) -> None:
        self._socket = sock
        self._make_driver = make_driver
        self._capacity = capacity
        self._tls = tls
        self._connections: set[Connection] = set()
        self._one_has_closed = asyncio.Event()
        self._accepting: asyncio.Task[None] | None = None
        self._keeps_alive = True
        self._mover: Callable[[Connection], None] | None = None
        self._adopted: asyncio.Queue[tuple[socket.socket, Moved]] = asyncio.Queue()
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:  # its connections inherit these
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Finds a peer that vanished while it waited for a reply, or in a quiet stream.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    async def serve(self) -> None:
        """Accept until `drain`, and then wait to be cancelled, which cuts any connections that are left."""
        try:
            async with asyncio.TaskGroup() as group:
                if self._socket.fileno() >= 0:
                    self._accepting = group.create_task(self._accept(group))
                while True:
                    await self._take_adopted(group)
        finally:
            self._socket.close()
            for connection in list(self._connections):
                connection.abort()
                self._forget(connection)

    def adopt(self, sock: socket.socket, moved: Moved) -> bool:
        """Adopt a connection from another front. Returns False if it is for another address or scheme."""
        if self._socket.fileno() < 0 or moved.is_secure != bool(self._tls()):
            return False
        if fits := _is_for(self._socket.getsockname(), moved.local):
            self._adopted.put_nowait((sock, moved))
        return fits

    def accept_backlog(self) -> None:
        """Accept at once all who wait, before the socket stops listening and resets them."""
        with contextlib.suppress(OSError):
            while True:
                sock, peer = self._socket.accept()
                self._adopted.put_nowait((sock, Moved(None, peer)))

    async def _take_adopted(self, group: asyncio.TaskGroup) -> None:
        sock, moved = await self._adopted.get()
        if not self._capacity.make_room():
            sock.close()
        elif moved.grace is None:
            self._add(group, sock, moved.peer, self._tls())
        else:  # a pipe, which must end soon so that the old front can exit
            connection = self._add(group, sock, moved.peer, None)
            connection.is_piped, connection.local, connection.is_secure = True, moved.local, moved.is_secure
            connection.keeps_alive, connection.idle_limit = False, moved.grace
            connection.warn(moved.grace)

    async def _accept(self, group: asyncio.TaskGroup) -> None:
        loop, number = asyncio.get_running_loop(), self._socket.fileno()
        while True:
            pause: asyncio.Future[float] = loop.create_future()
            loop.add_reader(number, self._accept_some, group, pause)
            try:
                seconds = await pause
            finally:
                loop.remove_reader(number)
            await asyncio.sleep(seconds)

    def _accept_some(self, group: asyncio.TaskGroup, pause: asyncio.Future[float]) -> None:
        """Accept for one turn. After an error, set `pause` to the seconds to wait."""
        while turns.is_free(self) and not pause.done():
            try:
                sock, address = self._socket.accept()
            except BlockingIOError:
                return
            except OSError as error:  # any other error is that one connection's
                pause.set_result(0.1 if error.errno in _EXHAUSTED else 0.001)
                return
            if self._capacity.make_room():
                self._add(group, sock, address, self._tls())
            else:
                sock.close()
            turns.charge(self, _ACCEPT_SECONDS)

    def _add(
        self, group: asyncio.TaskGroup, sock: socket.socket, peer: Any, tls: ssl.SSLContext | None
    ) -> Connection:
        client = peer[:2] if isinstance(peer, tuple) else ("", 0)  # a Unix socket's peer has no address
        connection = Connection(self._make_driver, self._forget, client, is_secure=tls is not None)
        connection.keeps_alive, connection.mover = self._keeps_alive, self._mover
        self._connections.add(connection)
        self._capacity.connections.add(connection)
        group.create_task(self._connect(connection, sock, tls))
        return connection

    async def _connect(self, connection: Connection, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            protocol = Tls(tls, connection) if tls else connection
            transport, _ = await connection.loop.connect_accepted_socket(lambda: protocol, sock)
        except OSError:  # its client has gone
            sock.close()
            self._forget(connection)
        else:
            connection.raw_transport = transport

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._capacity.connections.discard(connection)
        self._one_has_closed.set()

    def stop_keeping_alive(self) -> None:
        """Make each HTTP/1.1 reply its connection's last. New connections are still accepted."""
        self._keeps_alive = False
        for connection in self._connections:
            connection.keeps_alive = False

    async def drain(self, grace: float = 0, successor: Successor | None = None) -> None:
        """Stop accepting, and return once no new call can arrive. Calls under way go on.

        With a `successor`, each HTTP/1.1 connection moves there once it is between requests, even after this
        has returned. Requests that are still arriving may yet become calls: see `pending_apps`.
        WebSockets have `grace` seconds.
        """
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
        self._socket.close()
        self.stop_keeping_alive()
        self._mover = partial(move, successor=successor) if successor else None
        give_up = monotonic() + (_UPGRADE_DRAIN_SECONDS if successor else _SHORTEST_DRAIN_SECONDS)
        for connection in list(self._connections):
            connection.mover = self._mover
            connection.warn(grace)
        # One that is in its TLS handshake will go straight to the successor, so nothing waits for it.
        staying = [one for one in self._connections if one.is_made or not (successor and one.is_secure)]
        waiting = staying
        while waiting and monotonic() < give_up:
            for connection in waiting:
                connection.move_if_idle()
            await asyncio.sleep(_POLL_SECONDS + len(waiting) * 1e-5)
            waiting = [
                one
                for one in waiting
                if not one.closing
                and (one.driver.may_bring_calls() or (not successor and one.driver.pending_apps()))
            ]
        for connection in staying:
            if connection.is_made:
                connection.driver.seal()
            else:
                connection.abort()

    def pending_apps(self) -> set[str]:
        return {app for one in self._connections if not one.closing for app in one.driver.pending_apps()}

    def has_clients_since(self, since: float) -> bool:
        """Whether any client has taken output since then, or is piped to the next front."""
        return any(
            one.is_made and (one.took_at() > since or (isinstance(one.driver, Pipe) and not one.closing))
            for one in self._connections
        )

    async def wait_closed(self) -> None:
        """After `drain`, wait until the last reply has been delivered."""
        while self._connections:
            self._one_has_closed.clear()
            await self._one_has_closed.wait()
