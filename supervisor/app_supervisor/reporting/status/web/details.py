"""What an app's row opens to: plots, routes, workers, pools and a timeline."""

import time
from collections.abc import Iterable, Sequence
from html import escape

from app_protos.admin_pb2 import AppStatus
from app_supervisor.keeping.view import FAILED_DEPLOY
from app_supervisor.reporting.status.problems import FAULTS, ago
from app_supervisor.reporting.status.web.plots import plot
from app_supervisor.reporting.text import last_minute, rate
from app_supervisor.routing.figures import SAMPLE_SECONDS, Point
from app_supervisor.text.units import duration, size

Events = list[tuple[float, str]]  # each one's time and reason, oldest first

_MOST_ROUTES = 20
_MOST_EVENTS = 10
_EVENTS = {reason: f"replaced {{}}: {words}" for reason, words in FAULTS.items()} | {
    "operator": "deployed {}, by a restart",
    "config": "deployed {}, with new settings",
    "recycled": "renewed {}: it was due for recycling",
    FAILED_DEPLOY: "a deploy failed {}, and the old code stayed",
}


def details(app: AppStatus, points: list[Point], events: Events) -> str:
    timeline = _section("Restarts and deploys", _timeline(events))
    left = _section("Routes, the worst first", _routes(app)) + _section("Thread pools", _pools(app))
    right = timeline + _section("Workers", _workers(app))
    return f'<div class="plots">{_plots(points, events)}</div><div>{left}</div><div>{right}</div>'


def _section(title: str, body: str) -> str:
    return f"<section><h2>{title}</h2>{body}</section>"


def _note(text: str) -> str:
    return f'<p class="quiet">{escape(text)}</p>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> str:
    body = ""
    for row in rows:
        name, *cells = (escape(str(cell)) for cell in row)
        body += f'<tr><th scope="row">{name}</th><td>{"</td><td>".join(cells)}</td></tr>'
    head = "".join(f'<th scope="col">{text}</th>' for text in heads)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else _note(if_empty)


def _routes(app: AppStatus) -> str:
    rows = [(one.name, rate(one.calls_per_second), *last_minute(one)) for one in app.routes[:_MOST_ROUTES]]
    table = _table(("Route", "Calls", "Failing", "Median", "Slowest 1%"), rows, "Nobody has called it yet.")
    more = len(app.routes) - _MOST_ROUTES
    return table + (_note(f"And {more} more, which supervisor status {app.name} lists.") if more > 0 else "")


def _workers(app: AppStatus) -> str:
    rows = [
        (one.pid, one.state, duration(one.uptime_seconds), one.calls_in_flight, size(one.memory_bytes))
        for one in app.workers
    ]
    return _table(("Process", "State", "Up for", "In flight", "Memory"), rows, "None is running.")


def _pools(app: AppStatus) -> str:
    rows = [(one.name, one.threads, one.busy, one.stranded, one.queued) for one in app.pools if one.threads]
    return _table(("Pool", "Threads", "Busy", "Stuck", "Waiting"), rows, "None is in use.")


def _timeline(events: Events) -> str:
    items = []
    for when, reason in reversed(events[-_MOST_EVENTS:]):
        words = _EVENTS.get(reason, "replaced {}").format(ago(time.time() - when))
        items.append(
            f"<li>{words} <time>{time.strftime('%b %d %H:%M:%S UTC', time.gmtime(when))}</time></li>"
        )
    return f"<ol>{''.join(items)}</ol>" if items else _note("None so far.")


def _plots(points: list[Point], events: Events) -> str:
    if not points:
        return ""
    span = len(points) * SAMPLE_SECONDS
    marks = [
        ("event" if reason in FAULTS or reason == FAILED_DEPLOY else "deploy", 1 - age / span)
        for when, reason in events
        if (age := max(0, time.time() - when - SAMPLE_SECONDS / 2)) < span
    ]
    calls, errors, latency, stranded = zip(*points, strict=True)
    figures = [
        (f"Calls, peak {rate(max(calls))}; failed ones in red", {"calls": calls, "failed": errors}),
        (f"Slowest 1%, peak {duration(max(latency))}", {"latency": latency}),
        (f"Stuck threads, peak {max(stranded):.0f}", {"stuck": stranded}),
    ]
    legend = "<span>dashes: restarts</span>" if marks else ""
    axis = f'<div class="axis"><span>{ago(span)}</span>{legend}<span>now</span></div>'
    return "".join(
        f"<figure><figcaption>{caption}</figcaption>{plot(lines, marks)}{axis}</figure>"
        for caption, lines in figures
    )
