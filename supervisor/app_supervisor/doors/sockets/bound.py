"""One listening socket, with the address that apps.toml gives it."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from app_supervisor.config.addresses import (
    UNIX,
    join_address,
    picks_free_port,
    split_address,
    unix_path,
    without_scheme,
)
from app_supervisor.doors.sockets import unix
from app_supervisor.parent.protocol import LISTENER

Socket = socket.socket

BACKLOG = 16384
_ANY_HOST = ("0.0.0.0", "::")


@dataclass(eq=False)
class BoundSocket:
    socket: Socket
    address: str  # as configured, though the scheme may since have changed
    owner: str = ""  # a key of [server], or "apps.NAME"
    inode: int = 0  # of the socket file that we made
    is_systemds: bool = False
    is_claimed: bool = True  # false if it was inherited, and only the previous front has a use for it
    replaces: Sequence["BoundSocket"] = ()  # sockets on the same port, which close once this one serves

    @classmethod
    def bind(cls, owner: str, address: str, others: Sequence[str], leaving: Sequence["BoundSocket"]) -> Self:
        """Bind a new socket. Raises OSError.

        `others` are the owner's other addresses. It listens at once, which reserves the address, unless it
        would take connections from one of the sockets that are `leaving`.
        """
        bound = cls(_new_socket(address, others), address, owner)
        try:
            if path := unix_path(address):
                bound.inode = unix.bind(bound.socket, path)
            else:
                host, port = split_address(without_scheme(address))
                bound.replaces = [old for old in leaving if port and old.port == port]
                with bound._sharing_port():
                    bound.socket.bind((host, port))
            if not bound.replaces:
                bound.listen()
        except OSError:
            bound.socket.close()
            raise
        return bound

    @classmethod
    def inherit(cls, name: str, sock: Socket) -> Self:
        """Take a socket that an earlier front left with the parent under this `name`."""
        owner, _, rest = name.removeprefix(LISTENER).partition(" ")
        address, _, inode = rest.partition("\n")
        return cls(sock, address, owner, int(inode) if inode.isdecimal() else 0, is_claimed=False)

    @property
    def name(self) -> str:
        return f"{LISTENER}{self.owner} {self.address}" + (f"\n{self.inode}" if self.inode else "")

    @cached_property
    def port(self) -> int:
        """0 for a Unix socket. It is cached, since `status` may still ask once the socket is closed."""
        return 0 if self.socket.family == socket.AF_UNIX else int(self.socket.getsockname()[1])

    @property
    def has_lost_its_file(self) -> bool:
        return bool(self.inode) and not unix.inode(unix_path(self.address))

    def fits(self, owner: str, address: str) -> bool:
        """Whether this is the socket that `owner` means by `address`."""
        if picks_free_port(address):  # it keeps the port that it was given
            return (self.owner, self.address) == (owner, address)
        if unix_path(address) or not self.port:
            return self.address == address
        address = without_scheme(address)
        if self.is_systemds and self.socket.getsockname()[0] in _ANY_HOST:
            return split_address(address)[1] == self.port
        return address in (without_scheme(self.address), real_address(self.socket))

    def shown(self) -> str:
        """The address, without a scheme, and with the port that was picked for it."""
        address = without_scheme(self.address)
        return join_address(split_address(address)[0], self.port) if self.port else address

    def listen(self) -> None:
        """Start listening, if it does not yet. Raises OSError."""
        if not self.is_systemds:
            with self._sharing_port():
                self.socket.listen(BACKLOG)
        self.replaces = ()

    def close(self) -> None:
        """Free the address now, although the parent has yet to close its copy."""
        self.remove_file()
        if self.is_claimed:
            with contextlib.suppress(OSError):  # it never listened
                self.socket.shutdown(socket.SHUT_RD)
        self.socket.close()

    def remove_file(self) -> None:
        """Remove the socket file, unless another program has put its own there."""
        if self.inode and unix.inode(path := unix_path(self.address)) == self.inode:
            with contextlib.suppress(OSError):
                os.unlink(path)

    @contextlib.contextmanager
    def _sharing_port(self) -> Iterator[None]:
        """Set SO_REUSEPORT briefly: a move from 127.0.0.1:80 to 0.0.0.0:80 needs both open at once."""
        old = [one.socket for one in self.replaces if one.socket.fileno() >= 0]
        sharing = [self.socket, *old] if old else []
        for one in sharing:
            one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            yield
        finally:
            for one in sharing:
                one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)


def real_address(sock: socket.socket) -> str:
    name = sock.getsockname()
    return UNIX + os.fsdecode(name) if sock.family == socket.AF_UNIX else join_address(*name[:2])


def _new_socket(address: str, others: Sequence[str]) -> socket.socket:
    if unix_path(address):
        return socket.socket(socket.AF_UNIX)
    host, port = split_address(without_scheme(address))
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if ":" in host:  # [::] takes IPv4 too, unless that has a socket of its own
        tcp = [split_address(without_scheme(other)) for other in others if not unix_path(other)]
        has_ipv4 = any(port and port == its_port and ":" not in its_host for its_host, its_port in tcp)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::" or has_ipv4)
    return sock
