"""Calls through each door."""

import asyncio
import base64
import json
import os
import socket

import grpc
import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from app_protos.gateway_pb2 import CallRequest, CallResponse
from app_supervisor import AsyncClient, CallError
from harness import background, eventually, failure

APPS = """
[apps.one]
app = "sample:app"
[apps.small]
app = "sample:app"
max_message = 1000
max_calls = 3
timeout = 0.3
timeouts = { wait_again = 0.2 }
[apps.tight]
app = "sample:app"
max_buffered = "1MiB"
[apps.broken]
app = "no_such_module:app"
"""


@pytest.fixture(scope="module")
def s(serve_for_module):
    return serve_for_module(APPS)


@pytest.fixture
def channel(s):
    with grpc.insecure_channel(s.listeners["grpc"]) as channel:
        yield channel


def stock(channel, method="Call"):
    kind = channel.unary_unary if method == "Call" else channel.unary_stream
    return kind(
        f"/app_supervisor.v1.Gateway/{method}", CallRequest.SerializeToString, CallResponse.FromString
    )


def test_annotations_choose_the_encoding(s):
    assert s.call("one", "echo", {"a": ["é", None]}) == {"a": ["é", None]}
    assert s.call("one", "plain_echo", [1]) == [1]
    assert s.call("one", "older", {"name": "Ann", "age": 3}) == {"name": "Ann", "age": 4}
    assert s.call("one", "raw", b"\xff\0") == b"\xff\0"
    assert s.call("one", "raw", b"") == b""
    assert s.call("one", "tick", Timestamp(seconds=1), response_type=Timestamp).seconds == 2


def test_http_gives_the_reply_as_the_body(s):
    response = s.http.post("/one/older", json={"name": "Ann", "age": 3})
    assert (response.json(), response.headers["content-type"]) == (
        {"name": "Ann", "age": 4},
        "application/json",
    )
    assert s.http.post("/one/raw", content=b"\xff\0").content == b"\xff\0"
    assert s.http.post("/one/pid").json() == s.app("one")["pid"]
    assert s.http.post("/one/echo", content=iter([b"[1,", b"2]"])).json() == [1, 2]
    assert s.http.post("/one/echo", content=b"\xef\xbb\xbf[1]\r\n").json() == [1]
    assert s.http.get("/one/echo").status_code == 405


def test_large_payloads_cross_whole(s):
    payload = os.urandom(20 << 20)
    assert s.call("one", "raw", payload) == payload
    assert s.http.post("/one/raw", content=payload).content == payload
    sizes = [0, 3 << 20, 5, 2 << 20, 2 << 20, 0]
    assert [len(item) for item in s.stream("one", "chunks", sizes)] == sizes
    eventually(lambda: s.app("one")["buffered_bytes"] == 0)


def test_replies_larger_than_the_buffer_take_turns(s):
    calls = [background(s.call, "tight", "sized", 3 << 20) for _ in range(3)]
    for call in calls:
        assert (call.exception() and call.exception().reason == "overloaded") or len(call.result()) == 3 << 20
    assert any(not call.exception() for call in calls)


def test_context_has_the_call(s):
    about = s.call("one", "about", timeout=500, metadata={"Tenant": "acme", "raw-bin": b"\xff"})
    assert (about["app"], about["handler"], about["state"]) == ("one", "about", {"greeting": "hello"})
    assert about["metadata"].items() >= {"tenant": "acme", "raw-bin": "ff"}.items()
    repeated = [("raw-bin", "AQ"), ("raw-bin", "Ag==,Aw")]
    assert s.http.post("/one/about", headers=repeated).json()["metadata"]["raw-bin"] == b"\1, \2, \3".hex()
    assert 400 < about["remaining"] <= 500
    assert about["in_thread"][0] == about["call_id"]
    assert about["in_thread"][1].startswith("one-default")
    about = s.http.post("/one/about", headers=[("X-A", "1"), ("X-A", "2"), ("Call-Timeout", "500")]).json()
    assert about["metadata"]["x-a"] == "1, 2"
    assert 400 < about["remaining"] <= 500
    assert s.call("one", "about")["remaining"] <= 60


@pytest.mark.parametrize("handler", ["count", "plain_count"])
def test_streams_arrive_in_order(s, handler):
    assert list(s.stream("one", handler, 30_000)) == list(range(30_000))
    assert list(s.stream("one", handler, 0)) == []
    lines = s.http.post(f"/one/{handler}", json=30_000).text.splitlines()
    assert [json.loads(line) for line in lines] == [{"result": number} for number in range(30_000)]


def test_a_stream_ends_with_its_error(s):
    items = s.stream("one", "one_then_fail")
    assert next(items) == 1
    assert failure(next, items).code == "OUT_OF_RANGE"
    first, last = map(json.loads, s.http.post("/one/one_then_fail").text.splitlines())
    assert (first, last["error"]["reason"], last["error"]["message"]) == (
        {"result": 1},
        "app_error",
        "no more",
    )
    assert base64.b64decode(s.http.post("/one/chunks", json=[2]).json()["result"]) == b"xx"


def test_the_wrong_rpc_for_a_handler(s):
    assert list(s.stream("one", "echo", 1)) == [1]
    assert failure(s.call, "one", "count", 1).reason == "invalid_request"


@pytest.mark.parametrize(
    ("app", "handler", "payload", "reason", "code", "status", "retryable"),
    [
        ("nope", "echo", b"1", "unknown_app", "NOT_FOUND", 404, False),
        ("one", "nope", b"1", "unknown_handler", "NOT_FOUND", 404, False),
        ("one", "", b"1", "unknown_handler", "NOT_FOUND", 404, False),
        ("one", "older", b'{"name": "s3cret"}', "invalid_request", "INVALID_ARGUMENT", 400, False),
        ("one", "older", b'{"s3cret', "invalid_request", "INVALID_ARGUMENT", 400, False),
        ("one", "echo", b"[" * 100_000, "invalid_request", "INVALID_ARGUMENT", 400, False),
        ("one", "tick", b"\xff", "invalid_request", "INVALID_ARGUMENT", 400, False),
        ("one", "pid", b"1", "invalid_request", "INVALID_ARGUMENT", 400, False),
        ("small", "raw", b"x" * 1001, "too_large", "RESOURCE_EXHAUSTED", 413, False),
        ("small", "raw", b"x" * 5_000_000, "too_large", "RESOURCE_EXHAUSTED", 413, False),
        ("tight", "raw", b"x" * 2_000_000, "overloaded", "RESOURCE_EXHAUSTED", 429, True),
        ("one", "sized", b"67108865", "handler_error", "INTERNAL", 500, False),
        ("broken", "echo", b"1", "app_unavailable", "UNAVAILABLE", 503, True),
        ("one", "brief", b"", "deadline_exceeded", "DEADLINE_EXCEEDED", 504, False),
        ("small", "wait_again", b'"x"', "deadline_exceeded", "DEADLINE_EXCEEDED", 504, True),
        (
            "one",
            "refuse",
            b'{"message":"m","code":"not_found","retryable":true}',
            "app_error",
            "NOT_FOUND",
            404,
            True,
        ),
        (
            "one",
            "refuse",
            b'{"message":"%s"}' % ("é%" * 50_000).encode(),
            "app_error",
            "FAILED_PRECONDITION",
            400,
            False,
        ),
        ("one", "fail", b"100000", "handler_error", "INTERNAL", 500, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_follow_the_table(s, channel, app, handler, payload, reason, code, status, retryable):
    with pytest.raises(grpc.RpcError) as raised:
        stock(channel)(CallRequest(app=app, handler=handler, payload=payload))
    info = error_details_pb2.ErrorInfo()
    status_pb2.Status.FromString(dict(raised.value.trailing_metadata())["grpc-status-details-bin"]).details[
        0
    ].Unpack(info)
    assert (raised.value.code().name, info.reason, info.metadata["retryable"]) == (
        code,
        reason,
        str(retryable).lower(),
    )
    assert info.metadata["call_id"]
    response = s.http.post(f"/{app}/{handler}", content=payload)
    error = response.json()
    assert (response.status_code, error["reason"], error["retryable"]) == (status, reason, retryable)
    assert set(error) == {"reason", "message", "retryable", "call_id"}
    assert "s3cret" not in error["message"]
    assert all(app["restarts"] == 0 for app in s.status()["apps"])


def test_a_payload_at_the_limit_passes(s):
    assert s.call("small", "raw", b"x" * 1000, timeout=30) == b"x" * 1000
    assert s.http.post("/small/raw", content=b"x" * 1000, headers={"Call-Timeout": "30"}).status_code == 200
    assert s.http.post("/small/raw", content=iter([b"x" * 600] * 2)).status_code == 413


def test_an_exceptions_text_goes_only_to_the_log(s):
    error = failure(s.call, "one", "fail", 1)
    assert "ValueError" in error.message
    assert error.call_id in error.message
    assert "postgres" not in error.message
    eventually(lambda: f"call={error.call_id}| ValueError: postgres://ann:***@db/x" in s.log())
    assert "hunter2" not in s.log()


def test_a_deadline_names_its_limit(s, channel):
    assert "caller's timeout" in failure(s.call, "one", "forever", timeout=0.1).message
    assert "caller's timeout" in failure(s.call, "one", "brief", timeout=0.1).message
    assert "handler's timeout" in failure(s.call, "one", "brief", timeout=30).message
    assert "default timeout" in failure(s.call, "small", "forever").message
    assert "`timeouts`" in failure(s.call, "small", "wait_again", "never").message
    for bad in ("soon", "0", "-1", "nan", "inf"):
        assert s.http.post("/one/pid", headers={"Call-Timeout": bad}).status_code == 400
    about = json.loads(stock(channel)(CallRequest(app="one", handler="about"), timeout=500).payload)
    assert 400 < about["remaining"] < 510


def test_the_default_timeout_covers_only_a_streams_first_item(s):
    items = s.stream("small", "one_then_wait", "patient")
    first = next(items)
    bounded = s.stream("small", "one_then_wait", "patient", timeout=1)
    assert failure(list, bounded).reason == "deadline_exceeded"
    s.open_gate("patient")
    assert list(items) == [first]


def test_cancellation_reaches_the_handler(s, channel):
    call = stock(channel).future(CallRequest(app="one", handler="wait", payload=b'"a"'))
    s.noted("a")
    call.cancel()
    s.noted("a.cancelled")
    host, port = s.listeners["http"].split(":")
    with socket.create_connection((host, port)) as client:
        client.sendall(b'POST /one/wait HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3\r\n\r\n"b"')
        s.noted("b")
    s.noted("b.cancelled")


def test_max_calls_refuses_at_once(s):
    calls = [background(s.call, "small", "wait", "full", timeout=60) for _ in range(3)]
    s.noted("full", 3)
    assert failure(s.call, "small", "pid").reason == "overloaded"
    assert s.http.post("/small/pid").status_code == 429
    s.open_gate("full")
    assert len({call.result() for call in calls}) == 1


def test_a_flood_of_refusals_is_answered_in_full(s, channel):
    flood = [stock(channel).future(CallRequest(app="broken", handler="pid")) for _ in range(3000)]
    for call in flood[::10]:
        call.cancel()
    assert {call.code() for call in flood if not call.cancelled()} == {grpc.StatusCode.UNAVAILABLE}
    assert s.http.post("/broken/pid").status_code == 503


@pytest.mark.long
def test_a_slow_reader_holds_back_only_its_own_stream(s):
    closed = len(s.notes("endless"))
    front = s.front
    before = front.memory_info().rss
    unread = s.stream("one", "endless")
    next(unread)
    with s.http.stream("POST", "/one/endless"):
        for _ in range(20):
            assert list(s.stream("one", "count", 2000))[-1] == 1999
        assert s.app("one")["buffered_bytes"] < 5 << 20
        assert front.memory_info().rss - before < 100 << 20
    unread.close()
    s.noted("endless", closed + 2)
    eventually(lambda: s.app("one")["buffered_bytes"] == s.app("one")["calls_in_flight"] == 0)


def test_the_async_client(s):
    async def use():
        async with AsyncClient(s.listeners["grpc"]) as client:
            assert await asyncio.gather(*(client.call("one", "echo", n) for n in range(200))) == list(
                range(200)
            )
            assert [item async for item in client.stream("one", "count", 3)] == [0, 1, 2]
            with pytest.raises(CallError, match="no handler"):
                await client.call("one", "nope")
            call = asyncio.create_task(client.call("one", "wait", "c"))
            await asyncio.to_thread(s.noted, "c")
            call.cancel()
            await asyncio.to_thread(s.noted, "c.cancelled")

    asyncio.run(use())


def test_health_and_reflection(s, channel):
    health = health_pb2_grpc.HealthStub(channel)
    states = {
        name: health.Check(health_pb2.HealthCheckRequest(service=name)).status
        for name in ("", "one", "broken")
    }
    assert states == {"": 1, "one": 1, "broken": 2}
    with pytest.raises(grpc.RpcError) as raised:
        health.Check(health_pb2.HealthCheckRequest(service="nope"))
    assert raised.value.code() is grpc.StatusCode.NOT_FOUND
    watch = health.Watch(health_pb2.HealthCheckRequest(service="one"))
    assert next(watch).status == 1
    watch.cancel()
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "app_supervisor.v1.Gateway" in database.get_services()
    assert "app_supervisor.v1.Admin" not in database.get_services()
    assert database.FindFileContainingSymbol("app_supervisor.v1.Gateway").name == "app_protos/gateway.proto"
    with pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/app_supervisor.v1.Admin/ListApps")(b"")
    assert raised.value.code() is grpc.StatusCode.UNIMPLEMENTED


def test_oversized_headers_are_refused(s):
    assert s.http.post("/one/pid", headers={"X-Big": "x" * 70_000}).status_code in (400, 413)
    host, port = s.listeners["http"].split(":")
    with socket.create_connection((host, port), timeout=30) as client, pytest.raises(ConnectionError):
        client.sendall(b"POST /one/pid HTTP/1.1\r\nX: " + b"x" * 50_000_000)


def test_one_shared_connection_keeps_apps_apart(s, channel):
    """Hung calls at max_calls, 900 deadlines that expire together, and an unread stream."""
    call = stock(channel)
    hung = [call.future(CallRequest(app="tight", handler="forever")) for _ in range(1024)]
    eventually(lambda: s.app("tight")["calls_in_flight"] == 1024)
    unread = stock(channel, "Stream")(CallRequest(app="one", handler="endless"))
    expiring = [call.future(CallRequest(app="one", handler="forever"), timeout=1.5) for _ in range(900)]
    while not all(one.done() for one in expiring):
        assert call(CallRequest(app="small", handler="echo", payload=b"1"), timeout=30).payload == b"1"
    assert {one.code() for one in expiring} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    assert not any(one.done() for one in hung)
    for one in [unread, *hung]:
        one.cancel()
    gauges = ("calls_in_flight", "calls_waiting", "buffered_bytes", "offload_queued", "offload_busy_threads")
    eventually(lambda: all(s.metric(f"supervisor_{gauge}") == 0 for gauge in gauges))
    assert s.json("stacks", "tight")["calls"] == []


def test_a_request_that_is_not_protobuf_fails_alone(s, channel):
    with pytest.raises(grpc.RpcError):
        channel.unary_unary("/app_supervisor.v1.Gateway/Call")(b"\xff\xff\xff", timeout=30)
    assert stock(channel)(CallRequest(app="one", handler="echo", payload=b"1")).payload == b"1"
