"""The service of gRPC's interoperability tests, in brief. A request is JSON, padded with spaces."""

import json
import time

import grpc

from app_worker import App

CODES = {code.value[0]: code for code in grpc.StatusCode}


def echo_metadata(context):
    given = context.invocation_metadata()
    context.send_initial_metadata([pair for pair in given if pair.key == "x-grpc-test-echo-initial"])
    context.set_trailing_metadata([pair for pair in given if pair.key == "x-grpc-test-echo-trailing-bin"])


def replies(request, context):
    asked = json.loads(request)
    if "code" in asked:
        context.abort(CODES[asked["code"]], asked["message"])
    if "compress" in asked:
        context.set_compression(grpc.Compression.Gzip)
        if not asked["compress"]:
            context.disable_next_message_compression()
    time.sleep(asked.get("sleep", 0))
    return [bytes(size) for size in asked.get("sizes", ())]


def unary(request, context):
    echo_metadata(context)
    return replies(request, context)[0]


def full_duplex(requests, context):
    echo_metadata(context)
    for request in requests:
        yield from replies(request, context)


METHODS = {
    "EmptyCall": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
    "UnaryCall": grpc.unary_unary_rpc_method_handler(unary),
    "StreamingInputCall": grpc.stream_unary_rpc_method_handler(lambda sent, _: b"%d" % sum(map(len, sent))),
    "StreamingOutputCall": grpc.unary_stream_rpc_method_handler(lambda *given: iter(replies(*given))),
    "FullDuplexCall": grpc.stream_stream_rpc_method_handler(full_duplex),
}


def add_to(server):
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("interop.TestService", METHODS)])


app = App(grpc=add_to)
