"""An app's routes: each one's figures, problem, usual slow places and plots."""

import zlib
from html import escape

from app_protos.admin_pb2 import RouteStatus
from app_protos.transport import turns
from app_supervisor.keeping.view import View
from app_supervisor.reporting.status.app_status import routes
from app_supervisor.reporting.status.problems.problem import Diagnosis
from app_supervisor.reporting.status.web import markup
from app_supervisor.reporting.status.web.plots import Mark, plots
from app_supervisor.reporting.text import clock, last_minute, rate
from app_supervisor.text.units import counted, duration

PLOT_SECONDS = 3600
_HEADS = ("Route", "Calls", "Failing", "Median", "Slowest 1%", "In flight")
_MOST_ROUTES = 30
_MOST_PLACES = 3
_WAIT_SHOWN_SECONDS = 1


async def route_table(view: View, diagnosis: Diagnosis | None, marks: list[Mark], apps_file: str) -> str:
    found, in_flight, above = (
        routes(view, diagnosis, for_admin=False),
        view.calls_by_route,
        _oldest_call(view),
    )
    if not found:
        return above or markup.note("It has had no calls since this front started.")
    body = ""
    # The worst are shown, but by name, so that they don't change places under the reader.
    for route in sorted(found[:_MOST_ROUTES], key=lambda one: (not one.problem, one.name)):
        body += _route(view, route, in_flight[route.name], marks)
        await turns.wait(turns.REPORTS)
    below = ""
    if (more := len(found) - _MOST_ROUTES) > 0:
        below = f'<p class="quiet">And {more} more: {markup.command(["status", view.name], apps_file)}</p>'
    return f'{above}<div class="routes">{markup.headed(_HEADS, body)}</div>{below}'


def _oldest_call(view: View) -> str:
    if not (call := view.oldest_call) or (seconds := view.longest_wait) < _WAIT_SHOWN_SECONDS:
        return ""
    what = f"A call to {call.name}" if call.name else "A call"
    return f"<p>{escape(what)} has had no answer for {duration(seconds)}.</p>"


def _route(view: View, route: RouteStatus, in_flight: int, marks: list[Mark]) -> str:
    figures, name = view.figures, route.name
    more = f'<p class="warning">{escape(route.problem)}</p>' if route.problem else ""
    if tally := figures.tallies.get(name):
        for place in tally.slow_places[:_MOST_PLACES]:
            calls = counted(place.calls, "slow call")
            times = f"{duration(place.seconds / place.calls)} on average, the last at {clock(place.last_at)}"
            more += f'<p>{calls}, mostly {escape(place.where)} <span class="quiet">({times})</span></p>'
        more += plots(figures.points(PLOT_SECONDS, name), figures.sampled_at, marks)
    cells = markup.row((name, rate(route.calls_per_second), *last_minute(route), in_flight))
    return (
        f'<tbody class="route" id="route.{escape(view.name)}.{zlib.crc32(ascii(name).encode())}">{cells}'
        f'<tr><td class="wide" colspan="{len(_HEADS)}">{more}</td></tr></tbody>'
    )
