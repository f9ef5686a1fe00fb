"""Choose the gRPC engine, and serve a service on it. Everything else is written once, for both."""

from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from app_supervisor.config.settings import ServerSettings
from app_supervisor.doors.access import with_port
from app_supervisor.folders import InUseError

_NO_LIMIT = (1 << 31) - 1


def new_server(receive_limit: int, door: ServerSettings | None = None) -> Any:
    options = [
        ("grpc.max_receive_message_length", receive_limit),
        ("grpc.so_reuseport", 0),
        # Hung apps must not be able to use up a shared connection's streams.
        ("grpc.max_concurrent_streams", _NO_LIMIT),
        ("grpc.server.max_pending_requests", _NO_LIMIT - 1),
        ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
        ("grpc.max_metadata_size", 64 * 1024),
        ("grpc.absolute_max_metadata_size", 80 * 1024),
        # A client's keepalive pings must not end its long quiet calls.
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    if door and door.max_connection_age:
        options.append(("grpc.max_connection_age_ms", min(_NO_LIMIT, int(door.max_connection_age * 1000))))
    elif door and door.grpc_engine == "auto" and not door.tls_cert:
        from app_supervisor.doors.native import NativeServer

        return NativeServer(options)
    return grpc.aio.server(options=options)


def add_service(server: Any, service: Any, servicer: object) -> None:
    """`service` is a descriptor. Each RPC is the servicer's method of that name."""
    handlers: dict[str, Any] = {}
    for method in service.methods:
        if hasattr(servicer, method.name):
            make: Any = (
                grpc.unary_stream_rpc_method_handler
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler
            )
            request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
            handlers[method.name] = make(
                getattr(servicer, method.name), request.FromString, response.SerializeToString
            )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    server.add_registered_method_handlers(service.full_name, handlers)


def listen(server: Any, key: str, address: str, settings: ServerSettings) -> str:
    """Returns the address with its real port."""
    try:
        if not (settings.tls_cert and settings.tls_key):
            return with_port(address, server.add_insecure_port(address))
        pair = (Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes())
        authority = Path(settings.tls_client_ca).read_bytes() if settings.tls_client_ca else None
        credentials = grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
        return with_port(address, server.add_secure_port(address, credentials))
    except RuntimeError:
        raise InUseError(
            f"server.{key}: can't listen on {address}: it is in use, or not this host's"
        ) from None
