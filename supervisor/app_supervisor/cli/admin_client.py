"""Find the running supervisor, or a fleet of them, and talk to its Admin service."""

import contextlib
import os
import socket
import tomllib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from app_protos import admin_pb2
from app_protos.formats.grpc_errors import error_from
from app_supervisor.cli import CommandError
from app_supervisor.client import CHANNEL_OPTIONS
from app_supervisor.host import folders

_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
_OPTIONS: list[tuple[str, Any]] = [
    *CHANNEL_OPTIONS,
    ("grpc.max_metadata_size", 1 << 20),  # a failure may hold a traceback
    ("grpc.min_reconnect_backoff_ms", 5000),  # which is also how long a connection may take
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class AdminClient:
    """A channel to one supervisor's Admin service. A failure is raised as a CommandError."""

    def __init__(self, address: str, arguments: Namespace, name: str = "", advice: str = "") -> None:
        """`name` is the one that resolved to `address`, and that its certificate must have."""
        self.address = address
        self._advice = advice
        self._credentials: list[tuple[str, str]] = []
        remote = bool(arguments.admin)  # the state folder's own socket takes no credentials
        if remote and (token := _token(arguments)):
            self._credentials.append(("authorization", f"Bearer {token}"))
        files = [_read(path) for path in (arguments.tls_ca, arguments.tls_key, arguments.tls_cert)]
        if remote and (arguments.tls or any(files)):
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", name)]
            self._channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)

    def ask(self, rpc: str, **fields: Any) -> Any:
        with self._explained():
            return self._send(rpc, fields, [], 10 if rpc == "ListApps" else None)

    def stream(self, rpc: str, metadata: list[tuple[str, str]] | None = None, **fields: Any) -> Iterator[Any]:
        with self._explained():
            yield from self._send(rpc, fields, metadata or [], None)

    def _send(
        self, rpc: str, fields: dict[str, Any], metadata: list[tuple[str, str]], timeout: float | None
    ) -> Any:
        method = _SERVICE.methods_by_name[rpc]
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind: Any = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        stub = kind(f"/{_SERVICE.full_name}/{rpc}", request.SerializeToString, response.FromString)
        return stub(request(**fields), metadata=(*self._credentials, *metadata), timeout=timeout)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = error_from(failure)
            fields = {name: value for name, value in error.as_json().items() if name != "message"}
            message = error.message
            if error.code == "UNIMPLEMENTED" and not error.call_id:
                message = "that supervisor is an earlier release than this command; run `supervisor upgrade`"
            elif error.reason == "connection_failed":
                message = self._advice or f"no supervisor answers at {self.address}: {message}"
            elif error.reason == "unauthenticated":
                message = (
                    "the admin token is wrong or missing; give --token-file, or set SUPERVISOR_ADMIN_TOKEN"
                )
            elif error.call_id:
                message = f"{error.reason}: {message}"
            raise CommandError(message, 2 if error.reason == "invalid_config" else 1, **fields) from None


def connect_to_all(arguments: Namespace) -> list[AdminClient]:
    if not arguments.admin:
        state_dir = _state_dir(arguments)
        advice = f"no supervisor answers in {state_dir}; is `supervisor serve` running, and as this user?"
        if not arguments.state_dir:
            advice += " If it was given --state-dir, as under systemd, give that here too."
        return [AdminClient(folders.admin_address(state_dir), arguments, advice=advice)]
    addresses = {address: name for given in arguments.admin for address, name in _resolve(given)}
    return [AdminClient(address, arguments, name) for address, name in addresses.items()]


def connect(arguments: Namespace) -> AdminClient:
    first, *others = connect_to_all(arguments)
    if others:
        raise CommandError(f"this command takes one supervisor, and --admin names {len(others) + 1}", 2)
    return first


def _state_dir(arguments: Namespace) -> str:
    if arguments.state_dir:
        return os.path.abspath(str(arguments.state_dir))
    running = folders.running_state_dirs(arguments.apps)
    if len(running) == 1:
        return running[0]
    if not running and not os.path.exists(arguments.apps):
        raise CommandError(
            f"there is no {arguments.apps}; name the supervisor with --apps FILE or --admin ADDRESS", 2
        )
    named: str = ".supervisor"
    # Ignore errors in the file here, since `check` reports them.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        named = os.path.expanduser(
            tomllib.loads(Path(arguments.apps).read_text("utf-8-sig"))["server"]["state_dir"]
        )
    return os.path.normpath(os.path.join(os.path.dirname(os.path.abspath(str(arguments.apps))), named))


def _resolve(given: str) -> list[tuple[str, str]]:
    if given.startswith("unix:") or "/" in given or os.path.exists(given):
        path = os.path.abspath(given.removeprefix("unix:").removeprefix("//"))
        return [(f"unix:{folders.socket_path(*os.path.split(path))}", "localhost")]
    name, _, port = given.rpartition(":")
    if not name or not port.isdecimal():
        raise CommandError(f"--admin takes host:port, or a socket's path; {given!r} is neither", 2)
    try:
        found = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"can't resolve {name}: {error}") from None
    # A host with both kinds of address is still one host.
    family = min(entry[0] for entry in found)
    ips = sorted({str(entry[4][0]) for entry in found if entry[0] == family})
    return [(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}", name.strip("[]")) for ip in ips]


def _token(arguments: Namespace) -> str:
    in_file = (_read(arguments.token_file) or b"").decode("utf-8-sig", "replace")
    lines = (in_file or os.environ.get("SUPERVISOR_ADMIN_TOKEN", "")).splitlines()
    token = next((line.strip() for line in lines if line.strip() and not line.startswith("#")), "")
    if not (token.isascii() and token.isprintable()):
        raise CommandError("a token may hold only printable ASCII", 2)
    return token


def _read(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}", 2) from None
