"""What a trusted proxy says of a request: its client, its scheme, and for a WSGI app its prefix."""

import functools
import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import unquote

from app_protos.errors import CallError
from app_protos.formats.headers import Headers
from app_protos.formats.web_request import Request
from app_supervisor.doors.net.exchange import Exchange

# gunicorn's `secure_scheme_headers`, each with the value that means HTTPS.
_SECURE = {b"x-forwarded-proto": b"https", b"x-forwarded-ssl": b"on", b"x-forwarded-protocol": b"ssl"}
_WSGI_HEADERS = frozenset({*_SECURE, b"x-forwarded-for", b"script_name"})
_WITH_PORT = re.compile(r"\[([^]]*)\](?::([0-9]{1,5}))?|([^:]*):([0-9]{1,5})")
_LONGEST_ADDRESS = 64
_MOST_HOPS = 32


class Proxies:
    def __init__(self, trusted: tuple[str, ...]) -> None:
        """Each is an address, a network, or "*" for any."""
        self._trusts_all = "*" in trusted
        self._networks = [network for name in trusted if (network := _network(name))]
        self._trusts = functools.lru_cache(1024)(self._is_trusted)

    def apply(self, request: Request, headers: Headers) -> None:
        """If the request's peer is trusted, take its client's address and scheme, as uvicorn does."""
        if not self._trusts(request.client_host):
            return
        schemes = [value.decode("latin-1").strip() for name, value in headers if name == b"x-forwarded-proto"]
        if schemes and schemes[-1] in ("http", "https", "ws", "wss"):
            request.scheme = schemes[-1] if request.method else schemes[-1].replace("http", "ws")
        self._take_client(request, headers)

    def apply_for_wsgi(
        self, request: Request, exchange: Exchange, given: Mapping[bytes, bytes], env: Mapping[str, str]
    ) -> None:
        """Like `apply`, but with the scheme and SCRIPT_NAME as gunicorn finds them. Raises CallError."""
        if not given.keys().isdisjoint(_WSGI_HEADERS) and self._trusts(request.client_host):
            self._take_client(request, exchange.headers)
            _find_scheme(request, exchange.headers)
            if b"script_name" in given:
                _take_script_name_header(request, exchange, given[b"script_name"].decode("latin-1"))
                return
        if "SCRIPT_NAME" in env and not request.root_path:
            _set_script_name(request, env["SCRIPT_NAME"])

    def client_of(self, exchange: Exchange) -> str:
        """The address for which the request's peer calls, or "" unless a trusted proxy gives one."""
        client = self._trusts(exchange.connection.client[0]) and self._find_client(exchange.headers)
        return client[0] if client else ""

    def _take_client(self, request: Request, headers: Headers) -> None:
        if client := self._find_client(headers):
            request.client_host, request.client_port = client

    def _find_client(self, headers: Headers) -> tuple[str, str] | None:
        """Each proxy adds its peer at the end, so the client is the last that is not a proxy of ours.

        Where a proxy gives something else than an address, such as "unknown", that proxy stands for it.
        """
        client = None
        hops = b",".join(value for name, value in headers if name == b"x-forwarded-for").split(b",")
        for hop in hops[:_MOST_HOPS] if self._trusts_all else hops[: -_MOST_HOPS - 1 : -1]:
            host, port = _split(hop.strip()[:_LONGEST_ADDRESS].decode("latin-1"))
            if "%" not in host and _address(host):  # a zone, after the %, could be any text
                client = host, port
                if self._trusts_all or not self._trusts(host):
                    break
            elif not self._trusts_all:
                break
        return client

    def _is_trusted(self, host: str) -> bool:
        if self._trusts_all or not host:  # the peer of a Unix socket has none
            return True
        address = _address(host)
        address = getattr(address, "ipv4_mapped", None) or address  # as a listener on [::] sees IPv4 peers
        return address is not None and any(address in network for network in self._networks)


def _find_scheme(request: Request, headers: Headers) -> None:
    is_secure = {value in (_SECURE[name], b"wss") for name, value in headers if name in _SECURE}
    if len(is_secure) > 1:
        raise CallError("invalid_request", "the proxy's headers disagree on whether the request is HTTPS")
    if is_secure:
        request.scheme = "https" if is_secure.pop() else "http"


def _take_script_name_header(request: Request, exchange: Exchange, prefix: str) -> None:
    # Under this name it reaches the app too. Any other name with an underscore is dropped.
    exchange.headers = [pair for pair in exchange.headers if pair[0] != b"script-name"]
    exchange.headers.append((b"script-name", prefix.encode("latin-1")))
    if not prefix or _set_script_name(request, prefix):
        return
    if not request.root_path:
        message = "the request's path does not start with the proxy's SCRIPT_NAME"
        raise CallError("invalid_request", message, code="INTERNAL")
    _set_script_name(request, request.root_path + prefix)


def _set_script_name(request: Request, prefix: str) -> bool:
    if fits := request.raw_path.startswith(prefix):
        request.root_path = unquote(prefix, "latin-1").replace("\n", " ")  # no field may hold a line feed
    return fits


@functools.lru_cache(1024)
def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _network(name: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(name)
    except ValueError:
        return None


def _split(hop: str) -> tuple[str, str]:
    if match := _WITH_PORT.fullmatch(hop):
        return match[1] or match[3] or "", str(int(match[2] or match[4] or 0))
    return hop, "0"
