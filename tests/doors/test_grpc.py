"""The gRPC door's framing, compression, standard services and connections."""

import gzip
import os
import zlib

import grpc
import h2.events
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from app_protos.gateway_pb2 import CallRequest, CallResponse
from harness import eventually
from on_the_wire import Http2, dial, grpc_head, grpc_message, read_to_end

APPS = '[apps.one]\napp = "sample:app"\n[apps.small]\napp = "sample:app"\nmax_message = 100_000'
CALL = "/app_supervisor.v1.Gateway/Call"
ECHO = CallRequest(app="one", handler="raw", payload=b"hello").SerializeToString()


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(APPS)


@pytest.fixture
def channel(s):
    with grpc.insecure_channel(s.listeners["grpc"]) as channel:
        yield channel


def gateway(channel):
    return channel.unary_unary(CALL, CallRequest.SerializeToString, CallResponse.FromString)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_requests(s, channel, compression):
    call = gateway(channel)
    for payload in (b"a" * 200, os.urandom(1000) * 3000):
        request = CallRequest(app="one", handler="raw", payload=payload)
        assert call(request, compression=compression).payload == payload
    with pytest.raises(grpc.RpcError, match="larger than max_message"):
        call(CallRequest(app="small", handler="raw", payload=bytes(50 << 20)), compression=compression)
    eventually(lambda: all(app["buffered_bytes"] == 0 for app in s.status()["apps"]))


def test_a_target_of_several_addresses(s):
    with grpc.insecure_channel(f"ipv4:{s.listeners['grpc']},{s.listeners['grpc']}") as channel:
        reply, call = gateway(channel).with_call(CallRequest(app="one", handler="about"))
    assert dict(call.initial_metadata())["call-id"].encode() in reply.payload


@pytest.mark.parametrize(("app", "size", "status"), [("one", 3 << 20, "0"), ("small", 3 << 20, "8")])
def test_a_request_may_name_its_app_last(s, app, size, status):
    fields = [CallRequest(payload=bytes(size)), CallRequest(handler="raw"), CallRequest(app=app)]
    with Http2(s.listeners["grpc"]) as client:
        message = b"".join(field.SerializeToString() for field in fields)
        assert client.answer(client.open(grpc_head(), grpc_message(message)))[0]["grpc-status"] == status


def test_a_message_is_refused_by_its_prefix_before_it_is_sent(s):
    start = grpc_message(app="small", handler="raw", payload=bytes(200))[5:]
    with Http2(s.listeners["grpc"]) as client:
        for first in (start, start.replace(b"small", b"bogus"), bytes(200)):
            fields, _ = client.answer(client.open(grpc_head(), b"\0\xff\xff\xff\xff" + first, end=False))
            assert fields["grpc-status"] == ("5" if b"bogus" in first else "8")


@pytest.mark.parametrize(
    ("head", "body", "status"),
    [
        ({}, grpc_message(ECHO), "0"),
        ({"content_type": "application/grpc+proto", "grpc_timeout": "99999999H"}, grpc_message(ECHO), "0"),
        ({"grpc_encoding": "gzip"}, grpc_message(ECHO), "0"),
        ({"grpc_encoding": "gzip"}, grpc_message(gzip.compress(ECHO), 1), "0"),
        ({}, b"", "12"),
        ({}, grpc_message(ECHO)[:3], "13"),
        ({}, grpc_message(ECHO)[:-1], "13"),
        ({}, grpc_message(b"\xff\xff"), "13"),
        ({}, grpc_message(zlib.compress(ECHO), 1), "13"),
        ({"grpc_encoding": "gzip"}, grpc_message(gzip.compress(ECHO), 2), "13"),
        ({"grpc_encoding": "gzip"}, grpc_message(ECHO, 1), "13"),
        ({"grpc_encoding": "gzip"}, grpc_message(gzip.compress(ECHO)[:-4], 1), "13"),
        ({"grpc_encoding": "deflate"}, grpc_message(zlib.compress(ECHO) + b"x", 1), "13"),
        ({"grpc_encoding": "snappy"}, grpc_message(ECHO, 1), "12"),
        ({"grpc_timeout": "soon"}, grpc_message(ECHO), "13"),
        ({"grpc_timeout": "1n"}, grpc_message(ECHO), "4"),
        ({"large": "x" * 70_000}, grpc_message(ECHO), "8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_call_gets_a_status_and_its_connection_goes_on(s, head, body, status):
    with Http2(s.listeners["grpc"]) as client:
        assert client.answer(client.open(grpc_head(**head), body))[0]["grpc-status"] == status
        assert b"hello" in client.answer(client.open(grpc_head(), grpc_message(ECHO)))[1]


def test_a_request_that_comes_a_byte_at_a_time(s):
    with Http2(s.listeners["grpc"]) as client:
        stream = client.open(grpc_head(), end=False)
        for byte in grpc_message(ECHO):
            client.send(stream, bytes([byte]), end=False)
        assert b"hello" in client.answer(stream)[1]


def test_what_is_not_grpc_gets_an_http_error(s):
    with Http2(s.listeners["grpc"]) as client:
        assert client.answer(client.open(grpc_head(content_type="text/plain")))[0] == {":status": "415"}
    with dial(s.listeners["grpc"], b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n") as client:
        assert b"HTTP" not in read_to_end(client)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(channel, version):
    service = f"grpc.reflection.{version}.ServerReflection"
    codecs = (ServerReflectionRequest.SerializeToString, ServerReflectionResponse.FromString)
    ask = channel.stream_stream(f"/{service}/ServerReflectionInfo", *codecs)
    (listed,) = ask(iter([ServerReflectionRequest(list_services="")]))
    names = [one.name for one in listed.list_services_response.service]
    assert {service, "grpc.health.v1.Health", "app_supervisor.v1.Gateway"} <= set(names)
    *found, unknown = ask(
        ServerReflectionRequest(file_containing_symbol=name) for name in [*names, "no.Such"]
    )
    for name, response in zip(names, found, strict=True):
        file = FileDescriptorProto.FromString(response.file_descriptor_response.file_descriptor_proto[0])
        assert f"{file.package}.{file.service[0].name}" == name
    assert unknown.error_response.error_code == 5


def test_health_lists_and_follows_each_app(s, channel):
    health = health_pb2_grpc.HealthStub(channel)
    watch = health.Watch(health_pb2.HealthCheckRequest(service="small"), timeout=60)
    assert next(watch).status == 1
    s.json("stop", "small")
    assert next(watch).status == 2
    if hasattr(health, "List"):  # the oldest client that we allow has no such method
        listed = health.List(health_pb2.HealthListRequest()).statuses
        assert [listed[name].status for name in ("", "one", "small")] == [1, 1, 2]
    s.json("start", "small")
    assert next(watch).status == 1
    watch.cancel()


def test_a_burst_of_cancellations_harms_no_other_call_on_the_channel(s, channel):
    call = gateway(channel)
    long = call.future(CallRequest(app="small", handler="wait", payload=b'"long"'))
    s.noted("long")
    for _ in range(3000):
        call.future(CallRequest(app="one", handler="forever")).cancel()
    s.open_gate("long")
    assert long.code() is grpc.StatusCode.OK


def test_connections_age_and_no_call_fails(serve):
    s = serve('[apps.one]\napp = "sample:app"', server="max_connection_age = 0.1")
    with s.load("one", callers=3, pause=0):
        long = s.begin("one", "wait", "old")
        for _ in range(8):
            with Http2(s.listeners["grpc"]) as client:
                while not any(isinstance(event, h2.events.ConnectionTerminated) for event in client.events):
                    client.events += client.h2.receive_data(client.socket.recv(1))
        s.open_gate("old")
        assert long.code() is grpc.StatusCode.OK
