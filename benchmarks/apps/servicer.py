"""A service, plain and async. `python -m benchmarks.apps.servicer ADDRESS plain|aio` serves it on grpcio."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
import uvloop
from google.protobuf.wrappers_pb2 import BytesValue

from app_worker import App

SERVICE = "bench.Echo"


def echo(request: BytesValue, _: object) -> BytesValue:
    return BytesValue(value=request.value)


async def async_echo(request: BytesValue, _: object) -> BytesValue:
    return BytesValue(value=request.value)


def register(methods: dict[str, Any], server: Any) -> None:
    """As generated code does."""
    codecs = (BytesValue.FromString, BytesValue.SerializeToString)
    handlers = {name: grpc.unary_unary_rpc_method_handler(func, *codecs) for name, func in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_registered_method_handlers(SERVICE, handlers)


app = App(grpc=partial(register, {"plain": echo, "aio": async_echo}))


async def serve_aio(address: str) -> None:
    server = grpc.aio.server()
    register({"aio": async_echo}, server)
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


def serve_plain(address: str) -> None:
    server = grpc.server(ThreadPoolExecutor(8))
    register({"plain": echo}, server)
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


if __name__ == "__main__" and sys.argv[2] == "aio":
    uvloop.run(serve_aio(sys.argv[1]))
elif __name__ == "__main__":
    serve_plain(sys.argv[1])
