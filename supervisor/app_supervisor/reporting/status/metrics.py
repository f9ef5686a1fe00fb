"""Prometheus metrics, read from each app's view when they are scraped."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from app_protos.admin_pb2 import AppStatus
from app_protos.transport import turns
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.app_status import judged_status
from app_supervisor.routing.figures import BUCKETS

# A sample's suffix, its labels apart from `app`, and its value.
Samples = Iterable[tuple[str, dict[str, str], float]]
Read = Callable[[View, AppStatus], Samples]

_BOUNDS = [*map(str, map(float, BUCKETS)), "+Inf"]
_SAMPLES_A_TURN = 100  # samples to format before yielding the loop to calls


def _field(name: str) -> Read:
    return lambda _, app: [("", {}, getattr(app, name))]


def _pool_field(name: str, suffix: str = "") -> Read:
    return lambda _, app: [(suffix, {"pool": pool.name}, getattr(pool, name)) for pool in app.pools]


def _calls(view: View, _: AppStatus) -> Samples:
    for handler, tally in list(view.figures.tallies.items()):
        for code, count in list(tally.codes.items()):
            yield "_total", {"handler": handler, "code": code}, count


def _durations(view: View, _: AppStatus) -> Samples:
    for handler, tally in list(view.figures.tallies.items()):
        # Copy, since calls may end while the scrape yields.
        buckets, seconds = list(tally.buckets), tally.seconds
        if count := sum(buckets):
            for bound, below in zip(_BOUNDS, itertools.accumulate(buckets), strict=True):
                yield "_bucket", {"handler": handler, "le": bound}, below
            yield "_count", {"handler": handler}, count
            yield "_sum", {"handler": handler}, seconds


def _slowest(view: View, _: AppStatus) -> Samples:
    for handler, tally in list(view.figures.tallies.items()):
        if any(tally.buckets):
            yield "", {"handler": handler}, tally.latest().slowest


def _restarts(view: View, _: AppStatus) -> Samples:
    return [("_total", {"reason": reason}, count) for reason, count in view.figures.restarts.items()]


def _workers(_: View, app: AppStatus) -> Samples:
    states = [worker.state for worker in app.workers]
    return [("", {"state": state}, states.count(state)) for state in ("serving", "sick", "trial", "draining")]


def _cpu(_: View, app: AppStatus) -> Samples:
    return [("_total", {}, app.cpu_seconds)]


FAMILIES: list[tuple[str, str, str, Read]] = [
    (
        "app_up",
        "gauge",
        "Whether a healthy worker serves, or a call would start one.",
        lambda view, _: [("", {}, view.is_up)],
    ),
    ("calls", "counter", "Calls answered, by outcome.", _calls),
    ("call_duration_seconds", "histogram", "From arrival to the answer, or to its first part.", _durations),
    ("call_slowest_seconds", "gauge", "The slowest call of the last minute.", _slowest),
    ("calls_in_flight", "gauge", "Calls running or waiting.", _field("calls_in_flight")),
    ("calls_waiting", "gauge", "Calls that wait for a worker or a key.", _field("calls_waiting")),
    ("buffered_bytes", "gauge", "Bytes that the front holds.", _field("buffered_bytes")),
    ("restarts", "counter", "Workers replaced, by reason.", _restarts),
    (
        "workers_draining",
        "gauge",
        "Replaced workers not yet gone.",
        lambda _, app: [("", {}, len(app.draining_pids))],
    ),
    ("workers", "gauge", "Workers, by state.", _workers),
    ("cpu_seconds", "counter", "CPU time of workers and their children.", _cpu),
    ("worker_memory_bytes", "gauge", "What counts against max_memory.", _field("memory_bytes")),
    ("loop_silent_seconds", "gauge", "How late the worker's beat is.", _field("silent_seconds")),
    ("offload_threads", "gauge", "A pool's width.", _pool_field("threads")),
    ("offload_busy_threads", "gauge", "Threads at work, strands included.", _pool_field("busy")),
    ("offload_stranded_threads", "gauge", "Threads whose callers gave up.", _pool_field("stranded")),
    ("offload_queued", "gauge", "Offloads that wait for a thread.", _pool_field("queued")),
    (
        "offload_wait_seconds",
        "counter",
        "Time that offloads spent queued.",
        _pool_field("wait_seconds", "_total"),
    ),
]


class _OneMetric(Collector):
    """Lets the library format one metric, or some of its samples, at a time."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> Iterator[Metric]:
        yield self._metric


async def exposition(views: Iterable[View]) -> bytes:
    apps, kinds = [], {}
    for view in views:
        app, problem = judged_status(view)
        apps.append((view, app))
        kinds[app.name] = problem.kind if problem else "none"
        await turns.wait(turns.REPORTS)

    def problems(_: View, app: AppStatus) -> Samples:
        return [("", {"kind": kinds[app.name]}, bool(app.problem))]

    parts = [generate_latest(ProcessCollector(registry=None))]
    for name, kind, about, read in [
        ("app_problem", "gauge", "Whether the app has a problem.", problems),
        *FAMILIES,
    ]:
        metric = Metric(f"supervisor_{name}", about, kind)
        parts.append(heading := generate_latest(_OneMetric(metric)))
        for view, app in apps:
            for suffix, labels, value in read(view, app):
                metric.add_sample(metric.name + suffix, {"app": app.name, **labels}, value)
                if len(metric.samples) > _SAMPLES_A_TURN:
                    parts.append(generate_latest(_OneMetric(metric)).removeprefix(heading))
                    metric.samples = []
                    await turns.wait(turns.REPORTS)
        parts.append(generate_latest(_OneMetric(metric)).removeprefix(heading))
    return b"".join(parts)
