"""Where the Admin service listens.

It runs on grpcio, which can't be given a socket, yet its sockets must outlive any one front. So the front
accepts on them, and relays each connection to a grpcio server on a private socket in the state folder.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from time import monotonic
from urllib.parse import unquote

from grpc_reflection.v1alpha import reflection

from app_protos import admin_pb2
from app_supervisor import folders
from app_supervisor.doors import grpc_server
from app_supervisor.doors.certificates import Certificates
from app_supervisor.doors.net.connection import WRITE_SIZE, Connection, ProtocolDriver
from app_supervisor.doors.net.listener import Capacity, Listener

ADMIN_SOCKET = "admin socket"  # its key among the listeners; "admin" is the one on TCP

_MOST_CONNECTIONS = 128
_FRAME_HEAD = 9
# An HTTP/2 GOAWAY that refuses no stream (RFC 9113, 6.8). grpcio sends one only as it fails new calls.
_GOAWAY = bytes.fromhex("000008 07 00 00000000  7fffffff 00000000")
_SETTLE_SECONDS = 0.1  # for a new connection to send its first call, and for a call that crosses the GOAWAY


class AdminListener(Listener):
    def __init__(
        self,
        sock: socket.socket,
        servicer: object,
        state_dir: str,
        receive_limit: int,
        tls: Certificates | None = None,
    ) -> None:
        path = folders.socket_path(state_dir, folders.front_socket(os.getpid(), sock.family.name))
        super().__init__(
            sock,
            lambda connection: _Relay(connection, path),
            Capacity(lambda: _MOST_CONNECTIONS),
            lambda: tls.current.grpc if tls else None,
        )
        self.server = grpc_server.new_server(receive_limit)
        service = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
        grpc_server.add_service(self.server, service, servicer)
        reflection.enable_server_reflection([service.full_name, reflection.SERVICE_NAME], self.server)
        self.server.add_insecure_port(f"unix:{path}")
        os.chmod(path, 0o600)


def caller(peer: str) -> str:
    """Return the real client's address for the relayed connection that grpcio calls `peer`."""
    return unquote(peer).partition("/")[2] or "an unknown address"


class _Relay(ProtocolDriver):
    def __init__(self, connection: Connection, path: str) -> None:
        super().__init__(connection)
        self._loop = connection.loop
        self._to_server = bytearray()
        self._from_server = bytearray()  # less than one frame
        self._is_greeted = False  # the server's first frame has gone to the client
        self._quiet_at = float("inf")
        self._server = socket.socket(socket.AF_UNIX)
        self._server.setblocking(False)
        host, port = connection.client
        if host:  # the name of our end tells the server who is calling; only Linux has such names
            address = f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"
            with contextlib.suppress(OSError):
                self._server.bind(f"\0{secrets.token_hex(8)}/{address}")
        if self._server.connect_ex(path):
            self._loop.call_soon(connection.abort)
        else:
            self.on_writable()

    def feed(self, data: bytes) -> None:
        self.connection.idle_since = 0  # a quiet call may last as long as it likes
        self._to_server += data
        self._send()

    def _send(self) -> None:
        with self._until_closed():
            del self._to_server[: self._server.send(self._to_server)]
        if self._to_server:
            self.connection.hold()
            self._loop.add_writer(self._server.fileno(), self._send)
        else:
            self._loop.remove_writer(self._server.fileno())
            self.connection.release()

    def on_writable(self) -> None:
        self._loop.add_reader(self._server.fileno(), self._receive)

    def _receive(self) -> None:
        """Relay the server's output in whole frames, so that a GOAWAY can be put between them at any time."""
        with self._until_closed():
            if not (data := self._server.recv(WRITE_SIZE)):
                raise ConnectionAbortedError
            frames, end = self._from_server, 0
            frames += data
            while (after := end + _FRAME_HEAD + int.from_bytes(frames[end : end + 3])) <= len(frames):
                end = after
            self.connection.write(bytes(frames[:end]))
            del frames[:end]
            self._is_greeted |= bool(end)
            if self.connection.blocked:
                self._loop.remove_reader(self._server.fileno())

    @contextlib.contextmanager
    def _until_closed(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            pass
        except OSError:
            self._to_server.clear()
            self._loop.remove_reader(self._server.fileno())
            self.connection.close()

    def on_lost(self) -> None:
        self._loop.remove_reader(self._server.fileno())
        self._loop.remove_writer(self._server.fileno())
        self._server.close()

    def warn(self, grace: float) -> None:
        self._loop.call_later(_SETTLE_SECONDS, self._go_away)

    def _go_away(self) -> None:
        if self._is_greeted:
            self.connection.write(_GOAWAY)
            self._quiet_at = monotonic() + _SETTLE_SECONDS
        elif not self.connection.closing:
            self.warn(0)

    def may_bring_calls(self) -> bool:
        return monotonic() < self._quiet_at

    def seal(self) -> None:
        """Do nothing: the client closes the connection itself, once its calls have ended."""
