"""What a trusted proxy says of its client, in X-Forwarded-For and X-Forwarded-Proto."""

import functools
import ipaddress
import re

from app_protos.headers import Headers
from app_protos.web import Request

_WITH_PORT = re.compile(r"\[([^]]*)\](?::([0-9]{1,5}))?|([^:]*):([0-9]{1,5})")
_LONGEST_ADDRESS = 64
_MOST_HOPS = 32


class Proxies:
    def __init__(self, trusted: tuple[str, ...]) -> None:
        """Each is an address, a network, or "*" for any."""
        self._trusts_all = "*" in trusted
        self._literals = set(trusted)
        self._networks = [network for name in trusted if (network := _network(name))]
        self._trusts = functools.lru_cache(1024)(self._is_trusted)

    def apply(self, request: Request, headers: Headers) -> None:
        """If the request's peer is trusted, put its client's address and scheme in place of its own."""
        if not self._trusts(request.client_host):
            return
        schemes = [value.decode("latin-1").strip() for name, value in headers if name == b"x-forwarded-proto"]
        if schemes and schemes[-1] in ("http", "https", "ws", "wss"):
            request.scheme = schemes[-1] if request.method else schemes[-1].replace("http", "ws")
        hops = b",".join(value for name, value in headers if name == b"x-forwarded-for").split(b",")
        # Each proxy adds its peer at the end, so the client is the last that is not a proxy of ours.
        for hop in hops[:1] if self._trusts_all else hops[: -_MOST_HOPS - 1 : -1]:
            host, port = _split(hop.decode("latin-1").strip())
            if not self._trusts(host[:_LONGEST_ADDRESS]):
                break
        if host:
            request.client_host, request.client_port = host, port

    def _is_trusted(self, host: str) -> bool:
        if self._trusts_all or host in self._literals:
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address  # as a listener on [::] sees IPv4 peers
        return any(address in network for network in self._networks)


def _network(name: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(name)
    except ValueError:
        return None


def _split(hop: str) -> tuple[str, str]:
    if match := _WITH_PORT.fullmatch(hop):
        return match[1] or match[3] or "", str(int(match[2] or match[4] or 0))
    return hop, "0"
