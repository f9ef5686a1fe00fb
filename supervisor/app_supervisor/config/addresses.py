"""Where a listener is: `host:port` or `unix:/path`. An app's may have `https://` before the host."""

import ipaddress
import re

UNIX = "unix:"
HTTPS = "https://"


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise ValueError(f'{address!r} is not host:port, such as "127.0.0.1:8080" or "[::1]:8080"')
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def without_scheme(address: str) -> str:
    return address.removeprefix(HTTPS)


def unix_path(address: str) -> str:
    """Return the socket file's path, or "" for a TCP address."""
    return address.removeprefix(UNIX) if address.startswith(UNIX) else ""


def picks_free_port(address: str) -> bool:
    return not unix_path(address) and split_address(without_scheme(address))[1] == 0


def overlap(one: str, other: str) -> bool:
    """Whether two addresses can't both be listened on."""
    if unix_path(one) or unix_path(other):
        return one == other
    (host, port), (other_host, other_port) = (split_address(without_scheme(at)) for at in (one, other))
    hosts = {"127.0.0.1" if name == "localhost" else name for name in (host, other_host)}
    any_host = "::" if ":" in host else "0.0.0.0"
    is_one_family = (":" in host) == (":" in other_host)
    return 0 < port == other_port and (len(hosts) == 1 or (is_one_family and any_host in hosts))


def is_local(address: str) -> bool:
    """Whether only this host can connect."""
    if unix_path(address):
        return True
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def as_url(address: str, scheme: str = "http") -> str:
    return address if address.startswith((UNIX, HTTPS)) else f"{scheme}://{address}"
