"""What the commands print for people."""

import json
import os
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from app_protos.admin_pb2 import AppStatus, ListAppsResponse, ReloadResponse, RouteStatus, WorkerStatus
from app_protos.gateway_pb2 import Encoding
from app_protos.report_pb2 import Incident, Manifest
from app_supervisor.reporting.plain import plain
from app_supervisor.reporting.text import escape, format_evidence, format_pool, last_minute, rate
from app_supervisor.text.units import duration, size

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
    lines = _table([_COLUMNS, *map(_row, found.apps)])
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
    parts = [lines, problems, notes, _table([_ROUTE_COLUMNS, *routes]) if routes else [], addresses]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _sharing(apps: Sequence[AppStatus]) -> list[str]:
    """One line for all apps, since a line for each would bury the other notes."""
    users = Counter(library for app in apps for library in app.shared)
    counted = len(apps) > 1
    shown = [
        f"{name} ({count} of {len(apps)} apps)" if counted else name for name, count in sorted(users.items())
    ]
    return [escape(f"shared libraries: {', '.join(shown)}")] if shown else []


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _route_row(route: RouteStatus) -> tuple[str, ...]:
    totals = (str(route.calls_total), str(route.errors_total))
    return (escape(route.name), rate(route.calls_per_second), *last_minute(route), *totals)


def _row(app: AppStatus) -> tuple[str, ...]:
    running, last = app.HasField("pid"), app.last_restart
    return (
        app.name,
        app.state,
        str(app.pid) if running else "-",
        duration(app.uptime_seconds) if running else "-",
        str(app.calls_in_flight),
        *last_minute(app),
        f"{sum(pool.busy for pool in app.pools)}/{sum(pool.threads for pool in app.pools)}",
        str(app.stranded),
        size(app.memory_bytes) if app.memory_bytes else "-",
        duration(app.cpu_seconds) if app.cpu_seconds else "-",
        _ago(app.code_loaded) if app.code_loaded else "-",
        f"{last.reason}, {_ago(last.time)} ({app.restarts} in all)" if last.reason else "-",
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
    if app.code_differs:
        notes.append(
            f"the code on disk differs from what it loaded {_ago(app.code_loaded)}; `restart` deploys it"
        )
    for trial in app.trials[-_TRIALS_SHOWN:]:
        ending = f"It has ended: {trial.ending}" if trial.ending else "It is under way"
        notes.append(f"a trial began {_ago(trial.time)}: {trial.why}. {ending}")
    if app.last_restart.summary:
        notes.append(f"why it was last replaced: {app.last_restart.summary}")
    if app.start_error:
        notes.append(f"its last start failed:\n{textwrap.indent(app.start_error, '    ')}")
    return notes


def _worker(worker: WorkerStatus) -> str:
    silent = f", silent for {duration(worker.silent_seconds)}" if worker.silent_seconds else ""
    return (
        f"{worker.state} {worker.pid}: up {duration(worker.uptime_seconds)}, {worker.calls_in_flight} calls, "
        f"{worker.stranded} strands, {size(worker.memory_bytes)}, {worker.cpu_seconds:.1f} s of CPU{silent}"
    )


def _ago(when: str) -> str:
    return f"{duration(max(1, time.time() - datetime.fromisoformat(when).timestamp()))} ago"


def outcome(app: AppStatus) -> str:
    draining = f"; {', '.join(map(str, app.draining_pids))} is draining" if app.draining_pids else ""
    return f"{app.name} is {app.state}{f', pid {app.pid}' if app.pid else ''}{draining}"


def waiting_for(app: AppStatus) -> str:
    return f"{app.state}; {app.calls_in_flight} calls in flight, {len(app.draining_pids)} workers draining"


def plan(found: ReloadResponse, dry_run: bool) -> str:
    steps = [
        ("would start" if dry_run else "started", found.added),
        ("would restart" if dry_run else "restarted", found.changed),
        ("would drain and remove" if dry_run else "draining and removing", found.removed),
        ("unchanged", found.unchanged),
        ("needs `supervisor upgrade`", found.needs_full_restart),
    ]
    lines = [
        f"{step}: {', '.join(fine)}"
        for step, names in steps
        if (fine := [name for name in names if name not in found.failed])
    ]
    return "\n".join(
        lines + [f"{name} did not start:\n{error}" for name, error in sorted(found.failed.items())]
    )


def stacks(snapshot: Incident) -> str:
    return f"{snapshot.app}, pid {snapshot.pid}: {snapshot.summary}\n{format_evidence(snapshot)}".rstrip()


def incidents(found: list[Incident], in_full: bool) -> str:
    """Format incidents with the newest last, where a terminal leaves it in view."""
    lines = []
    for incident in reversed(found):
        lines.append(
            f"{incident.time}  {incident.app}[{incident.pid}]  {incident.reason}: {incident.summary}"
        )
        if in_full or incident is found[0]:
            log = ["last log lines:", *incident.log[-(50 if in_full else 10) :]] if incident.log else []
            lines.append(textwrap.indent("\n".join([format_evidence(incident), *log]), "  "))
    return "\n".join(lines) or "no incidents"


def handlers(app: str, manifest: Manifest) -> str:
    lines = []
    for handler in manifest.handlers:
        reply = f"stream of {handler.reply.type}" if handler.streams else handler.reply.type
        notes = ["idempotent"] * handler.idempotent + [f"timeout {handler.timeout:g} s"] * bool(
            handler.timeout
        )
        signature = f"{handler.name}({handler.request.type}) -> {reply}"
        lines.append(f"{signature}  [{', '.join(notes)}]" if notes else signature)
        lines += [f"    {line}" for line in handler.doc.splitlines()[:1]]
        fields = json.loads(handler.request.schema or "{}").get("properties", {})
        lines += [f"    {name}: {field.get('type', 'see --json')}" for name, field in fields.items()]
    lines += [f"{method.name}, on the gRPC door" for method in manifest.methods]
    lines += [f"{activity.name}, a Temporal activity" for activity in manifest.activities]
    return "\n".join(lines + [f"a web app, under /{app}/"] * manifest.has_web_app) or "no handlers"


def handlers_as_json(manifest: Manifest) -> Any:
    found = plain(manifest)
    found["asgi"] = found.pop("has_web_app")  # as in `check --json`
    del found["proto_files"]  # reflection serves them
    for payload in filter(
        None, (handler[side] for handler in found["handlers"] for side in ("request", "reply"))
    ):
        payload.update(
            encoding=Encoding.Name(payload["encoding"]).lower(),
            schema=json.loads(payload["schema"] or "null"),
        )
    return found
