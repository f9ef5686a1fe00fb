"""One app's state and figures, as `status`, the metrics and the status page all show them."""

import time

from app_protos.admin_pb2 import AppStatus, JobStatus, Restart, RouteStatus, SlowPlace
from app_protos.report_pb2 import PoolFigures
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.problems.diagnosis import diagnose
from app_supervisor.reporting.status.problems.problem import Diagnosis
from app_supervisor.routing.figures import Figures, Tally
from app_supervisor.text.units import timestamp


def status(view: View, with_routes: bool = False) -> AppStatus:
    """For admins."""
    found, diagnosis = measure(view), diagnose(view)
    if diagnosis:
        found.problem, found.problem_since = diagnosis.sentence(view.name), timestamp(diagnosis.since)
    if with_routes:
        found.routes.extend(routes(view, diagnosis, for_admin=True))
    if view.running_canary:
        found.canary.CopyFrom(view.running_canary.status(for_admin=True))
    return found


def routes(view: View, diagnosis: Diagnosis | None, for_admin: bool) -> list[RouteStatus]:
    """Each route that has been called, the worst first: by problem, then latest errors, then latency."""
    figures, in_flight, found = view.figures, view.calls_by_route, []
    for name in filter(None, figures.tallies.keys() | in_flight.keys()):
        route = _route(name, figures.tallies.get(name) or Tally(), figures)
        if diagnosis and (own := diagnosis.of_route(name)):
            route.problem, route.problem_since = own.words(for_admin), timestamp(own.since)
        if route.calls_total or in_flight[name] or route.problem:
            found.append(route)
    return sorted(found, key=_rank)


def _rank(route: RouteStatus) -> tuple[bool, float, float, int, str]:
    errors = route.error_rate * route.calls_per_second
    return not route.problem, -errors, -route.latency_p99_seconds, -route.errors_total, route.name


def _route(name: str, tally: Tally, figures: Figures) -> RouteStatus:
    totals, recent = tally.totals(), tally.latest()
    places = [
        SlowPlace(
            place=one.where,
            calls=one.calls,
            mean_seconds=one.seconds / one.calls,
            last_time=timestamp(one.last_at),
            last_call_id=one.last_call_id,
        )
        for one in tally.slow_places
    ]
    return RouteStatus(
        name=name,
        calls_total=totals.calls,
        errors_total=totals.errors,
        calls_per_second=recent.calls / figures.minute_seconds,
        error_rate=recent.error_rate,
        latency_p50_seconds=recent.latency(0.5),
        latency_p99_seconds=recent.latency(0.99),
        slow_places=places,
    )


def _job(view: View) -> JobStatus:
    job = view.job
    found = JobStatus(
        schedule=view.settings.schedule,
        timezone=view.settings.timezone,
        next_run=timestamp(job.next_run) if job.next_run else "",
        last_success=timestamp(job.last_success) if job.last_success else "",
    )
    if run := job.last_run:
        found.last_run, found.last_result = timestamp(run.began), run.result
        found.last_run_seconds = (run.ended or time.time()) - run.began
    return found


def measure(view: View) -> AppStatus:
    """The app's figures, without its problem, routes and canary."""
    recent, seconds = view.figures.last_minute()
    found = AppStatus(
        name=view.name,
        state=view.state,
        kind=view.settings.kind,
        part_of=view.settings.part_of,
        job=_job(view) if view.release.is_job else None,
        rolled_back=view.rolled_back,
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
        progress=[call for one in view.workers for call in one.progress()],
        trials=view.trials,
        shared=view.code.shared if view.code else (),
        code_loaded=timestamp(view.code.loaded_at) if view.code else "",
    )
    found.cpu_seconds = view.past_cpu_seconds + sum(worker.cpu_seconds for worker in found.workers)
    if serving := [shown for shown, one in zip(found.workers, view.workers, strict=True) if one.is_serving]:
        found.pid = serving[0].pid
        found.uptime_seconds = serving[0].uptime_seconds
        found.memory_bytes = sum(worker.memory_bytes for worker in serving)
        found.silent_seconds = max(worker.silent_seconds for worker in serving)
    if restart := view.history.last_restart:
        found.last_restart.CopyFrom(
            Restart(time=timestamp(restart.time), reason=restart.reason, summary=restart.detail)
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
