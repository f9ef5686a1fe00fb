"""The grpcio server that the Admin service runs on."""

from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass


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
    """Register each RPC of the descriptor `service` with the servicer's method of the same name."""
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
