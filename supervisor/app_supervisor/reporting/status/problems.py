"""The one judgement of an app's health, which `status`, the status page and the metrics all show."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from app_protos.admin_pb2 import AppStatus
from app_supervisor.detection.orders import TroubleKind
from app_supervisor.keeping.plan.app_state import State
from app_supervisor.keeping.view import View
from app_supervisor.routing.endpoints.paths import UNKNOWN
from app_supervisor.text.masking import mask
from app_supervisor.text.units import duration

# Why a worker was replaced for a fault of its own, in a newcomer's words.
FAULTS = {
    "crashed": "it crashed",
    "unresponsive": "it stopped responding",
    "stranded": "its threads were stuck",
    "stalled": "its calls had stopped finishing",
    "unhealthy": "its health check was failing",
    "memory": "it used too much memory",
}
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
# Failures are judged on about this many of the latest calls, so that the verdict follows a change quickly.
_LATEST_CALLS = 20
_LEAST_FAILURES = 3
_LEAST_ROUTE_FAILURES = 5


class Problem(NamedTuple):
    kind: str
    what: str  # holds no stack, log line or error text, so anyone may see it
    command: str  # to run next, without the app's name
    critical: bool = True  # calls are failing or waiting now
    full: str = ""  # `what`, with details that are for admins only

    def command_for(self, app: str) -> str:
        name, *options = self.command.split()
        return " ".join(["supervisor", name, app, *options])

    def sentence(self, app: str) -> str:
        what, command = self.full or self.what, self.command_for(app)
        return what if f"`{command}`" in what else f"{what}; run `{command}`"


def judge(app: AppStatus, view: View) -> Problem | None:
    """The problem that an operator should look at first."""
    found = itertools.chain(_down(view), _stuck(app, view), _failing(view), _lesser(view))
    return next(found, None)


def _down(view: View) -> Iterator[Problem]:
    if view.closed:
        yield Problem("stopped", "it is stopped, and refuses calls", "start", critical=False)
    if view.start_error and not view.serving:
        yield Problem("start_failed", "it fails to start, so it refuses calls", "status")
    if view.start_error and not view.is_up:
        yield Problem("start_failed", "its worker is sick, and the replacement fails to start", "status")


def _stuck(app: AppStatus, view: View) -> Iterator[Problem]:
    for trouble in view.troubles:
        kind, command = _TROUBLES[trouble.kind]
        yield Problem(kind, trouble.public, command, full=trouble.full)
    if app.silent_seconds > min(_SILENT_SECONDS, view.settings.hang_timeout / 2):
        what = f"something has blocked its event loop for {duration(app.silent_seconds)}"
        yield Problem("unresponsive", what, "stacks")
    for pool in (pool for one in view.workers if one.is_serving for pool in one.pools):
        if pool.stranded and pool.stranded * 2 >= pool.threads > 0:
            what = f"{pool.stranded} of the {pool.threads} threads in pool {pool.name} are stuck"
            yield Problem("pool_full", what, "stacks", critical=pool.stranded >= pool.threads)
        if pool.queued and pool.busy >= pool.threads and view.longest_wait > _SLOW_SECONDS:
            yield Problem(
                "pool_full", f"every thread in pool {pool.name} is busy, and work waits for one", "stacks"
            )
    if view.state is State.REPLACING:
        yield Problem("replacing", "its worker is sick, and is being replaced", "incidents")
    if not view.serving:
        yield from _slow_start(view, _SLOW_SECONDS)


def _slow_start(view: View, limit: float) -> Iterator[Problem]:
    seconds = time.monotonic() - view.starting_since
    if view.starting_since and seconds > min(limit, view.newest_settings.start_timeout / 2):
        effect = "the old one serves meanwhile" if view.serving else "calls wait for it"
        what = f"a worker has been starting for {duration(seconds)}, and {effect}"
        yield Problem("slow_start", what, "logs", critical=not view.serving)


def _failing(view: View) -> Iterator[Problem]:
    if len(faults := _recent_faults(view)) >= _LOOP_REPLACEMENTS:
        first, (last, reason) = faults[-1][0], faults[0]
        what = (
            f"it keeps being replaced: {len(faults)} times in {duration(max(1, first))}, "
            f"most recently because {FAULTS[reason]}"
        )
        yield Problem("crash_loop", what, "incidents", critical=last < 60)
    failed, calls = view.figures.failures(_LATEST_CALLS)
    if failed >= _LEAST_FAILURES and failed * 2 > calls:
        yield Problem("failing", f"{failed:,} of its last {calls:,} calls failed", "logs")
    for task in view.failing_tasks:
        what = f"its background task {task.name} keeps failing"
        yield Problem("background_failing", what, "logs", full=f"{what} with {mask(task.error)}")
    if view.figures.latest().faults >= _LEAST_ROUTE_FAILURES:
        for name, tally in view.figures.tallies.items():
            failed, calls = tally.failures(_LATEST_CALLS)
            if failed >= _LEAST_ROUTE_FAILURES and failed * 2 > calls and name != UNKNOWN:
                what = f"{failed:,} of the last {calls:,} calls to {name} failed"
                yield Problem("failing", what, "logs", critical=False)


def _lesser(view: View) -> Iterator[Problem]:
    yield from _slow_start(view, _SLOW_DEPLOY_SECONDS)
    if view.deploy_error:
        yield Problem("deploy_failed", "its last deploy failed, so it runs the old code", "status", False)
    if view.start_error:
        yield Problem("start_failed", "a further worker fails to start", "status", critical=False)
    for age, reason in _recent_faults(view):
        yield Problem("replaced", f"replaced {ago(age)}: {FAULTS[reason]}", "incidents", critical=False)


def _recent_faults(view: View) -> list[tuple[float, str]]:
    """Return each recent fault's age and reason, newest first. Those before the last deploy are left out."""
    found, now = [], time.time()
    for one in reversed(view.history):
        if now - one.time > _RECENT_SECONDS or one.reason in ("operator", "config"):
            break
        if one.reason in FAULTS:
            found.append((now - one.time, one.reason))
    return found


def ago(seconds: float) -> str:
    return f"{duration(seconds)} ago" if seconds >= 10 else f"{max(1, int(seconds))} s ago"
