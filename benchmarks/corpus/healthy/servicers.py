"""gRPC servicers with jobs in memory. Their messages are plain bytes."""

import asyncio
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from benchmarks.corpus.healthy.case import LONG, Healthy, seconds
from benchmarks.corpus.healthy.visit import Visit


class ServicerWait(Healthy):
    """gRPC servicer: calls wait for an operation, with a timeout"""

    server = "grpcio"
    streams = False

    @property
    def service(self) -> str:
        return f"corpus.{type(self).__name__}"

    def build(self) -> Any:
        operations: dict[bytes, threading.Event] = {}

        def begin(name: bytes, _: grpc.ServicerContext) -> bytes:
            operations[name] = threading.Event()
            return b"begun"

        def finish(name: bytes, _: grpc.ServicerContext) -> bytes:
            operations[name].set()
            return b"finished"

        def wait(name: bytes, context: grpc.ServicerContext) -> bytes:
            if name not in operations:
                context.abort(grpc.StatusCode.NOT_FOUND, "no such operation")
            return b"done" if operations[name].wait(seconds(5)) else b"running"

        def watch(name: bytes, _: grpc.ServicerContext) -> Iterator[bytes]:
            yield b"running"
            operations[name].wait()
            yield b"done"

        methods: dict[str, Any] = {"watch": grpc.unary_stream_rpc_method_handler(watch)}
        for step in (begin, finish, wait):
            methods[step.__name__] = grpc.unary_unary_rpc_method_handler(step)
        handler = grpc.method_handlers_generic_handler(self.service, methods)
        return lambda server: server.add_generic_rpc_handlers([handler])

    async def play(self, visit: Visit) -> None:
        channel: Any
        async with grpc.aio.insecure_channel(f"127.0.0.1:{visit.port}") as channel:

            async def call(method: str, name: bytes) -> object:
                return await channel.unary_unary(f"/{self.service}/{method}")(name)

            async def watch(name: bytes) -> object:
                return [item async for item in channel.unary_stream(f"/{self.service}/watch")(name)]

            for method, name in [("begin", b"old"), ("finish", b"old"), *[("wait", b"old")] * 10]:
                await visit.start(call(method, name))
            await visit.start(call("begin", b"new"))
            waiting = [
                visit.start(watch(b"new") if self.streams else call("wait", b"new"))
                async for _ in visit.steps(LONG)
            ]
            await asyncio.gather(*waiting, visit.start(call("finish", b"new")))


class ServicerWatch(ServicerWait):
    """gRPC servicer: streams watch an operation, and are quiet"""

    streams = True
