"""Which problems an app's view shows, the most urgent first."""

import time
from collections.abc import Iterator

from app_supervisor.config.kinds import AppKind
from app_supervisor.detection.orders import TroubleKind
from app_supervisor.detection.routes.findings import RouteWarning, Symptom
from app_supervisor.keeping.history import EntryKind, HistoryEntry
from app_supervisor.keeping.plan.app_state import State
from app_supervisor.keeping.view import View
from app_supervisor.reporting.events import FAULTS
from app_supervisor.reporting.status.problems.problem import Diagnosis, Problem
from app_supervisor.reporting.text import ago
from app_supervisor.text.masking import mask
from app_supervisor.text.units import duration

SHUTTING_DOWN = "shutting_down"
_TROUBLES = {  # each one's kind of problem, and the command to run next
    TroubleKind.STALL: ("stalled", "stacks"),
    TroubleKind.OUTAGE: ("dependency", "stacks"),
    TroubleKind.UNHEALTHY: ("unhealthy", "logs"),
    TroubleKind.BLOCKED_KEY: ("blocked_key", "restart --force"),
}
_RECENT_SECONDS = 15 * 60
_LOOP_REPLACEMENTS = 3
_SILENT_SECONDS = 2
_SLOW_SECONDS = 5  # for a start that calls wait for, or a wait for a thread
_SLOW_DEPLOY_SECONDS = 20
_LATEST_CALLS = 20  # about how many show whether most of an app's calls fail now


def diagnose(view: View) -> Diagnosis | None:
    """The app's problems, each with the start that its history gives it."""
    problems, known = [], view.history.problems
    for problem in find(view):
        starts = [known[key].time for key in problem.keys if key in known]
        problems.append(problem._replace(since=min(starts, default=problem.since or time.time())))
    return Diagnosis(problems) if problems else None


def find(view: View) -> list[Problem]:
    if view.closed:
        return [_closed(view)]
    return [*_down(view), *_stuck(view), *_failing(view), *_lesser(view)]


def route_problem(warning: RouteWarning) -> Problem:
    calls = f"{warning.bad:,} of the last {warning.calls:,} calls to {warning.route}"
    if warning.symptom is Symptom.FAILING:
        what, command = f"{calls} failed", "logs"
    else:
        usual = f", where {duration(warning.usual_seconds)} is usual"
        what, command = f"{calls} took over {duration(warning.slow_seconds)}{usual}", "status"
    kind, routes = warning.symptom.value, (warning.route,)
    return Problem(kind, what, command, False, routes=routes, since=warning.since, until=warning.until)


def _closed(view: View) -> Problem:
    if view.closed_why in ("is shutting down", "is being upgraded"):
        return Problem(SHUTTING_DOWN, "it is shutting down", "", critical=False, is_recorded=False)
    effect = {AppKind.APP: ", and refuses calls", AppKind.COMMAND: "", AppKind.JOB: ", and will not run"}
    return Problem("stopped", f"it is stopped{effect[view.settings.kind]}", "start", False, is_recorded=False)


def _if_called(view: View, effect: str) -> str:
    return effect if view.settings.kind is AppKind.APP else ""


def _down(view: View) -> Iterator[Problem]:
    if view.start_error and not view.serving:
        what = f"it fails to start{_if_called(view, ', so it refuses calls')}"
        yield Problem("start_failed", what, "status")
    elif view.start_error and not view.is_up:
        yield Problem("start_failed", "its worker is sick, and the replacement fails to start", "status")
    if view.release.is_job and view.job.failure:
        what = f"its last run failed: {view.job.failure}"
        yield Problem("job_failed", what, "incidents", critical=False, since=view.job.failing_since)


def _stuck(view: View) -> Iterator[Problem]:
    for trouble in view.troubles:
        kind, command = _TROUBLES[trouble.kind]
        since = trouble.since and time.time() - (time.monotonic() - trouble.since)
        yield Problem(kind, trouble.public, command, full=trouble.full, routes=trouble.routes, since=since)
    serving = [one for one in view.workers if one.is_serving]
    silent = max((one.status().silent_seconds for one in serving), default=0)
    if silent > min(_SILENT_SECONDS, view.settings.hang_timeout / 2):
        what = f"something has blocked its event loop for {duration(silent)}"
        yield Problem("unresponsive", what, "stacks", since=time.time() - silent)
    for pool in (pool for one in serving for pool in one.pools):
        if pool.stranded and pool.stranded * 2 >= pool.threads > 0:
            what = f"{pool.stranded} of the {pool.threads} threads in pool {pool.name} are stuck"
            yield Problem("pool_full", what, "stacks", critical=pool.stranded >= pool.threads)
        if pool.queued and pool.busy >= pool.threads and view.longest_wait > _SLOW_SECONDS:
            what = f"every thread in pool {pool.name} is busy, and work waits for one"
            yield Problem("pool_full", what, "stacks")
    if view.state is State.REPLACING:
        yield Problem(
            "replacing", "its worker is sick, and is being replaced", "incidents", is_recorded=False
        )
    if not view.serving:
        yield from _slow_start(view, _SLOW_SECONDS)


def _slow_start(view: View, limit: float) -> Iterator[Problem]:
    seconds = time.monotonic() - view.starting_since
    if view.starting_since and seconds > min(limit, view.newest_settings.start_timeout / 2):
        effect = ", and the old one serves meanwhile" if view.serving else ", and calls wait for it"
        what = f"a worker has been starting for {duration(seconds)}{_if_called(view, effect)}"
        yield Problem("slow_start", what, "logs", critical=not view.serving, since=time.time() - seconds)


def _failing(view: View) -> Iterator[Problem]:
    if len(faults := _recent_faults(view)) >= _LOOP_REPLACEMENTS:
        first, last, now = faults[-1], faults[0], time.time()
        what = (
            f"it keeps being replaced: {len(faults)} times in {duration(max(1, now - first.time))}, "
            f"most recently because {FAULTS[last.reason]}"
        )
        yield Problem("crash_loop", what, "incidents", critical=now - last.time < 60, since=first.time)
    warnings = view.figures.warnings
    if failing := [route_problem(one) for one in warnings if one.symptom is Symptom.FAILING]:
        latest = view.figures.latest(_LATEST_CALLS)
        if latest.faults * 2 > latest.calls:
            what = f"{latest.faults:,} of its last {latest.calls:,} calls failed"
            yield Problem("failing", what, "logs", since=failing[0].since, is_recorded=False)
        yield from failing
    for task in view.failing_tasks:
        what = f"its background task {task.name} keeps failing"
        yield Problem("background_failing", what, "logs", full=f"{what} with {mask(task.error)}")
    yield from (route_problem(one) for one in warnings if one.symptom is Symptom.SLOW)


def _lesser(view: View) -> Iterator[Problem]:
    if view.serving:
        yield from _slow_start(view, _SLOW_DEPLOY_SECONDS)
    if view.cannot_poll:
        yield Problem(
            "not_polling", "it can't poll Temporal, so it gets no activities", "logs", critical=False
        )
    if view.deploy_error:
        what = "its last deploy failed, so it runs the old code"
        yield Problem("deploy_failed", what, "status", critical=False, is_recorded=False)
    if view.start_error and view.serving and view.is_up:
        yield Problem("start_failed", "a further worker fails to start", "status", critical=False)
    if view.rolled_back:
        what = "it was rolled back, and the disk has other code, which a full restart would load"
        yield Problem("rolled_back", what, "history", critical=False, is_recorded=False)
    for fault in _recent_faults(view)[:1]:
        what = f"replaced {ago(time.time() - fault.time)}: {FAULTS[fault.reason]}"
        yield Problem("replaced", what, "incidents", False, since=fault.time, is_recorded=False)


def _recent_faults(view: View) -> list[HistoryEntry]:
    """The recent replacements for a fault, newest first. Those before the last deploy are left out."""
    found, now = [], time.time()
    for one in reversed(view.history.recent):
        if now - one.time > _RECENT_SECONDS or one.reason in ("operator", "config"):
            break
        if one.kind == EntryKind.REPLACEMENT and one.reason in FAULTS:
            found.append(one)
    return found
