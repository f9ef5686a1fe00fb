"""One service, written for grpcio's threaded server and for grpc.aio.

`python lab.py plain|aio` serves it on grpcio's own server, and prints the port.
"""

import asyncio
import contextlib
import contextvars
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from lab_pb2 import Note
from lab_pb2_grpc import LabServicer, add_LabServicer_to_server
from scratch import await_at, note, wait_at

from app_worker import App, AppError

TRAILERS = (("t", "1"), ("t", "2"), ("t-bin", b"\0\xff\n"))
visited = contextvars.ContextVar("visited", default="")


class Status(grpc.Status):
    code, details = StatusCode.FAILED_PRECONDITION, "rich"
    trailing_metadata = (("grpc-status-details-bin", b"\x08\x09\x12\x04rich"),)


def act(request, context):
    """What both kinds of method can do without waiting."""
    match request.act:
        case "describe":
            remaining = context.time_remaining()
            seen = {
                "metadata": [(one.key, repr(one.value)) for one in context.invocation_metadata()],
                "remaining": remaining and ("none" if remaining > 1e9 else round(remaining, -3)),
                "peer": context.peer().rpartition(":")[0],
                "auth": repr([sorted(context.auth_context().items()), context.peer_identities()]),
                "status": repr([context.code(), context.details(), context.trailing_metadata()]),
                "visited": visited.get(),
            }
            return Note(text=json.dumps(seen))
        case "trailers":
            context.set_trailing_metadata(TRAILERS)
            context.set_details("fine, 100%")
        case "code":
            context.set_code(StatusCode.NOT_FOUND)
            context.set_details(" no such thing: é 100%\n")
            context.set_trailing_metadata(TRAILERS)
        case "code-and-raise":
            context.set_code(StatusCode.DATA_LOSS)
            raise KeyError("gone")
        case "raise":
            raise ValueError("it broke")
        case "numbered":
            context.set_code(request.count)
            context.set_details(repr(context.code()))
        case "nothing":
            return None
        case "wrong-type":
            return 1
        case "bad-metadata":
            context.set_trailing_metadata([("a", "line\nbreak")])
        case "app-error":
            raise AppError("ours", "OUT_OF_RANGE")
        case "pid":
            return Note(count=os.getpid())
        case "crash-once" if not os.path.exists(f"{os.environ['SCRATCH']}/{request.text}.notes"):
            note(request.text)
            os._exit(1)
    return request


class Plain(LabServicer):
    def One(self, request, context):
        match request.act:
            case "head":
                context.send_initial_metadata((("h", "1"), ("h-bin", b"\1")))
                if request.text:
                    wait_at(request.text)
            case "abort":
                context.set_trailing_metadata(TRAILERS)
                context.abort(StatusCode.PERMISSION_DENIED, "not you")
            case "rich":
                context.abort_with_status(Status())
            case "wait":
                wait_at(request.text)
                return Note(count=os.getpid())
            case "watch":
                ended = threading.Event()
                context.add_callback(ended.set)
                note(request.text)
                ended.wait()
                note(f"{request.text}.ended", not context.is_active())
            case "callback":
                context.add_callback(lambda: note(request.text))
        return act(request, context)

    Look = One

    def Spread(self, request, context):
        try:
            for number in range(request.count):
                if request.act == "flood":
                    note(request.text)
                yield Note(count=number, data=request.data)
            yield self.One(request, context)
        finally:
            if request.act == "flood":
                note(f"{request.text}.closed")

    def Gather(self, requests, context):
        last, count, size = Note(), 0, 0
        try:
            for last in requests:
                count, size = count + 1, size + len(last.data)
                if last.act:
                    return self.One(last, context)
                if last.text:
                    note(last.text)
        except grpc.RpcError:
            note(f"{last.text}.ended", True)
            raise
        return Note(count=count, text=str(size))

    def Chat(self, requests, context):
        note("chat")
        for request in requests:
            yield self.One(request, context)


class Aio(LabServicer):
    async def One(self, request, context):
        match request.act:
            case "head":
                await context.send_initial_metadata((("h", "1"), ("h-bin", b"\1")))
                if request.text:
                    await await_at(request.text)
            case "abort":
                await context.abort(StatusCode.PERMISSION_DENIED, "not you", TRAILERS)
            case "abort-numbered":
                await context.abort(request.count, "by number")
            case "abort-caught":
                with contextlib.suppress(Exception):
                    await context.abort(StatusCode.PERMISSION_DENIED, "not you")
                context.set_code(StatusCode.OK)
            case "abort-and-clean-up":
                try:
                    await context.abort(StatusCode.NOT_FOUND, "gone")
                finally:
                    await await_at(request.text)
                    note(f"{request.text}.cleaned")
            case "rich":
                await context.abort_with_status(Status())
            case "wait":
                await await_at(request.text)
                return Note(count=os.getpid())
            case "watch":
                try:
                    await await_at(request.text)
                except asyncio.CancelledError:
                    note(f"{request.text}.ended", True)
                    raise
            case "callback":
                context.add_done_callback(lambda context: context.done() and note(request.text))
        return act(request, context)

    Look = One

    async def Spread(self, request, context):
        try:
            for number in range(request.count):
                if request.act == "flood":
                    note(request.text)
                yield Note(count=number, data=request.data)
            yield await self.One(request, context)
        finally:
            if request.act == "flood":
                note(f"{request.text}.closed")

    async def Gather(self, requests, context):
        last, count, size = Note(), 0, 0
        try:
            async for last in requests:
                count, size = count + 1, size + len(last.data)
                if last.act:
                    return await self.One(last, context)
                if last.text:
                    note(last.text)
        except asyncio.CancelledError:
            note(f"{last.text}.ended", True)
            raise
        return Note(count=count, text=str(size))

    async def Chat(self, _, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(await self.One(request, context))


class Guard(grpc.ServerInterceptor):
    def __init__(self, name):
        self.name = name

    def intercept_service(self, continuation, details):
        visited.set(f"{visited.get()} {self.name}{details.method}")
        match dict(details.invocation_metadata).get("guard"):
            case "deny":
                return grpc.unary_unary_rpc_method_handler(self.deny)
            case "raise":
                raise LookupError("the guard broke")
            case "hide":
                return self.nothing()
        return continuation(details)

    def deny(self, _, context):
        context.abort(StatusCode.UNAUTHENTICATED, "who?")

    def nothing(self):
        return None


class AioGuard(Guard, grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        result = super().intercept_service(continuation, details)
        return await result if asyncio.iscoroutine(result) else result

    async def deny(self, _, context):
        await context.abort(StatusCode.UNAUTHENTICATED, "who?")


def add_channelz(server, method):
    raw = {"Nothing": grpc.unary_unary_rpc_method_handler(method)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("grpc.channelz.v1.Channelz", raw)])


def register_plain(server):
    add_LabServicer_to_server(Plain(), server)
    raw = {"Reverse": grpc.unary_unary_rpc_method_handler(lambda request, _: request[::-1])}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Raw", raw)])
    reflection.enable_server_reflection(["lab.v1.Lab"], server)
    add_channelz(server, lambda *_: b"plain")
    checks = health.HealthServicer()
    checks.set("Raw", health_pb2.HealthCheckResponse.NOT_SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)


async def nothing(request, context):
    return None


def register_aio(server):
    asyncio.get_running_loop()  # which such a servicer's constructor may rely on
    add_LabServicer_to_server(Aio(), server)
    add_channelz(server, nothing)
    reflection.enable_server_reflection(["lab.v1.Lab"], server)


plain = App(grpc=register_plain, grpc_interceptors=[Guard("a"), Guard("b")])
aio = App(grpc=register_aio, grpc_interceptors=[AioGuard("a"), AioGuard("b")])
bare = App(grpc=lambda server: add_LabServicer_to_server(Plain(), server))
mismatched = App(grpc=register_aio, grpc_interceptors=[Guard("a")])


async def serve_on_grpcio(kind):
    options = [("grpc.max_receive_message_length", -1)]
    if kind == "plain":
        server = grpc.server(ThreadPoolExecutor(8), interceptors=[Guard("a"), Guard("b")], options=options)
        register_plain(server)
    else:
        server = grpc.aio.server(interceptors=[AioGuard("a"), AioGuard("b")], options=options)
        register_aio(server)
    port = server.add_insecure_port("127.0.0.1:0")
    if started := server.start():
        await started
    print(port, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve_on_grpcio(sys.argv[1]))
