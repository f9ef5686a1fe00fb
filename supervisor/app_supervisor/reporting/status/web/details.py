"""What an app's row opens to: a canary, a job's runs, plots, routes, history, workers and pools."""

from app_protos.admin_pb2 import AppStatus, CanaryRoute, CanarySide
from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.problems.problem import Diagnosis
from app_supervisor.reporting.status.web.markup import note, section, table
from app_supervisor.reporting.status.web.plots import plots
from app_supervisor.reporting.status.web.route_table import PLOT_SECONDS, route_table
from app_supervisor.reporting.status.web.timeline import marks, timeline
from app_supervisor.reporting.text import clock
from app_supervisor.text.units import duration, size

_LEGEND = "Times are in UTC. Grey dashes are deploys, and amber ones are replacements."


async def details(view: View, app: AppStatus, diagnosis: Diagnosis | None, apps_file: str) -> str:
    entries = await view.history.read()
    above = below = ""
    if view.settings.kind is AppKind.APP:
        lines = marks(entries)
        overall = plots(view.figures.points(PLOT_SECONDS), view.figures.sampled_at, lines)
        above = section("Canary", _canary(view)) + section("All calls", overall and overall + note(_LEGEND))
        below = section("Routes", await route_table(view, diagnosis, lines, apps_file))
    history = section("History", timeline(view.name, entries, apps_file))
    beside = section("Schedule", _job(view)) + _workers(view, app) + section("Thread pools", _pools(app))
    return f'<div class="across">{above}{below}</div><div>{history}</div><div>{beside}</div>'


def _canary(view: View) -> str:
    if not (canary := view.canary):
        return ""

    def side(of: CanarySide) -> tuple[str, str, str]:
        return f"{of.calls:,}", f"{of.errors:,}", duration(of.latency_p50_seconds) if of.calls else "-"

    def sides(name: str, route: CanaryRoute) -> list[tuple[str, ...]]:
        return [(name, "old", *side(route.old)), ("", "new", *side(route.new))]

    rows = sides("All routes", canary.total) + [row for one in canary.routes for row in sides(one.name, one)]
    return table(("Route", "Release", "Calls", "Failed", "Median"), rows)


def _job(view: View) -> str:
    if not view.release.is_job:
        return ""
    job, run = view.job, view.job.last_run
    rows = [
        ("Next run", clock(job.next_run) if job.next_run else "none"),
        ("Last run", clock(run.began) if run else "none"),
        ("Last success", clock(job.last_success) if job.last_success else "none"),
    ]
    return table((view.settings.schedule or "", view.settings.timezone or "the host's time zone"), rows)


def _workers(view: View, app: AppStatus) -> str:
    takes_calls = view.settings.kind is AppKind.APP
    heads = ("Process", "State", "Up for", "Memory", "In flight")[: 4 + takes_calls]
    rows = [
        (one.pid, one.state, duration(one.uptime_seconds), size(one.memory_bytes), one.calls_in_flight)
        for one in app.workers
    ]
    body = table(heads, (row[: len(heads)] for row in rows)) or note("None is running.")
    return section("Workers" if takes_calls else "Processes", body)


def _pools(app: AppStatus) -> str:
    rows = [(one.name, one.threads, one.busy, one.stranded, one.queued) for one in app.pools if one.threads]
    return table(("Pool", "Threads", "Busy", "Stuck", "Waiting"), rows)
