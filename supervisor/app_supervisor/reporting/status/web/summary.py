"""An app's row on the page, as it is while closed."""

from html import escape

from app_protos.admin_pb2 import AppStatus
from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.problems.problem import Diagnosis
from app_supervisor.reporting.status.web import markup
from app_supervisor.reporting.status.web.plots import spark
from app_supervisor.reporting.text import clock, last_minute, rate
from app_supervisor.text.units import duration, size

_PLOT_SECONDS = 300
# What a row says in place of the app's state, for each kind of problem that the state may not show.
_CONDITIONS = {
    "shutting_down": "shutting down",
    "start_failed": "failed",
    "job_failed": "failed",
    "blocked_key": "hung",
    "stalled": "hung",
    "unresponsive": "hung",
    "dependency": "stalled",
    "pool_full": "stuck",
    "unhealthy": "unhealthy",
    "slow_start": "slow to start",
    "crash_loop": "crash loop",
    "failing": "failing",
    "background_failing": "failing",
    "slow": "slow",
    "not_polling": "not polling",
    "deploy_failed": "deploy failed",
    "rolled_back": "rolled back",
    "replaced": "recovered",
}


def severity(diagnosis: Diagnosis | None) -> str:
    if not diagnosis:
        return ""
    return "critical" if any(one.critical for one in diagnosis.told) else "warning"


def filter_words(view: View, diagnosis: Diagnosis | None) -> str:
    """What the filter finds the app by."""
    words = [view.name, _state(view, diagnosis), view.settings.part_of or "", _kind(view)]
    if diagnosis:
        words += ["problem", "trouble", severity(diagnosis)]
        words += [word for one in diagnosis.problems for word in (one.kind, *one.routes)]
    return " ".join(filter(None, words + ["canary"] * bool(view.running_canary)))


def summary(view: View, app: AppStatus, diagnosis: Diagnosis | None, apps_file: str) -> str:
    figures = ["", "", ""]
    if app.calls_per_second:
        errors_share, _, slowest = last_minute(app)
        figures = [rate(app.calls_per_second), errors_share, slowest]
    has_calls = app.calls_in_flight or (app.pid and not _kind(view))
    figures += [f"{app.calls_in_flight:,}" if has_calls else ""]
    figures += [size(app.memory_bytes) if app.memory_bytes else ""]
    sentence = ""
    if diagnosis:
        sentence = escape(diagnosis.words(for_admin=False))
        if words := diagnosis.command(app.name):
            sentence += f"; run {markup.command(words, apps_file)}"
    mood = severity(diagnosis) or ("well" if app.pid else "quiet")
    return (
        f'<summary class="row"><span class="name">{escape(app.name)}</span>'
        f'<span class="state {mood}">{_state(view, diagnosis)}</span>'
        f'<span class="spark">{spark(view.figures.points(_PLOT_SECONDS))}</span>'
        f"{''.join(f'<span>{text}</span>' for text in figures)}"
        f'<span class="problem">{sentence}</span><span class="about">{escape(_about(view))}</span></summary>'
    )


def _state(view: View, diagnosis: Diagnosis | None) -> str:
    return _CONDITIONS.get(diagnosis.first.kind, view.state) if diagnosis else view.state


def _kind(view: View) -> str:
    return "" if view.settings.kind is AppKind.APP else view.settings.kind


def _about(view: View) -> str:
    """What kind of app it is, its runs if it is a job, and its canary."""
    parts = [_kind(view), view.settings.part_of and f"part of {view.settings.part_of}"]
    job = view.job if view.release.is_job else None
    if job and (run := job.last_run):
        has_run = f"last run {run.result} at {clock(run.ended)}"
        parts.append(has_run if run.ended else f"running since {clock(run.began)}")
    if job and job.next_run:
        parts.append(f"next run at {clock(job.next_run)}")
    if canary := view.canary:
        going = f"has {canary.percent:g}% of the calls, for {duration(canary.seconds_left)} more"
        parts.append(f"its canary {(canary.why and f'has ended: {canary.why}') or going}")
    return " · ".join(filter(None, parts))
