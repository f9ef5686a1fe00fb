"""What a deploy, a canary or a reload came to."""

from app_protos.admin_pb2 import AppStatus, CanarySide, CanaryStatus, ReloadResponse
from app_supervisor.cli.output import table
from app_supervisor.text.units import duration

AFTER_ROLLBACK = (
    "Data is not rolled back: what `before_deploy` and the later release changed stays changed.\n"
    "The disk still has the later release, which a deploy or a full restart of the supervisor would load."
)
_CANARY_COLUMNS = ("ROUTE", "OLD CALLS", "FAILED", "P50", "NEW CALLS", "FAILED", "P50")


def outcome(app: AppStatus) -> str:
    draining = f"; {', '.join(map(str, app.draining_pids))} is draining" if app.draining_pids else ""
    return f"{app.name} is {app.state}{f', pid {app.pid}' if app.pid else ''}{draining}"


def waiting_for(app: AppStatus) -> str:
    if app.kind in ("command", "job"):
        return f"{app.state}; {len(app.draining_pids)} processes finishing their work"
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


def canary_line(canary: CanaryStatus) -> str:
    old, new = (
        "{} calls, {} failed, p50 {}".format(*_side(one)) for one in (canary.total.old, canary.total.new)
    )
    return f"{duration(canary.seconds_left)} left; old {old}; new {new}"


def canary_table(canary: CanaryStatus) -> str:
    rows = [(route.name, *_side(route.old), *_side(route.new)) for route in canary.routes]
    heading = f"a canary has {canary.percent:g}% of the calls, for {duration(canary.seconds_left)} more"
    if canary.result:
        heading = f"canary {canary.result.replace('_', ' ')}: {canary.why}"
    return "\n".join([heading, *(f"    {line}" for line in table([_CANARY_COLUMNS, *rows]) if rows)])


def _side(side: CanarySide) -> tuple[str, str, str]:
    median = side.latency_p50_seconds
    return str(side.calls), str(side.errors), duration(median) if median else "-"
