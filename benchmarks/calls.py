"""Calls through the doors, beside HAProxy in front of each app's own server."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import uvloop

from benchmarks import stacks
from benchmarks.apps import routes
from benchmarks.load import Target, certificate, check, grpc_target, http_target, run
from benchmarks.results import Row, compare

SMALL, MIB = b"x" * 100, 1 << 20
ORDER, TOTAL = b'{"item":"kettle","count":3,"price":1.5}', b'{"item":"kettle","total":4.5}'
GRPC, HTTP = "HAProxy, grpc.aio", "HAProxy, uvicorn, FastAPI"


def rate(targets: Sequence[Target], in_flight: int = 64, per_call: float = 1) -> Callable[[], float]:
    """A first run warms up, and finds how many calls take about two seconds."""
    calls = in_flight
    while (trial := run(targets, calls, in_flight)).seconds < 0.3:
        calls *= 3
    return lambda: run(targets, max(in_flight, int(2 * trial.rate)), in_flight).rate * per_call


def latency(target: Target) -> Callable[[], float]:
    return lambda: median(run([target], 3000, 1).latencies)


def grpc() -> Iterator[Row]:
    with stacks.supervisor() as front, stacks.haproxy_grpc() as peer:
        ours, theirs = (grpc_target(at.grpc, "echo", SMALL) for at in (front, peer))
        yield compare("gRPC, 100 bytes, 64 in flight", "calls/s", rate([ours]), rate([theirs]), GRPC, 6)
        yield compare("gRPC, one caller's median", "µs", latency(ours), latency(theirs), GRPC, 1.5)
    with (
        certificate() as pem,
        stacks.supervisor(server=f'tls_cert = "{pem}"\ntls_key = "{pem}"') as front,
        stacks.haproxy_grpc(pem=pem) as peer,
    ):
        ours, theirs = (grpc_target(at.grpc, "echo", SMALL, pem=pem) for at in (front, peer))
        yield compare(
            "gRPC with TLS, 100 bytes, 64 in flight", "calls/s", rate([ours]), rate([theirs]), GRPC, 6
        )


def http() -> Iterator[Row]:
    with stacks.supervisor("typed") as front, stacks.haproxy_http() as peer:
        ours = http_target(front.http, "/app0/total", ORDER, TOTAL)
        theirs = http_target(peer.http, "/total", ORDER, TOTAL)
        yield compare("JSON over HTTP, 64 in flight", "calls/s", rate([ours]), rate([theirs]), HTTP, 4)
        yield compare("JSON over HTTP, one caller's median", "µs", latency(ours), latency(theirs), HTTP, 1)


def spread() -> Iterator[Row]:
    apps = [f"app{number}" for number in range(20)]
    with stacks.supervisor(apps=20) as front, stacks.haproxy_grpc(20) as peer:
        ours, theirs = (
            [grpc_target(at.grpc, "echo", SMALL, app=app) for app in apps] for at in (front, peer)
        )
        yield compare(
            "gRPC, 20 apps, 3 in flight to each", "calls/s", rate(ours, 60), rate(theirs, 60), GRPC, 2.5
        )
    with stacks.supervisor("typed", 20) as front, stacks.haproxy_http(20) as peer:
        ours = [http_target(front.http, f"/{app}/total", ORDER, TOTAL, app) for app in apps]
        theirs = [http_target(peer.http, "/total", ORDER, TOTAL, app) for app in apps]
        work = "JSON over HTTP, 20 apps, 3 in flight to each"
        yield compare(work, "calls/s", rate(ours, 60), rate(theirs, 60), HTTP, 2.5)


def large() -> Iterator[Row]:
    with stacks.supervisor() as front, stacks.haproxy_grpc() as peer:
        for size, in_flight in ((1, 4), (32, 2)):
            ours, theirs = (
                rate([grpc_target(at.grpc, "echo", b"x" * size * MIB)], in_flight) for at in (front, peer)
            )
            yield compare(
                f"gRPC, {size} MiB each way, {in_flight} in flight", "calls/s", ours, theirs, GRPC, 1
            )
        theirs = rate([grpc_target(peer.grpc, "items", b"100000", 100_000)], 1, 100_000)
        for handler, note, target in (("items", "", 4), ("plain_items", ", plain `def`", 0)):
            ours = rate([grpc_target(front.grpc, handler, b"100000", 100_000)], 1, 100_000)
            yield compare(f"gRPC, a stream of 100,000 items{note}", "items/s", ours, theirs, GRPC, target, 3)


def blocking() -> Iterator[Row]:
    with stacks.supervisor() as front, stacks.haproxy_grpc(threads=8) as peer:
        ours, theirs = (rate([grpc_target(at.grpc, "block", SMALL)]) for at in (front, peer))
        work = "A plain `def` that blocks 10 ms, 8 threads"
        yield compare(work, "calls/s", ours, theirs, "HAProxy, grpcio's threaded server", 1)


def asgi() -> Iterator[Row]:
    """Routed by its host, so that the app has no prefix to strip under either."""
    with (
        stacks.supervisor("routes", settings='hosts = ["127.0.0.1"]') as front,
        stacks.haproxy_http() as peer,
    ):
        for work, path, body, reply, in_flight in (
            ("small JSON", "/total", ORDER, TOTAL, 64),
            ("1 MiB each way", "/echo", b"x" * MIB, b"x" * MIB, 4),
        ):
            ours, theirs = (
                rate([http_target(at.http, path, body, reply)], in_flight) for at in (front, peer)
            )
            yield compare(
                f"A FastAPI app, {work}, {in_flight} in flight", "calls/s", ours, theirs, HTTP, 1.05
            )
        work = "CPU added to a FastAPI call, beyond FastAPI's own"
        yield compare(work, "µs", _added_cpu(front), _added_cpu(peer), "HAProxy, uvicorn")
    apps = [f"app{number}" for number in range(20)]
    with stacks.supervisor("routes", 20) as front, stacks.haproxy_http(20) as peer:
        ours = rate([http_target(front.http, f"/{app}/total", ORDER, TOTAL, app) for app in apps], 60)
        theirs = rate([http_target(peer.http, "/total", ORDER, TOTAL, app) for app in apps], 60)
        yield compare("20 FastAPI apps, 3 in flight to each", "calls/s", ours, theirs, HTTP, 0.95)


def _added_cpu(stack: stacks.Stack, calls: int = 10_000) -> Callable[[], float]:
    """All that the stack's processes use for a call, less what the same call takes with no server at all."""
    target = http_target(stack.http, "/total", ORDER, TOTAL)

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in stack.family())

    def measure() -> float:
        before = used()
        run([target], calls, 64)
        return 1e6 * (used() - before - uvloop.run(_call_directly(calls))) / calls

    return measure


async def _call_directly(calls: int) -> float:
    """The CPU seconds that FastAPI itself takes."""
    head = [(b"host", b"127.0.0.1"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/total", "query_string": b"", "headers": head}

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": ORDER}

    async def send(message: Mapping[str, Any]) -> None:
        check(message.get("body", TOTAL) == TOTAL, "FastAPI alone")

    began = time.thread_time()
    for _ in range(calls):
        await routes.app(dict(scope), receive, send)
    return time.thread_time() - began


def crowd() -> Iterator[Row]:
    """Whether a call costs more among many."""
    with stacks.supervisor(settings="max_calls = 20000") as front:
        target = [grpc_target(front.grpc, "echo", SMALL)]
        yield compare(
            "gRPC, 10,000 in flight",
            "calls/s",
            lambda: run(target, 100_000, 10_048).rate,
            lambda: run(target, 100_000, 1024).rate,
            "ours, 1,000 in flight",
            repeats=3,
        )
