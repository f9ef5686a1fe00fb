"""Many apps and many workers: their rate, their memory, their start, and what they cost when idle."""

import functools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from app_supervisor import Client
from benchmarks import load, stacks
from benchmarks.results import REPEATS, Row, compare


def timed(work: Callable[[], object]) -> float:
    """In milliseconds."""
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def _call_each(stack: stacks.Stack, apps: int) -> None:
    for app in (f"app{number}" for number in range(apps)):
        own = stack.folder / app
        with Client(f"unix:{own}" if own.exists() else f"127.0.0.1:{stack.grpc}") as client:
            load.check(client.call(app, "echo", b"hello") == b"hello", app)


def pss(stack: stacks.Stack) -> float:
    return sum(process.memory_full_info().pss for process in stack.family()) / 1e6


def _percent_of_a_core(stack: stacks.Stack) -> float:
    """From the scheduler's own count. The usual one is in ticks, which a short wake-up slips between."""

    def used() -> dict[Path, int]:
        tasks = (path for one in stack.family() for path in Path(f"/proc/{one.pid}/task").iterdir())
        return {task: int((task / "schedstat").read_text().split()[0]) for task in tasks}

    before, began = used(), time.monotonic()
    time.sleep(10)
    seconds = time.monotonic() - began
    # By task, or one that has exited meanwhile would take all of its past from the total.
    return sum(total - before.get(task, 0) for task, total in used().items()) / 1e7 / seconds


def workers() -> Iterator[Row]:
    def rate(stack: stacks.Stack) -> Callable[[], float]:
        target = load.grpc_target(stack.grpc, "compute", b"hello")
        return lambda: load.run([target], 600, 8).rate

    with stacks.supervisor(settings="workers = 2") as two, stacks.supervisor() as one:
        yield compare("A CPU-bound app on two workers", "calls/s", rate(two), rate(one), "ours, on one", 1.7)


def memory() -> Iterator[Row]:
    def measure(start: Callable[..., AbstractContextManager[stacks.Stack]], heavy: bool) -> float:
        with start(apps=50, heavy=heavy) as stack:
            _call_each(stack, 50)
            time.sleep(2)
            return pss(stack)

    for heavy, note, target in ((False, "bare", 2), (True, "heavy imports", 5)):
        ours, theirs = (
            functools.partial(measure, start, heavy) for start in (stacks.supervisor, stacks.supervisord)
        )
        yield compare(f"PSS of 50 apps, {note}", "MB", ours, theirs, "supervisord, grpc.aio", target, 3)


def start() -> Iterator[Row]:
    def measure(start: Callable[..., AbstractContextManager[stacks.Stack]]) -> float:
        began = time.perf_counter()
        with start(apps=200) as stack:
            seconds = time.perf_counter() - began
            _call_each(stack, 200)
        return seconds

    ours, theirs = (functools.partial(measure, start) for start in (stacks.supervisor, stacks.supervisord))
    yield compare("Start 200 apps", "s", ours, theirs, "supervisord, grpc.aio", 4, 3)


def _at_rest(stack: stacks.Stack, what: str, apps: int) -> Iterator[Row]:
    def status() -> None:
        load.check(len(json.loads(stack.command("status", "--json"))["apps"]) == apps, "status")

    def scrape() -> None:
        load.check((load.fetch(stack.metrics, "GET", "/metrics") or b"").count(b"_app_up{") == apps, "scrape")

    time.sleep(5)
    yield Row(f"{what}: CPU", "% of a core", [_percent_of_a_core(stack) for _ in range(3)])
    yield Row(f"{what}: PSS", "MB", [pss(stack) for _ in range(3)])
    yield Row(f"{what}: `supervisor status`", "ms", [timed(status) for _ in range(REPEATS)])
    yield Row(f"{what}: a scrape", "ms", [timed(scrape) for _ in range(REPEATS)])


def idle() -> Iterator[Row]:
    with stacks.supervisor(apps=200) as stack:
        _call_each(stack, 200)
        yield from _at_rest(stack, "200 idle apps", 200)


def sleeping() -> Iterator[Row]:
    for apps in (200, 2000):
        what, began = f"{apps:,} apps under `idle_timeout`", time.perf_counter()
        with stacks.supervisor(apps=apps, settings="idle_timeout = 1") as stack:
            yield Row(f"{what}: starting each once", "s", [time.perf_counter() - began])
            yield from _at_rest(stack, what, apps)
            wakes = []
            for _ in range(REPEATS):
                wakes.append(timed(lambda: _call_each(stack, 1)))
                time.sleep(2)
            yield Row(f"{what}: a call that wakes one", "ms", wakes)
