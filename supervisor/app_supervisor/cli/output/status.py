"""`status`: a table of apps, with notes under it."""

import os
import sys
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from app_protos.admin_pb2 import AppStatus, JobStatus, ListAppsResponse, RouteStatus, WorkerStatus
from app_supervisor.cli.output import ago, table
from app_supervisor.cli.output.deploy_results import canary_table
from app_supervisor.reporting.text import escape, format_pool, last_minute, rate
from app_supervisor.text.units import counted, duration, size

_TRIALS_SHOWN = 3
_COLUMNS = (
    "APP",
    "STATE",
    "PID",
    "UP",
    "CALLS",
    "ERRORS",
    "P50",
    "P99",
    "THREADS",
    "STRANDS",
    "MEMORY",
    "CPU",
    "LOADED",
    "LAST RESTART",
)
_ROUTE_COLUMNS = ("ROUTE", "RATE", "ERRORS", "P50", "P99", "CALLS IN ALL", "ERRORS IN ALL")


def fleet_status(answers: Mapping[str, ListAppsResponse | Exception]) -> str:
    parts = {
        at: escape(str(one)) if isinstance(one, Exception) else _status(one) for at, one in answers.items()
    }
    return "\n\n".join(f"== {at}\n{part}" if len(parts) > 1 else part for at, part in parts.items())


def _status(found: ListAppsResponse) -> str:
    lines = table([_COLUMNS, *map(_row, found.apps)])
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        for index, app in enumerate(found.apps, 1):
            if app.problem:
                lines[index] = f"\x1b[31m{lines[index]}\x1b[0m"
    problems = [escape(f"{app.name}: {app.problem}") for app in found.apps if app.problem]
    notes = [escape(f"{app.name}: {note}") for app in found.apps for note in _notes(app)]
    notes += _sharing(found.apps)
    routes = [_route_row(route) for app in found.apps for route in app.routes]
    listeners = ", ".join(f"{name} {address}" for name, address in sorted(found.listeners.items()))
    addresses = [
        listeners,
        *(f"{app.name} listens on {', '.join(app.listen)}" for app in found.apps if app.listen),
    ]
    slow = [escape(line) for app in found.apps for route in app.routes for line in _slow_places(route)]
    parts = [lines, problems, notes, table([_ROUTE_COLUMNS, *routes]) if routes else [], slow, addresses]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _sharing(apps: Sequence[AppStatus]) -> list[str]:
    """One line for all apps, since a line for each would bury the other notes."""
    users = Counter(library for app in apps for library in app.shared)
    counted = len(apps) > 1
    shown = [
        f"{name} ({count} of {len(apps)} apps)" if counted else name for name, count in sorted(users.items())
    ]
    return [escape(f"shared libraries: {', '.join(shown)}")] if shown else []


def _route_row(route: RouteStatus) -> tuple[str, ...]:
    totals = (str(route.calls_total), str(route.errors_total))
    return (escape(route.name), rate(route.calls_per_second), *last_minute(route), *totals)


def _slow_places(route: RouteStatus) -> list[str]:
    return [
        f"{route.name} was slow, mostly {one.place}: {counted(one.calls, 'call')}, "
        f"{duration(one.mean_seconds)} on average, the last {ago(one.last_time)}"
        for one in route.slow_places
    ]


def _row(app: AppStatus) -> tuple[str, ...]:
    running, last = app.HasField("pid"), app.last_restart
    of_calls = (
        str(app.calls_in_flight),
        *last_minute(app),
        f"{sum(pool.busy for pool in app.pools)}/{sum(pool.threads for pool in app.pools)}",
        str(app.stranded),
    )
    return (
        app.name,
        app.state,
        str(app.pid) if running else "-",
        duration(app.uptime_seconds) if running else "-",
        *(["-"] * len(of_calls) if app.kind in ("command", "job") else of_calls),
        size(app.memory_bytes) if app.memory_bytes else "-",
        duration(app.cpu_seconds) if app.cpu_seconds else "-",
        ago(app.code_loaded) if app.code_loaded else "-",
        f"{last.reason}, {ago(last.time)} ({app.restarts} in all)" if last.reason else "-",
    )


def _notes(app: AppStatus) -> list[str]:
    notes = [f"its loop has been silent for {duration(app.silent_seconds)}"] if app.silent_seconds else []
    notes += [format_pool(pool) for pool in app.pools if pool.busy or pool.queued or pool.stranded]
    notes += [
        f"{call.handler} {call.call_id}, {duration(call.age_seconds)} old: {call.progress[:200]}"
        for call in app.progress
    ]
    if len(app.workers) > 1 or app.draining_pids:
        notes += map(_worker, app.workers)
    if app.HasField("job"):
        notes.append(_job(app.job))
    if app.HasField("canary"):
        notes.append(canary_table(app.canary))
    if app.code_differs and not app.rolled_back:  # its `problem` says so
        notes.append(
            f"the code on disk differs from what it loaded {ago(app.code_loaded)}; `restart` deploys it"
        )
    for trial in app.trials[-_TRIALS_SHOWN:]:
        ending = f"It has ended: {trial.ending}" if trial.ending else "It is under way"
        notes.append(f"a trial began {ago(trial.time)}: {trial.why}. {ending}")
    if app.last_restart.summary:
        notes.append(f"why it was last replaced: {app.last_restart.summary}")
    if app.start_error:
        notes.append(f"its last start failed:\n{textwrap.indent(app.start_error, '    ')}")
    return notes


def _job(job: JobStatus) -> str:
    last = "it has not run yet"
    if job.last_result == "running":
        last = f"it has been running since {job.last_run}"
    elif job.last_run:
        last = f"its last run, at {job.last_run}, {job.last_result} after {duration(job.last_run_seconds)}"
    return f"{last}; the next is at {job.next_run}" if job.next_run else last


def _worker(worker: WorkerStatus) -> str:
    silent = f", silent for {duration(worker.silent_seconds)}" if worker.silent_seconds else ""
    return (
        f"{worker.state} {worker.pid}: up {duration(worker.uptime_seconds)}, {worker.calls_in_flight} calls, "
        f"{worker.stranded} strands, {size(worker.memory_bytes)}, {worker.cpu_seconds:.1f} s of CPU{silent}"
    )
