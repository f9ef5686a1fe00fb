"""One app's state and figures, as `status`, the metrics and the status page all show them."""

import itertools
from time import monotonic

from app_protos.admin_pb2 import AppStatus, Restart
from app_protos.report_pb2 import PoolFigures
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.units import timestamp


def stranded(keeper: Keeper) -> int:
    return sum(pool.stranded for generation in keeper.generations for pool in generation.worker.report.pools)


def pools(keeper: Keeper) -> list[PoolFigures]:
    """The serving worker's, with the strands of those that drain. A pool that is gone shows zeros."""
    figures = keeper.route.figures
    found = {name: PoolFigures(name=name, wait_seconds=waited) for name, waited in figures.past_waits.items()}
    for generation in keeper.generations:
        for pool in generation.worker.report.pools:
            total = found.setdefault(pool.name, PoolFigures(name=pool.name))
            total.stranded += pool.stranded
            total.wait_seconds += pool.wait_seconds
            if generation is keeper.serving:
                total.threads, total.busy, total.queued = pool.threads, pool.busy, pool.queued
    return list(found.values())


def status(keeper: Keeper) -> AppStatus:
    route, serving, now = keeper.route, keeper.serving, monotonic()
    recent, seconds = route.figures.last_minute()
    found = AppStatus(
        name=keeper.name,
        state=keeper.state,
        restarts=route.figures.restarts.total(),
        calls_in_flight=len(route.calls),
        calls_waiting=sum(not call.lane for call in route.calls.values()),
        calls_total=route.figures.calls,
        calls_per_second=recent.calls / seconds,
        error_rate=recent.errors / (recent.calls or 1),
        latency_p50_seconds=recent.latency(0.5),
        latency_p99_seconds=recent.latency(0.99),
        pools=pools(keeper),
        stranded=stranded(keeper),
        buffered_bytes=route.buffer.used,
        draining_pids=[generation.worker.pid for generation in keeper.draining],
        start_error=keeper.start_error,
    )
    if serving:
        found.pid = serving.worker.pid
        found.uptime_seconds = now - serving.started_at
        found.memory_bytes = serving.worker.memory
        found.silent_seconds = now - serving.worker.slate.beat_due() if serving.lane.is_late(now) else 0
    for generation in keeper.generations:
        reporting = (call for call in generation.lane.calls.values() if call.progress and not call.done)
        found.progress.extend(map(generation.describe_call, itertools.islice(reporting, 10)))
    if restart := keeper.last_restart:
        summary = restart.replaced.summary if restart.replaced else ""
        found.last_restart.CopyFrom(
            Restart(time=timestamp(restart.time), reason=restart.reason, summary=summary)
        )
    return found
