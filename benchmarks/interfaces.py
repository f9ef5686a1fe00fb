"""What else users call: the Python clients, the command line, offloads and Temporal."""

import asyncio
import functools
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import uvloop
from temporalio import workflow
from temporalio.client import Client as TemporalClient
from temporalio.worker import Worker

from app_supervisor import AsyncClient, Client
from app_worker import App, run_in_thread
from benchmarks import stacks
from benchmarks.calls import GRPC, MIB, SMALL
from benchmarks.load import check
from benchmarks.results import REPEATS, Row, compare
from benchmarks.scale import timed


async def _rate(call: Callable[[], Awaitable[object]], expected: object, callers: int) -> float:
    began = time.perf_counter()

    async def keep_calling() -> int:
        count = 0
        while time.perf_counter() < began + 1:
            check(await call() == expected, "a call")
            count += 1
        return count

    return sum(await asyncio.gather(*(keep_calling() for _ in range(callers)))) / (
        time.perf_counter() - began
    )


def clients() -> Iterator[Row]:
    def plain(port: int, payload: bytes) -> float:
        async def call() -> object:
            return client.call("app0", "echo", payload)

        with Client(f"127.0.0.1:{port}") as client:
            return uvloop.run(_rate(call, payload, 1))

    def many(port: int, payload: bytes) -> float:
        async def measure() -> float:
            async with AsyncClient(f"127.0.0.1:{port}") as client:
                return await _rate(lambda: client.call("app0", "echo", payload), payload, 64)

        return uvloop.run(measure())

    def stream(port: int, count: bytes) -> float:
        with Client(f"127.0.0.1:{port}") as client:
            took = timed(
                lambda: check(list(client.stream("app0", "items", count)) == [SMALL] * int(count), "items")
            )
            return 1000 * int(count) / took

    with stacks.supervisor() as front, stacks.haproxy_grpc() as peer:
        for work, unit, measure, payload in (
            ("`Client`, 100 bytes, one caller", "calls/s", plain, SMALL),
            ("`Client`, 1 MiB, one caller", "calls/s", plain, b"x" * MIB),
            ("`Client`, a stream", "items/s", stream, b"20000"),
            ("`AsyncClient`, 100 bytes, 64 in flight", "calls/s", many, SMALL),
        ):
            ours, theirs = (functools.partial(measure, at.grpc, payload) for at in (front, peer))
            yield compare(work, unit, ours, theirs, GRPC)


def commands() -> Iterator[Row]:
    with stacks.supervisor() as front:

        def run(expected: bytes, *arguments: str) -> None:
            check(expected in front.command(*arguments), arguments[0])

        for expected, *arguments in (
            ("hi", "call", "app0", "echo", "hi"),
            ("ready", "status"),
            ("ready", "restart", "app0"),
        ):
            runs = [timed(functools.partial(run, expected.encode(), *arguments)) for _ in range(REPEATS)]
            yield Row(f"`supervisor {arguments[0]}`, start-up included", "ms", runs)


def offloads() -> Iterator[Row]:
    async def to_thread(callers: int) -> float:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
        return await _rate(lambda: asyncio.to_thread(abs, -1), 1, callers)

    async def mapped(count: int) -> float:
        began, expected = time.perf_counter(), 0
        async for number in pool.map(abs, range(count)):
            check(number == expected, "map")
            expected += 1
        return expected / (time.perf_counter() - began)

    for callers in (1, 64):
        yield compare(
            f"`run_in_thread`, {callers} at once",
            "calls/s",
            lambda n=callers: uvloop.run(_rate(lambda: run_in_thread(abs, -1), 1, n)),  # type: ignore[misc]
            lambda n=callers: uvloop.run(to_thread(n)),  # type: ignore[misc]
            "`asyncio.to_thread`",
            1 / 1.2,
        )
    pool = App().pool("map")
    long, short = (lambda: uvloop.run(mapped(1_000_000))), (lambda: uvloop.run(mapped(340)))
    yield compare("`pool.map`, 1,000,000 items", "items/s", long, short, "ours, 340 items", repeats=3)


@workflow.defn(sandboxed=False)
class FanOut:
    @workflow.run
    async def run(self, queue: str) -> bool:
        timeout = timedelta(seconds=60)
        calls = [
            workflow.execute_activity("echo", SMALL, task_queue=queue, start_to_close_timeout=timeout)
            for _ in range(200)
        ]
        return await asyncio.gather(*calls) == [SMALL] * 200


def temporal() -> Iterator[Row]:
    async def measure(queue: str) -> float:
        client = await TemporalClient.connect(address)
        async with Worker(client, task_queue="flows", workflows=[FanOut]):
            began = time.perf_counter()
            check(
                await client.execute_workflow(FanOut.run, queue, id=uuid.uuid4().hex, task_queue="flows"),
                queue,
            )
            return 200 / (time.perf_counter() - began)

    with stacks.empty() as server:
        address, env = f"127.0.0.1:{server.grpc}", {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        server.start(
            "temporal",
            "server",
            "start-dev",
            "--headless",
            "--ip",
            "127.0.0.1",
            "--port",
            server.grpc,
            env=env,
        )
        server.wait_for(lambda: "Server: " in (server.folder / "log").read_text())
        server.start(sys.executable, "-m", "benchmarks.apps.activities", address, "peer")
        table = f'[temporal]\naddress = "{address}"'
        with (
            stacks.supervisor("activities", server=table, settings='task_queue = "activity"'),
            stacks.supervisor(server=table, settings='task_queue = "handler"'),
        ):

            def rate(queue: str) -> float:
                return asyncio.run(measure(queue))

            for queue, what in (("activity", "Temporal activities"), ("handler", "Handlers as activities")):
                ours, theirs = functools.partial(rate, queue), functools.partial(rate, "peer")
                yield compare(
                    f"{what}, 200 at once", "calls/s", ours, theirs, "temporalio's own worker", 1, 11
                )
