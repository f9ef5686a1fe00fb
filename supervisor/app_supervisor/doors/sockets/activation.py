"""The sockets that systemd has passed, and which listener each is for."""

import socket

from app_supervisor.config import ConfigError
from app_supervisor.config.addresses import split_address, unix_path
from app_supervisor.config.settings import SERVER_LISTENERS, Config
from app_supervisor.doors.sockets.bound import BoundSocket, real_address
from app_supervisor.parent.protocol import SYSTEMD


def match(config: Config, activated: dict[str, socket.socket], is_first_front: bool) -> list[BoundSocket]:
    """Give each socket to a key in [server], or leave it for the app that has its address in `listen`.

    A socket that nothing wants is a mistake only at the first start, since a reload may have removed its app.
    """
    matched: list[BoundSocket] = []
    listened = [address for app in config.apps.values() for address in app.listen]
    for name, sock in activated.items():
        if sock.type != socket.SOCK_STREAM or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise ConfigError("socket activation: each socket must be a ListenStream, with Accept=no")
        bound = BoundSocket(sock, real_address(sock), is_systemds=True)
        given = name.removeprefix(SYSTEMD).partition(" ")[2]
        if given in SERVER_LISTENERS:
            bound.owner = given
        elif not any(bound.fits("", address) for address in listened):
            bound.owner = _server_key(config, bound)
            if not bound.owner and is_first_front:
                raise ConfigError(
                    f"socket activation: no address in [server] has the port of {bound.address}, and no "
                    f"app has it in `listen`; change that, or name the socket one of "
                    f"{', '.join(SERVER_LISTENERS)}"
                )
        if bound.owner and any(bound.owner == other.owner for other in matched):
            raise ConfigError(f"socket activation: server.{bound.owner} takes one socket, and was given more")
        matched.append(bound)
    return matched


def _server_key(config: Config, bound: BoundSocket) -> str:
    for key, address in config.server.listeners().items():
        if address == bound.address or (
            not unix_path(address) and 0 < bound.port == split_address(address)[1]
        ):
            return key
    return ""
