"""The status page. Whoever can read the metrics can see it, so it shows no stack, log line or error text."""

import time
from collections.abc import Callable, Sequence
from html import escape
from importlib.resources import files
from string import Template

from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.states import State
from app_supervisor.reporting.status import status
from app_supervisor.tasks import give_way
from app_supervisor.units import duration, size

_WIDTH, _HEIGHT = 120, 26


async def render(apps: Apps) -> bytes:
    rows = []
    keepers = sorted(apps.keepers.values(), key=lambda keeper: _mood(keeper) != "sick")
    for keeper in keepers:
        rows.append(_row(keeper, apps))
        await give_way()
    sick = sum(_mood(keeper) == "sick" for keeper in keepers)
    page = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    return page.substitute(
        headline=f"{sick} of {len(keepers)} apps need attention" if sick else "All apps are well",
        time=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
        rows="\n".join(rows),
    ).encode()


def _mood(keeper: Keeper) -> str:
    if keeper.view.state in (State.STOPPED, State.IDLE, State.STARTING):
        return "quiet"
    return (
        "well"
        if keeper.view.is_up and not any(one.lane.is_late(time.monotonic()) for one in keeper.view.serving)
        else "sick"
    )


def _row(keeper: Keeper, apps: Apps) -> str:
    app, figures = status(keeper), keeper.route.figures
    steps = figures.points(300)
    state = f"silent for {duration(app.silent_seconds)}" if app.silent_seconds else app.state
    worker = (
        f"pid {app.pid} · up {duration(app.uptime_seconds)} · {size(app.memory_bytes)}" if app.pid else ""
    )
    incidents = "".join(
        f"<li><time>{when:%b %d %H:%M:%S}</time> {escape(reason)}</li>"
        for when, reason in apps.surroundings.incidents.recent.get(app.name, ())
    )
    rate: Callable[[float], str] = "{:,.1f}/s".format
    cells = [
        f'<span class="{_mood(keeper)}">{state}</span><small>{worker}</small>',
        _plot([step.calls_per_second for step in steps], app.calls_per_second, rate),
        _plot(
            [step.latency_p99 for step in steps],
            app.latency_p99_seconds,
            lambda s: duration(s) if s else "-",
        ),
        _plot([step.stranded for step in steps], app.stranded, "{:.0f}".format, "strands"),
        f"{app.error_rate:.1%}",
        str(app.calls_in_flight),
        str(app.restarts),
        f"<ul>{incidents}</ul>",
    ]
    return f"<tr><th>{escape(app.name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _plot(values: Sequence[float], now: float, show: Callable[[float], str], kind: str = "") -> str:
    """From zero to the largest value, with the newest at the right."""
    values = values if len(values) > 1 else [*values, *values] or [0, 0]
    top = max(values)
    points = " ".join(
        f"{index * _WIDTH / (len(values) - 1):.0f},{_HEIGHT - 2 - (_HEIGHT - 4) * value / (top or 1):.0f}"
        for index, value in enumerate(values)
    )
    return (
        f'<svg class="{kind if top else "flat"}" width="{_WIDTH}" height="{_HEIGHT}" role="img">'
        f'<title>peak {show(top)}</title><polyline points="{points}"/></svg> {show(now)}'
    )
