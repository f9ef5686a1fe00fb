"""The same Gateway service on grpcio: `python -m benchmarks.apps.grpc_peer ADDRESS [THREADS]`."""

import importlib
import os
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import uvloop

from app_protos.gateway_pb2 import BYTES, CallRequest, CallResponse

for library in os.environ.get("LIBRARIES", "").split():
    importlib.import_module(library)

OPTIONS = [("grpc.max_receive_message_length", -1)]


async def echo(request: CallRequest, _: object) -> CallResponse:
    payload = b"%d" % os.getpid() if request.handler == "pid" else request.payload
    return CallResponse(payload=payload, encoding=BYTES)


async def items(request: CallRequest, _: object) -> AsyncIterator[CallResponse]:
    for _ in range(int(request.payload)):
        yield CallResponse(payload=b"x" * 100, encoding=BYTES)


def block(request: CallRequest, _: object) -> CallResponse:
    time.sleep(0.01)
    return CallResponse(payload=request.payload, encoding=BYTES)


def set_up(server: Any, call: Any) -> Any:
    codecs = (CallRequest.FromString, CallResponse.SerializeToString)
    methods = {
        "Call": grpc.unary_unary_rpc_method_handler(call, *codecs),
        "Stream": grpc.unary_stream_rpc_method_handler(items, *codecs),
    }
    service = "app_supervisor.v1.Gateway"
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    server.add_registered_method_handlers(service, methods)
    server.add_insecure_port(sys.argv[1])
    return server


async def main() -> None:
    server = set_up(grpc.aio.server(options=OPTIONS), echo)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__" and sys.argv[2:]:
    threaded = set_up(grpc.server(ThreadPoolExecutor(int(sys.argv[2])), options=OPTIONS), block)
    threaded.start()
    threaded.wait_for_termination()
elif __name__ == "__main__":
    uvloop.run(main())
