"""All of a front's listening sockets: systemd's, the last front's, or new ones."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Protocol

from app_supervisor.config import ConfigError
from app_supervisor.config.addresses import picks_free_port
from app_supervisor.config.settings import Config
from app_supervisor.doors.sockets import activation
from app_supervisor.doors.sockets.bound import BACKLOG, BoundSocket
from app_supervisor.host import folders
from app_supervisor.parent.protocol import DROP, LISTENER, SYSTEMD

ADMIN_SOCKET = "admin socket"  # the key of the one in the state folder; "admin" is the one in [server]


class SocketKeeper(Protocol):
    def keep(self, name: str, fd: int) -> None: ...
    def send(self, *words: str) -> None: ...


class Sockets:
    """A socket belongs to its address, so it stays open when that passes to another app or key."""

    def __init__(
        self, config: Config, state_dir: str, inherited: dict[str, int], parent: SocketKeeper | None = None
    ) -> None:
        """Reuse or bind the sockets of [server], popping all sockets from `inherited`.

        Raises InUseError or ConfigError.
        """
        self._parent = parent
        kept = _pop_sockets(inherited, LISTENER)
        activated = activation.match(config, _pop_sockets(inherited, SYSTEMD), is_first_front=not kept)
        self._admin_name = f"{LISTENER}{ADMIN_SOCKET} {state_dir}"
        admin = kept.pop(self._admin_name, None)
        if admin is None or not folders.has_admin_socket(state_dir):
            admin = _bind_admin_socket(state_dir)
        self.of_server = {bound.owner: bound for bound in activated if bound.owner}
        # Access checks need the real addresses of systemd's sockets, not those in the file.
        self.server = config.server.model_copy(update={k: one.address for k, one in self.of_server.items()})
        # Those of apps, and any that are no longer wanted.
        self.others = [bound for bound in activated if not bound.owner]
        self.others += [BoundSocket.inherit(name, sock) for name, sock in kept.items()]
        wanted = {key: at for key, at in config.server.listeners().items() if key not in self.of_server}
        for key, address in wanted.items():
            if bound := self.find(key, address):
                self.others.remove(bound)
                bound.owner, bound.address, self.of_server[key] = key, address, bound
        for key, address in wanted.items():
            if key not in self.of_server:
                with binding(f"server.{key}", address):
                    self.of_server[key] = BoundSocket.bind(key, address, (), self.others)
        self.by_key = {key: bound.socket for key, bound in self.of_server.items()} | {ADMIN_SOCKET: admin}

    def listen(self) -> None:
        """Listen on all of the sockets of [server], even those that replace others. Raises InUseError."""
        for key, bound in self.of_server.items():
            with binding(f"server.{key}", bound.address):
                bound.listen()

    def replace_admin_socket(self, state_dir: str) -> None:
        """Bind the admin socket again, since its file was removed. Raises InUseError."""
        self.by_key[ADMIN_SOCKET] = sock = _bind_admin_socket(state_dir)
        if self._parent:
            self._parent.keep(self._admin_name, sock.fileno())

    def named(self) -> dict[str, socket.socket]:
        """Return the sockets that the parent should keep, by name. It already has systemd's."""
        ours = [one for one in (*self.of_server.values(), *self.others) if not one.is_systemds]
        return {one.name: one.socket for one in ours} | {self._admin_name: self.by_key[ADMIN_SOCKET]}

    # The apps' sockets come and go, and the parent is told of each change.

    def find(self, owner: str, address: str) -> BoundSocket | None:
        return next((bound for bound in self.others if bound.fits(owner, address)), None)

    def add(
        self, owner: str, address: str, others: Sequence[str], leaving: Sequence[BoundSocket]
    ) -> BoundSocket:
        """Bind a socket for an app. Raises OSError."""
        self.others.append(bound := BoundSocket.bind(owner, address, others, leaving))
        self._keep(bound)
        return bound

    def give(self, bound: BoundSocket, owner: str, address: str) -> None:
        """Record that `bound` is now `owner`'s, so that a later front knows it too."""
        name, bound.owner, bound.is_claimed = bound.name, owner, True
        if picks_free_port(bound.address) and not picks_free_port(address):
            bound.address = address
        if name != bound.name:
            self._keep(bound)
            self._drop(name)

    def remove(self, bound: BoundSocket) -> None:
        if not bound.is_systemds:
            self.others.remove(bound)
            self._drop(bound.name)
            bound.close()

    def remove_files(self) -> None:
        for bound in (*self.of_server.values(), *self.others):
            bound.remove_file()

    def _keep(self, bound: BoundSocket) -> None:
        if self._parent and not bound.is_systemds:
            self._parent.keep(bound.name, bound.socket.fileno())

    def _drop(self, name: str) -> None:
        if self._parent:
            self._parent.send(DROP, name)


@contextlib.contextmanager
def binding(key: str, address: str) -> Iterator[None]:
    """Turn a failure to listen into an InUseError that names the setting."""
    try:
        yield
    except OSError as error:
        raise folders.InUseError(f"{key}: can't listen on {address}: {error.strerror or error}") from None


def _pop_sockets(inherited: dict[str, int], prefix: str) -> dict[str, socket.socket]:
    try:
        return {
            name: socket.socket(fileno=inherited.pop(name))
            for name in list(inherited)
            if name.startswith(prefix)
        }
    except OSError as error:
        raise ConfigError(f"socket activation: a descriptor is not a socket: {error.strerror}") from None


def _bind_admin_socket(state_dir: str) -> socket.socket:
    """Bind the admin socket. We hold the folder's lock, so a socket already there is stale."""
    with binding("server.state_dir", state_dir):
        path, sock = folders.socket_path(state_dir), socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        sock.bind(path)
        os.chmod(path, 0o600)
        sock.listen(BACKLOG)
    return sock
