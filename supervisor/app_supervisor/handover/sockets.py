"""The listening sockets: systemd's, the last front's, or new ones."""

import contextlib
import os
import socket
from collections.abc import Iterator

from app_supervisor import folders
from app_supervisor.config import ConfigError
from app_supervisor.config.settings import ServerSettings
from app_supervisor.config.values import join_address, split_address
from app_supervisor.doors.admin_listener import ADMIN_SOCKET
from app_supervisor.parent.protocol import LISTENER, SYSTEMD

_KEYS = ("grpc", "http", "metrics", "admin")  # in [server]
_BACKLOG = 16384


class Sockets:
    """A front's listening sockets. New ones take no connection until `listen`, in case it never serves."""

    def __init__(self, server: ServerSettings, state_dir: str, inherited: dict[str, int]) -> None:
        """Reuse or bind each socket, popping those reused from `inherited`.

        Raises InUseError or ConfigError.
        """
        self.by_key = _match_activated(server, _pop_sockets(inherited, SYSTEMD))
        # Access checks need the real addresses of systemd's sockets, not those in the file.
        self.server = server.model_copy(update={key: _address(sock) for key, sock in self.by_key.items()})
        wanted = {key: at for key in _KEYS if (at := getattr(server, key)) and key not in self.by_key}
        wanted[ADMIN_SOCKET] = state_dir
        self._wanted = wanted
        self._new: list[str] = []
        spare = _pop_sockets(inherited, LISTENER)
        # Match by configured address first, so that port 0 keeps the port that it was given.
        for key in wanted:
            if sock := spare.pop(self._name(key), None):
                self.by_key[key] = sock
        for key in [key for key in wanted if key not in self.by_key]:
            if same := next((name for name, sock in spare.items() if _is_at(sock, wanted[key])), None):
                self.by_key[key] = spare.pop(same)
        self._given_up = list(spare.values())
        for key in [key for key in wanted if key not in self.by_key]:
            with self._binding(key):
                self.by_key[key] = sock = _new_socket(key, wanted[key])
                self._new.append(key)
                if key == ADMIN_SOCKET:
                    _bind_admin_socket(sock, state_dir)
                else:
                    with self._sharing_port(sock, split_address(wanted[key])[1]):
                        sock.bind(split_address(wanted[key]))

    def listen(self) -> None:
        """Start listening on the new sockets, and close the unwanted inherited ones. Raises InUseError."""
        for key in self._new:
            sock = self.by_key[key]
            with self._binding(key), self._sharing_port(sock, _port(sock)):
                sock.listen(_BACKLOG)
        for sock in self._given_up:
            sock.close()

    def named(self) -> dict[str, socket.socket]:
        """Return the sockets that the parent should keep, by name. It already has systemd's."""
        return {self._name(key): self.by_key[key] for key in self._wanted}

    def _name(self, key: str) -> str:
        return f"{LISTENER}{key} {self._wanted[key]}"

    @contextlib.contextmanager
    def _binding(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            key, address = "state_dir" if key == ADMIN_SOCKET else key, self._wanted[key]
            raise folders.InUseError(f"server.{key}: can't listen on {address}: {error.strerror}") from None

    @contextlib.contextmanager
    def _sharing_port(self, sock: socket.socket, port: int) -> Iterator[None]:
        """Set SO_REUSEPORT briefly: a move from 127.0.0.1:80 to 0.0.0.0:80 needs both open at once."""
        old = [one for one in self._given_up if port and _port(one) == port]
        sharing = [sock, *old] if old else []
        for one in sharing:
            one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            yield
        finally:
            for one in sharing:
                one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)


def _pop_sockets(inherited: dict[str, int], prefix: str) -> dict[str, socket.socket]:
    try:
        return {
            name: socket.socket(fileno=inherited.pop(name))
            for name in list(inherited)
            if name.startswith(prefix)
        }
    except OSError as error:
        raise ConfigError(f"socket activation: a descriptor is not a socket: {error.strerror}") from None


def _match_activated(server: ServerSettings, activated: dict[str, socket.socket]) -> dict[str, socket.socket]:
    """Match each socket from systemd to a key in [server], by its FileDescriptorName or else its port."""
    ports = {split_address(at)[1]: key for key in _KEYS if (at := getattr(server, key))}
    matched = {}
    for name, sock in activated.items():
        if not (_port(sock) and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)):
            raise ConfigError("socket activation: each socket must be a TCP ListenStream, with Accept=no")
        given = name.removeprefix(SYSTEMD).partition(" ")[2]
        key = given if given in _KEYS else ports.get(_port(sock))
        if key is None:
            raise ConfigError(
                f"socket activation: no address in [server] has the port of {_address(sock)}; "
                f"give one that port, or name the socket one of {', '.join(_KEYS)}"
            )
        if key in matched:
            raise ConfigError(f"socket activation: server.{key} takes one socket, and was given more")
        matched[key] = sock
    return matched


def _new_socket(key: str, address: str) -> socket.socket:
    if key == ADMIN_SOCKET:
        return socket.socket(socket.AF_UNIX)
    host = split_address(address)[0]
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if ":" in host:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
    return sock


def _bind_admin_socket(sock: socket.socket, state_dir: str) -> None:
    """Bind the admin socket. We hold the folder's lock, so a socket already there is stale."""
    path = folders.socket_path(state_dir)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    sock.bind(path)
    os.chmod(path, 0o600)


def _port(sock: socket.socket) -> int:
    return sock.getsockname()[1] if sock.family in (socket.AF_INET, socket.AF_INET6) else 0


def _address(sock: socket.socket) -> str:
    return join_address(*sock.getsockname()[:2])


def _is_at(sock: socket.socket, address: str) -> bool:
    return bool(_port(sock)) and _address(sock) == address
