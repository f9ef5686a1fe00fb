"""One app's state and figures, as `status`, the metrics and the status page all show them."""

import itertools
from time import monotonic

from app_protos.admin_pb2 import AppStatus, Restart, RouteStatus, WorkerStatus
from app_protos.report_pb2 import PoolFigures
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import WorkerPhase
from app_supervisor.keeping.view import WorkerView
from app_supervisor.reporting.problems import Problem, judge
from app_supervisor.routing.figures import Figures
from app_supervisor.text.units import timestamp


def pools(keeper: Keeper) -> list[PoolFigures]:
    """Sum each pool over the serving workers, plus the others' strands. A pool that is gone shows zeros."""
    figures = keeper.queue.figures
    found = {name: PoolFigures(name=name, wait_seconds=waited) for name, waited in figures.past_waits.items()}
    for one in keeper.view.workers:
        for pool in one.worker.process.report.pools:
            total = found.setdefault(pool.name, PoolFigures(name=pool.name))
            total.stranded += pool.stranded
            total.wait_seconds += pool.wait_seconds
            if one.phase is WorkerPhase.SERVING:
                total.threads += pool.threads
                total.busy += pool.busy
                total.queued += pool.queued
    return list(found.values())


def status(keeper: Keeper, with_routes: bool = False) -> AppStatus:
    return judged_status(keeper, with_routes)[0]


def judged_status(keeper: Keeper, with_routes: bool = False) -> tuple[AppStatus, Problem | None]:
    found = _measure(keeper)
    if with_routes:
        found.routes.extend(_routes(keeper.queue.figures))
    if problem := judge(found, keeper.view, keeper.queue):
        found.problem = problem.sentence(keeper.name)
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


def _measure(keeper: Keeper) -> AppStatus:
    route, view, now = keeper.queue, keeper.view, monotonic()
    recent, seconds = route.figures.last_minute()
    found = AppStatus(
        name=keeper.name,
        state=view.state,
        restarts=route.figures.restarts.total(),
        calls_in_flight=len(route.calls),
        calls_waiting=sum(not call.lane for call in route.calls.values()),
        calls_total=route.figures.calls,
        calls_per_second=recent.calls / seconds,
        error_rate=recent.error_rate,
        latency_p50_seconds=recent.latency(0.5),
        latency_p99_seconds=recent.latency(0.99),
        pools=pools(keeper),
        stranded=view.stranded,
        buffered_bytes=route.buffer.used,
        draining_pids=[worker.pid for worker in view.draining],
        start_error=view.start_error or view.deploy_error,
        workers=[_worker_status(one, now) for one in view.workers],
        shared=view.code.shared if view.code else (),
        code_loaded=timestamp(view.code.loaded_at) if view.code else "",
    )
    found.cpu_seconds = keeper.past_cpu + sum(worker.cpu_seconds for worker in found.workers)
    if serving := [
        shown
        for shown, one in zip(found.workers, view.workers, strict=True)
        if one.phase is WorkerPhase.SERVING
    ]:
        found.pid = serving[0].pid
        found.uptime_seconds = serving[0].uptime_seconds
        found.memory_bytes = sum(worker.memory_bytes for worker in serving)
        found.silent_seconds = max(worker.silent_seconds for worker in serving)
    for one in view.workers:
        reporting = (call for call in one.worker.lane.calls.values() if call.progress and not call.done)
        found.progress.extend(map(one.worker.inspector.describe_call, itertools.islice(reporting, 10)))
    for trial in view.trials:
        found.trials.add(time=timestamp(trial.time), pid=trial.pid, why=trial.why, ending=trial.ending)
    if restart := view.last_restart:
        found.last_restart.CopyFrom(
            Restart(time=timestamp(restart.time), reason=restart.reason, summary=restart.summary.text)
        )
    return found


def _worker_status(one: WorkerView, now: float) -> WorkerStatus:
    worker, process = one.worker, one.worker.process
    is_silent = not worker.stopping and worker.lane.is_late(now)
    return WorkerStatus(
        pid=worker.pid,
        state=one.state,
        uptime_seconds=now - worker.started_at,
        calls_in_flight=sum(not call.done for call in worker.lane.calls.values()),
        stranded=sum(pool.stranded for pool in process.report.pools),
        memory_bytes=process.memory,
        cpu_seconds=process.cpu_total,
        silent_seconds=max(0.001, now - process.slate.beat_due()) if is_silent else 0,
    )
