"""One FastAPI app under other shapes of traffic."""

import asyncio
import functools
import time
from collections.abc import Iterator

import uvloop
from websockets.asyncio.client import connect

from benchmarks import stacks
from benchmarks.calls import HTTP, ORDER, TOTAL, rate
from benchmarks.load import check, http_target
from benchmarks.results import Row, compare

_BROWSER = [
    "accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "accept-language: en-GB,en;q=0.9",
    "accept-encoding: gzip, deflate, br, zstd",
    "cache-control: max-age=0",
    f"cookie: session={'x' * 400}",
    "sec-fetch-dest: document",
    "sec-fetch-mode: navigate",
    "sec-fetch-site: none",
    "x-forwarded-for: 203.0.113.7",
    "x-forwarded-proto: https",
]
# What it is, its path, its reply, how many are in flight, more headers, and its target or 0.
_SHAPES: list[tuple[str, str, bytes, int, list[str], float]] = [
    ("a browser's headers", "/total", TOTAL, 64, _BROWSER, 0),
    ("small JSON", "/total", TOTAL, 1, [], 0),
    ("small JSON", "/total", TOTAL, 640, [], 0),
    ("a new connection for each call", "/total", TOTAL, 64, ["connection: close"], 0.95),
    ("a plain `def` route", "/plain", b"1", 64, [], 0),
    ("a reply of 100 kB", "/bytes/100000", b"x" * 100_000, 64, [], 0.95),
    ("a reply of 10 MB", "/bytes/10000000", b"x" * 10_000_000, 4, [], 0.95),
    ("a stream of 100 events", "/events", b"data: hello\n\n" * 100, 16, [], 0),
]


def shapes() -> Iterator[Row]:
    with (
        stacks.supervisor("routes", settings='hosts = ["127.0.0.1"]') as front,
        stacks.haproxy_http() as peer,
    ):
        for work, path, reply, in_flight, headers, least in _SHAPES:
            targets = [http_target(at.http, path, ORDER, reply) for at in (front, peer)]
            for target in targets:
                target.options.extend(f"-H{header}" for header in headers)
            ours, theirs = (rate([target], in_flight) for target in targets)
            work = f"FastAPI, {work}, {in_flight} in flight"
            yield compare(work, "calls/s", ours, theirs, HTTP, least, repeats=3)
        ours, theirs = (functools.partial(_echoes_a_second, at.http) for at in (front, peer))
        yield compare("FastAPI, echoes on 16 WebSockets", "messages/s", ours, theirs, HTTP, 0.95, repeats=3)


def _echoes_a_second(port: int, sockets: int = 16, each: int = 1000) -> float:
    async def talk() -> None:
        async with connect(f"ws://127.0.0.1:{port}/socket", proxy=None) as websocket:
            for _ in range(each):
                await websocket.send("hello")
                check(await websocket.recv() == "hello", "an echo")

    async def measure() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(talk() for _ in range(sockets)))
        return sockets * each / (time.perf_counter() - began)

    return uvloop.run(measure())
