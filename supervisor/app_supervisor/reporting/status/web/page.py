"""The whole page, with a row for each app. Its script asks for it again to keep it up to date."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Container, Iterable
from html import escape
from importlib.resources import files
from string import Template

from app_protos.admin_pb2 import AppStatus
from app_protos.transport import turns
from app_supervisor.keeping.view import View
from app_supervisor.reporting.incidents.store import Incidents
from app_supervisor.reporting.status.app_status import judged_status
from app_supervisor.reporting.status.problems import Problem
from app_supervisor.reporting.status.web.details import details
from app_supervisor.reporting.status.web.plots import plot
from app_supervisor.reporting.text import last_minute, rate
from app_supervisor.text.units import size

_PAGE, _STYLE, _SCRIPT = (
    files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
)
_ROW_PLOT_SECONDS = 300
_OPENED_PLOT_SECONDS = 3600


def _digest(text: str) -> str:
    return b64encode(hashlib.sha256(text.encode()).digest()).decode()


_VERSION = _digest(_PAGE + _STYLE + _SCRIPT)  # an open page reloads itself when this changes
_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_digest(_SCRIPT)}'; style-src 'sha256-{_digest(_STYLE)}'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = (
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
)


async def render(views: Iterable[View], incidents: Incidents, opened: Container[str]) -> bytes:
    """Render the page. Only the apps in `opened` get details, so that the page stays small for many apps."""
    rows: dict[str, list[str]] = {"critical": [], "warning": [], "": []}
    for view in views:
        name, figures = view.name, view.figures
        app, problem = judged_status(view, with_routes=name in opened)
        if name in opened:
            events = incidents.earlier.get(name, []) + [(one.time, one.reason) for one in view.history]
            more = details(app, figures.points(_OPENED_PLOT_SECONDS), events)
        else:
            more = f'<a href="?open={escape(name)}">Show details</a>'
        severity = ("critical" if problem.critical else "warning") if problem else ""
        rows[severity].append(
            f'<li id="app-{escape(name)}" class="{severity and "is-" + severity}">'
            f"<details{' open' * (name in opened)}>{_summary(view, app, problem, severity)}"
            f'<div class="more">{more}</div></details></li>'
        )
        await turns.wait(turns.REPORTS)
    sick = rows["critical"] + rows["warning"]
    fields = {
        "headline": _headline(len(sick), len(sick) + len(rows[""])),
        "mood": next(severity for severity in rows if rows[severity] or not severity) or "well",
        "time": time.strftime("%H:%M:%S UTC", time.gmtime()),
        "sick": "".join(sick),
        "rest": "".join(rows[""]),
    }
    return Template(_PAGE).substitute(fields, version=_VERSION, style=_STYLE, script=_SCRIPT).encode()


def _headline(sick: int, count: int) -> str:
    if not sick:
        return "All apps are well"
    return f"{sick:,} of {count:,} apps need attention"


def _summary(view: View, app: AppStatus, problem: Problem | None, severity: str) -> str:
    spark = ""
    if points := view.figures.points(_ROW_PLOT_SECONDS):
        calls, errors, *_ = zip(*points, strict=True)
        lines = {"calls": calls, "failed": errors} if any(errors) else {"calls": calls}
        spark = plot(lines) if any(calls) else ""
    figures = ["", "", ""]
    if app.calls_per_second:
        errors_share, _, slowest = last_minute(app)
        figures = [rate(app.calls_per_second), errors_share, slowest]
    figures += [f"{app.calls_in_flight:,}" if app.pid or app.calls_in_flight else ""]
    figures += [size(app.memory_bytes) if app.memory_bytes else ""]
    sentence = ""
    if problem:
        command = escape(problem.command_for(app.name))
        sentence = f"{escape(problem.what)}; run <code>{command}</code>"
    mood = severity or ("well" if app.pid else "quiet")
    return (
        f'<summary class="row"><span class="name">{escape(app.name)}</span>'
        f'<span class="state {mood}">{app.state}</span><span class="spark">{spark}</span>'
        f"{''.join(f'<span>{text}</span>' for text in figures)}"
        f'<span class="problem">{sentence}</span></summary>'
    )
