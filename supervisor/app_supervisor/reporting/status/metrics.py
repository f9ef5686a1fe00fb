"""Prometheus metrics, read from each app's view when they are scraped."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from app_protos.admin_pb2 import AppStatus
from app_protos.transport import turns
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.app_status import measure
from app_supervisor.reporting.status.problems.diagnosis import diagnose
from app_supervisor.reporting.status.problems.problem import Diagnosis
from app_supervisor.routing.figures import BUCKETS

_BOUNDS = [*map(str, map(float, BUCKETS)), "+Inf"]
_WORKER_STATES = ("serving", "sick", "trial", "canary", "draining")
_SAMPLES_A_TURN = 100  # samples to format before yielding the loop to calls


class _App(NamedTuple):
    view: View
    status: AppStatus
    diagnosis: Diagnosis | None


# A sample's suffix if it is a histogram's, its labels apart from `app`, and its value.
Samples = Iterable[tuple[str, dict[str, str], float]]
Read = Callable[[_App], Samples]


def _field(name: str) -> Read:
    return lambda app: [("", {}, getattr(app.status, name))]


def _pool_field(name: str) -> Read:
    return lambda app: [("", {"pool": pool.name}, getattr(pool, name)) for pool in app.status.pools]


def _job_time(name: str) -> Read:
    return lambda app: [("", {}, getattr(app.view.job, name))] if app.view.release.is_job else []


def _calls(app: _App) -> Samples:
    for handler, tally in list(app.view.figures.tallies.items()):
        for code, count in list(tally.codes.items()):
            yield "", {"handler": handler, "code": code}, count


def _durations(app: _App) -> Samples:
    for handler, tally in list(app.view.figures.tallies.items()):
        # Copy, since calls may end while the scrape yields.
        buckets, seconds = list(tally.buckets), tally.seconds
        if count := sum(buckets):
            for bound, below in zip(_BOUNDS, itertools.accumulate(buckets), strict=True):
                yield "_bucket", {"handler": handler, "le": bound}, below
            yield "_count", {"handler": handler}, count
            yield "_sum", {"handler": handler}, seconds


def _slowest(app: _App) -> Samples:
    for handler, tally in list(app.view.figures.tallies.items()):
        if any(tally.buckets):
            yield "", {"handler": handler}, tally.latest().slowest


def _restarts(app: _App) -> Samples:
    return [("", {"reason": reason}, count) for reason, count in app.view.figures.restarts.items()]


def _workers(app: _App) -> Samples:
    states = [worker.state for worker in app.status.workers]
    return [("", {"state": state}, states.count(state)) for state in _WORKER_STATES]


def _app_problem(app: _App) -> Samples:
    return [("", {"kind": app.diagnosis.first.kind if app.diagnosis else "none"}, bool(app.diagnosis))]


def _problem_since(app: _App) -> Samples:
    return [("", {}, app.diagnosis.since if app.diagnosis else 0)]


def _route_problems(app: _App) -> Samples:
    problems = app.diagnosis.problems if app.diagnosis else ()
    pairs = {(route, one.kind) for one in problems for route in one.routes}
    pairs |= {(route, "none") for route in app.view.figures.tallies.keys() - {route for route, _ in pairs}}
    return [("", {"handler": route, "kind": kind}, kind != "none") for route, kind in sorted(pairs)]


def _is_up(app: _App) -> Samples:
    return [("", {}, app.view.is_up)]


def _draining(app: _App) -> Samples:
    return [("", {}, len(app.status.draining_pids))]


FAMILIES: list[tuple[str, str, str, Read]] = [
    ("app_problem", "gauge", "Whether the app has a problem.", _app_problem),
    ("app_problem_start_timestamp_seconds", "gauge", "When its problem began.", _problem_since),
    ("route_problem", "gauge", "Whether a route fails, is slow or has stalled.", _route_problems),
    ("app_up", "gauge", "Whether a healthy worker serves, or a call would start one.", _is_up),
    ("calls", "counter", "Calls answered, by outcome.", _calls),
    ("call_duration_seconds", "histogram", "From arrival to the answer, or to its first part.", _durations),
    ("call_slowest_seconds", "gauge", "The slowest call of the last minute.", _slowest),
    ("calls_in_flight", "gauge", "Calls running or waiting.", _field("calls_in_flight")),
    ("calls_waiting", "gauge", "Calls that wait for a worker or a key.", _field("calls_waiting")),
    ("buffered_bytes", "gauge", "Bytes that the front holds.", _field("buffered_bytes")),
    ("restarts", "counter", "Workers replaced, by reason.", _restarts),
    ("workers_draining", "gauge", "Replaced workers not yet gone.", _draining),
    ("workers", "gauge", "Workers, by state.", _workers),
    ("job_last_success_timestamp_seconds", "gauge", "When a run last succeeded.", _job_time("last_success")),
    ("job_next_run_timestamp_seconds", "gauge", "When the next run is due.", _job_time("next_run")),
    ("cpu_seconds", "counter", "CPU time of workers and their children.", _field("cpu_seconds")),
    ("worker_memory_bytes", "gauge", "What counts against max_memory.", _field("memory_bytes")),
    ("loop_silent_seconds", "gauge", "How late the worker's beat is.", _field("silent_seconds")),
    ("offload_threads", "gauge", "A pool's width.", _pool_field("threads")),
    ("offload_busy_threads", "gauge", "Threads at work, strands included.", _pool_field("busy")),
    ("offload_stranded_threads", "gauge", "Threads whose callers gave up.", _pool_field("stranded")),
    ("offload_queued", "gauge", "Offloads that wait for a thread.", _pool_field("queued")),
    ("offload_wait_seconds", "counter", "Time that offloads spent queued.", _pool_field("wait_seconds")),
]


class _OneMetric(Collector):
    """Lets the library format one metric, or some of its samples, at a time."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> Iterator[Metric]:
        yield self._metric


async def exposition(views: Iterable[View]) -> bytes:
    apps = []
    for view in views:
        apps.append(_App(view, measure(view), diagnose(view)))
        await turns.wait(turns.REPORTS)
    parts = [generate_latest(ProcessCollector(registry=None))]
    for name, kind, about, read in FAMILIES:
        parts += await _format(Metric(f"supervisor_{name}", about, kind), read, apps)
    return b"".join(parts)


async def _format(metric: Metric, read: Read, apps: list[_App]) -> list[bytes]:
    name = f"{metric.name}_total" if metric.type == "counter" else metric.name
    parts = [heading := generate_latest(_OneMetric(metric))]
    for app in apps:
        for suffix, labels, value in read(app):
            metric.add_sample(name + suffix, {"app": app.view.name, **labels}, value)
            if len(metric.samples) > _SAMPLES_A_TURN:
                parts.append(generate_latest(_OneMetric(metric)).removeprefix(heading))
                metric.samples = []
                await turns.wait(turns.REPORTS)
    return [*parts, generate_latest(_OneMetric(metric)).removeprefix(heading)]
