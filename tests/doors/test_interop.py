"""The cases of gRPC's interoperability tests, call by call, on the gRPC door and on grpcio's own server."""

import contextlib
import json
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import APPS

sys.path.append(str(APPS))
import interop

SENT, ASKED = [27182, 8, 1828, 45904], [31415, 9, 2653, 58979]
METADATA = [
    ("x-grpc-test-echo-initial", "test_initial_metadata_value"),
    ("x-grpc-test-echo-trailing-bin", b"\xab" * 3),
]
SPECIAL = "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n"
GZIP = grpc.Compression.Gzip


@pytest.fixture(scope="module")
def channels(serve_for_module):
    s = serve_for_module('[apps.one]\napp = "interop:app"')
    with ThreadPoolExecutor(8) as threads:
        interop.add_to(stock := grpc.server(threads))
        addresses = [s.listeners["grpc"], f"127.0.0.1:{stock.add_insecure_port('127.0.0.1:0')}"]
        stock.start()
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(grpc.insecure_channel(address)) for address in addresses]
        stock.stop(0).wait()


def request(size=0, **fields):
    return json.dumps(fields).encode().ljust(size)


def start(channel, method, requests, service="TestService", timeout=60, **options):
    """On the wire, every kind of method is a two-way stream."""
    return channel.stream_stream(f"/interop.{service}/{method}")(iter(requests), timeout=timeout, **options)


def outcome(call):
    replies = []
    with contextlib.suppress(grpc.RpcError):
        replies.extend(call)
    return call.code().name, replies, call.details(), call.initial_metadata(), call.trailing_metadata()


def zeros(*sizes):
    return [bytes(size) for size in sizes]


LARGE = request(271828, sizes=[314159])
CASES = {
    "empty_unary": ("EmptyCall", [b""], {}, "OK", [b""]),
    "large_unary": ("UnaryCall", [LARGE], {}, "OK", zeros(314159)),
    "client_compressed_unary": ("UnaryCall", [LARGE], {"compression": GZIP}, "OK", zeros(314159)),
    "server_compressed_unary": (
        "UnaryCall",
        [request(sizes=[314159], compress=True)],
        {},
        "OK",
        zeros(314159),
    ),
    "client_streaming": ("StreamingInputCall", zeros(*SENT), {}, "OK", [b"74922"]),
    "client_compressed_streaming": (
        "StreamingInputCall",
        zeros(27182, 45904),
        {"compression": GZIP},
        "OK",
        [b"73086"],
    ),
    "server_streaming": ("StreamingOutputCall", [request(sizes=ASKED)], {}, "OK", zeros(*ASKED)),
    "server_compressed_streaming": (
        "StreamingOutputCall",
        [request(sizes=[31415, 92653], compress=False)],
        {},
        "OK",
        zeros(31415, 92653),
    ),
    "empty_stream": ("FullDuplexCall", [], {}, "OK", []),
    **{
        f"{name} on {method}": (method, *case)
        for method in ("UnaryCall", "FullDuplexCall")
        for name, case in {
            "custom_metadata": ([LARGE], {"metadata": METADATA}, "OK", zeros(314159)),
            "status_code_and_message": ([request(code=2, message="test status message")], {}, "UNKNOWN", []),
            "special_status_message": ([request(code=2, message=SPECIAL)], {}, "UNKNOWN", []),
        }.items()
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_whole_call(channels, case):
    method, requests, options, *expected = CASES[case]
    ours, theirs = (outcome(start(channel, method, requests, **options)) for channel in channels)
    assert ours == theirs
    assert list(ours[:2]) == expected


@pytest.mark.parametrize("service", ["TestService", "UnimplementedService"])
def test_unimplemented_method_and_service(channels, service):
    ours, theirs = (outcome(start(channel, "UnimplementedCall", [b""], service))[:3] for channel in channels)
    assert ours == theirs
    assert ours[0] == "UNIMPLEMENTED"


@contextlib.contextmanager
def conversation(channel, method="FullDuplexCall", **options):
    said = queue.Queue()
    try:
        yield said.put, start(channel, method, iter(said.get, None), **options)
    finally:
        said.put(None)


def test_ping_pong(channels):
    for channel in channels:
        with conversation(channel) as (say, call):
            for sent, asked in zip(SENT, ASKED, strict=True):
                say(request(sent, sizes=[asked]))
                assert next(call) == bytes(asked)
        assert outcome(call)[:2] == ("OK", [])


def test_cancel_after_begin_and_after_first_response(channels):
    for channel in channels:
        for _ in range(20):  # more than either has threads, so each must free them
            with conversation(channel, "StreamingInputCall") as (_, call):
                assert call.cancel()
            with conversation(channel) as (say, call):
                say(request(27182, sizes=[31415]))
                assert next(call) == bytes(31415)
                call.cancel()
                assert call.code().name == "CANCELLED"


@pytest.mark.parametrize("timeout", [0.001, 0.1])
def test_timeout_on_sleeping_server(channels, timeout):
    for channel in channels:
        with conversation(channel, timeout=timeout) as (say, call):
            say(request(27182, sleep=0.2))
            assert call.code().name == "DEADLINE_EXCEEDED"


def test_concurrent_large_unary(channels):
    for channel in channels:
        method = channel.unary_unary("/interop.TestService/UnaryCall")
        calls = [method.future(LARGE, timeout=120) for _ in range(200)]
        assert {call.result() for call in calls} == {bytes(314159)}
