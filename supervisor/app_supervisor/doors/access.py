"""Access control for the listeners: bearer tokens, and checks of the Host and Origin headers."""

import hmac
import ipaddress
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from app_protos.errors import CallError
from app_supervisor.config import ConfigError
from app_supervisor.config.addresses import is_local
from app_supervisor.config.loading import read_text
from app_supervisor.config.settings import ServerSettings
from app_supervisor.doors.certificates import Certificates, Pem
from app_supervisor.doors.forwarded import Proxies

Tokens = list[bytes]


class Credentials(NamedTuple):
    tokens: tuple[Tokens, Tokens]
    pem: Pem | None


class Access:
    def __init__(self, server: ServerSettings, last: Credentials | None = None) -> None:
        """Raises ConfigError if a listener would be open wider than the file says.

        `last` holds the previous front's credentials, which stay in use if the files on disk are invalid.
        """
        self._server = server
        self.proxies = Proxies(server.forwarded_allow_ips)
        self._names = {"localhost", *server.allowed_hosts}
        try:
            self.door_tokens, self.admin_tokens = self.read_tokens()
        except ConfigError:
            if last is None:
                raise
            self.door_tokens, self.admin_tokens = last.tokens
        self.tls = Certificates(server, last.pem if last else None) if server.tls_cert else None
        self._door_is_local = is_local(server.http)
        self._metrics_are_local = is_local(server.metrics)

    def credentials(self) -> Credentials:
        return Credentials((self.door_tokens, self.admin_tokens), self.tls.current.pem if self.tls else None)

    def read_tokens(self) -> tuple[Tokens, Tokens]:
        server, problems = self._server, []
        doors = _tokens("token_file", server.token_file, "SUPERVISOR_TOKEN")
        admin = _tokens("admin_token_file", server.admin_token_file, "SUPERVISOR_ADMIN_TOKEN")
        for key, excused, advice in (
            ("grpc", server.tls_client_ca, "tls_client_ca, or allow_unauthenticated = true"),
            ("http", server.tls_client_ca, "tls_client_ca, or allow_unauthenticated = true"),
            ("metrics", server.open_metrics, "or open_metrics = true"),
        ):
            address = getattr(server, key)
            if not (is_local(address) or doors or excused or server.allow_unauthenticated):
                problems.append(f"server.{key}: {address} is beyond loopback, so set token_file, {advice}")
        if server.admin and not admin:
            problems.append("server.admin: needs admin_token_file, or SUPERVISOR_ADMIN_TOKEN")
        if set(doors) & set(admin):
            problems.append("server.admin_token_file: the admin's token must differ from the doors'")
        if problems:
            raise ConfigError("\n".join(problems))
        return doors, admin

    def check_door_token(self, headers: Mapping[bytes, bytes]) -> None:
        if self.door_tokens:
            check_token(self.door_tokens, headers.get(b"authorization", b""))

    def check_handler_request(self, headers: Mapping[bytes, bytes], host_is_an_apps: bool) -> None:
        """Raise CallError unless an HTTP request may call or describe handlers.

        Without a token, Host and Origin are checked, or any web page could make a browser call them, directly
        or by DNS rebinding. A web app makes such checks for itself.
        """
        if self.door_tokens:
            self.check_door_token(headers)
            return
        host = headers.get(b"host", b"")
        if self._door_is_local and not host_is_an_apps:
            self._check_host(host)
        origin = headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2].lower() != host.lower():
            raise CallError(
                "unauthenticated", "a page from another origin may not call handlers that have no token"
            )

    def is_door_token(self, authorization: bytes) -> bool:
        return _holds_one_of(self.door_tokens, authorization)

    def check_metrics(self, headers: Mapping[bytes, bytes]) -> None:
        if self._metrics_are_local:
            self._check_host(headers.get(b"host", b""))
        elif self.door_tokens and not self._server.open_metrics:
            check_token(self.door_tokens, headers.get(b"authorization", b""))

    def _check_host(self, header: bytes) -> None:
        if header and not _is_address(header) and host_name(header) not in self._names:
            raise CallError("unauthenticated", "this Host name is not in the server's allowed_hosts")


def check_token(tokens: Tokens, authorization: bytes) -> None:
    if not _holds_one_of(tokens, authorization):
        raise CallError("unauthenticated", "a valid token is needed, as `Authorization: Bearer TOKEN`")


def _holds_one_of(tokens: Tokens, authorization: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    matches = [hmac.compare_digest(given.strip(), token) for token in tokens]
    return scheme.lower() == b"bearer" and any(matches)


def host_name(header: bytes) -> str:
    text = header.decode("latin-1").lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0].rstrip(".")


@lru_cache(64)
def _is_address(header: bytes) -> bool:
    try:
        ipaddress.ip_address(host_name(header))
    except ValueError:
        return False
    return True


def _tokens(key: str, path: str | None, variable: str) -> Tokens:
    lines = [line.strip() for line in read_text(path).splitlines()] if path else []
    tokens = [line for line in lines if line and not line.startswith("#")]
    if (path and not tokens) or os.environ.get(variable, "unset").strip() == "":
        raise ConfigError(f"server.{key}: {path if path and not tokens else variable} is empty")
    tokens += [os.environ[variable].strip()] if variable in os.environ else []
    if not all(token.isascii() and token.isprintable() for token in tokens):
        raise ConfigError(f"server.{key}: a token may hold only printable ASCII")
    return [token.encode() for token in tokens]
