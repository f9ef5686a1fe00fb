"""One app's state and figures, as `status`, the metrics and the status page all show them."""

from app_protos.admin_pb2 import AppStatus, Restart, RouteStatus
from app_protos.report_pb2 import PoolFigures
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.problems import Problem, judge
from app_supervisor.routing.figures import Figures
from app_supervisor.text.units import timestamp


def status(view: View, with_routes: bool = False) -> AppStatus:
    return judged_status(view, with_routes)[0]


def judged_status(view: View, with_routes: bool = False) -> tuple[AppStatus, Problem | None]:
    found = _measure(view)
    if with_routes:
        found.routes.extend(_routes(view.figures))
    if problem := judge(found, view):
        found.problem = problem.sentence(view.name)
    return found, problem


def _routes(figures: Figures) -> list[RouteStatus]:
    """Return each route's figures: first those with the most errors in the last minute, then the slowest."""
    routes = []
    for name, tally in figures.tallies.items():
        if (totals := tally.totals()).calls:
            recent = tally.latest()
            route = RouteStatus(
                name=name,
                calls_total=totals.calls,
                errors_total=totals.errors,
                calls_per_second=recent.calls / figures.minute_seconds,
                error_rate=recent.error_rate,
                latency_p50_seconds=recent.latency(0.5),
                latency_p99_seconds=recent.latency(0.99),
            )
            routes.append(((-recent.errors, -route.latency_p99_seconds, -totals.errors, name), route))
    return [route for _, route in sorted(routes)]


def _measure(view: View) -> AppStatus:
    recent, seconds = view.figures.last_minute()
    found = AppStatus(
        name=view.name,
        state=view.state,
        restarts=view.figures.restarts.total(),
        calls_in_flight=view.calls_in_flight,
        calls_waiting=view.calls_waiting,
        calls_total=view.figures.calls,
        calls_per_second=recent.calls / seconds,
        error_rate=recent.error_rate,
        latency_p50_seconds=recent.latency(0.5),
        latency_p99_seconds=recent.latency(0.99),
        pools=_pools(view),
        stranded=view.stranded,
        buffered_bytes=view.buffered_bytes,
        draining_pids=view.draining_pids,
        start_error=view.start_error or view.deploy_error,
        workers=[one.status() for one in view.workers],
        shared=view.code.shared if view.code else (),
        code_loaded=timestamp(view.code.loaded_at) if view.code else "",
    )
    found.cpu_seconds = view.past_cpu_seconds + sum(worker.cpu_seconds for worker in found.workers)
    if serving := [shown for shown, one in zip(found.workers, view.workers, strict=True) if one.is_serving]:
        found.pid = serving[0].pid
        found.uptime_seconds = serving[0].uptime_seconds
        found.memory_bytes = sum(worker.memory_bytes for worker in serving)
        found.silent_seconds = max(worker.silent_seconds for worker in serving)
    for one in view.workers:
        found.progress.extend(one.progress())
    for trial in view.trials:
        found.trials.add(time=timestamp(trial.time), pid=trial.pid, why=trial.why, ending=trial.ending)
    if restart := view.last_restart:
        found.last_restart.CopyFrom(
            Restart(time=timestamp(restart.time), reason=restart.reason, summary=restart.summary.text)
        )
    return found


def _pools(view: View) -> list[PoolFigures]:
    """Sum each pool over the serving workers, plus the others' strands. A pool that is gone shows zeros."""
    waits = view.figures.past_waits
    found = {name: PoolFigures(name=name, wait_seconds=waited) for name, waited in waits.items()}
    for one in view.workers:
        for pool in one.pools:
            total = found.setdefault(pool.name, PoolFigures(name=pool.name))
            total.stranded += pool.stranded
            total.wait_seconds += pool.wait_seconds
            if one.is_serving:
                total.threads += pool.threads
                total.busy += pool.busy
                total.queued += pool.queued
    return list(found.values())
