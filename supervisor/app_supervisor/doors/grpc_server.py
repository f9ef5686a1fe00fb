"""The grpcio server that the Admin service runs on."""

from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from app_supervisor.doors.access import with_port
from app_supervisor.doors.certificates import Certificates
from app_supervisor.folders import InUseError


def new_server(receive_limit: int) -> Any:
    options = [
        ("grpc.max_receive_message_length", receive_limit),
        ("grpc.so_reuseport", 0),
        ("grpc.max_metadata_size", 64 * 1024),
        ("grpc.absolute_max_metadata_size", 80 * 1024),
        # A client's keepalive pings must not end its long quiet calls.
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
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


def credentials(tls: Certificates) -> grpc.ServerCredentials:
    """They follow `tls` as it changes. grpcio asks before each handshake, from a thread of its own."""

    def configuration() -> Any:
        pem = tls.current.pem
        return grpc.ssl_server_certificate_configuration([(pem.key, pem.chain)], pem.authority)

    return grpc.dynamic_ssl_server_credentials(
        configuration(), configuration, bool(tls.current.pem.authority)
    )


def listen(server: Any, key: str, address: str, tls: Certificates | None) -> str:
    """Returns the address with its real port."""
    try:
        port = server.add_secure_port(address, credentials(tls)) if tls else server.add_insecure_port(address)
        return with_port(address, port)
    except RuntimeError:
        raise InUseError(
            f"server.{key}: can't listen on {address}: it is in use, or not this host's"
        ) from None
