"""A running canary: it shares an app's calls between two releases, and tells the judge how each fares."""

from dataclasses import dataclass
from time import monotonic
from urllib.parse import quote

import anyio

from app_protos.admin_pb2 import CanaryRoute, CanarySide, CanaryStatus
from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.deploys.canary_judge import CanaryJudge, CanaryVerdict, Ending, Ticket
from app_supervisor.keeping.deploys.comparison import Comparison
from app_supervisor.keeping.deploys.regressions import CallResult, Client, Side
from app_supervisor.keeping.deploys.sides import ClientAddress, Sides
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.endpoints.catalog import Catalog, shape
from app_supervisor.routing.endpoints.paths import UNKNOWN
from app_supervisor.routing.lanes.choice import LaneChoice
from app_supervisor.routing.lanes.lane import Lane

_REVIEW_SECONDS = 0.1
# A call waits this long for a canary that is busy, among at most this many, and then goes to the old release.
_WAIT_SECONDS, _MOST_WAITING = 1, 64
_STREAM_SECONDS = 1  # a stream that has flowed for this long is a success, since it may never end
_MOST_SHAPES = 100
_ROUTES_SHOWN = 50
_INTERNAL_ERROR = 1011  # a WebSocket's close code


@dataclass(slots=True)
class _Placement:
    side: Side
    client: Client
    route: str
    ticket: Ticket | None = None  # while a worker has the call, until it is counted


class RunningCanary:
    """Give it its lanes with `serve`, and its calls with the queue's `set_split`."""

    sees_all = True

    def __init__(self, queue: AppQueue, settings: AppSettings, percent: float, seconds: float) -> None:
        """`settings` are the new release's. The `seconds` begin now."""
        self._queue = queue
        self._percent = percent
        self._judge = CanaryJudge(monotonic() + seconds, settings.hang_timeout)
        self._sides = Sides(percent / 100, "client" in (settings.affinity, queue.settings.affinity))
        self._lanes = LaneChoice()
        self._lanes.by_client = settings.affinity == "client"
        self._catalog: Catalog | None = None
        self._calls: dict[Call, _Placement] = {}
        self._shapes: set[str] = set()  # the names that undeclared routes have been given

    # For the keeper.

    def serve(self, lanes: list[Lane]) -> None:
        """Set the new release's lanes. While it has none, the old release takes its calls."""
        self._lanes.lanes = lanes
        self._catalog = lanes[-1].catalog if lanes else self._catalog
        self._queue.dispatcher.dispatch()

    def note_loss(self, is_new: bool, reason: str) -> None:
        """Count a worker of either release that crashed, or is being replaced for a fault."""
        self._judge.note_loss(Side(is_new), reason)

    def call_off(self, why: str) -> None:
        """Turn it down for a reason that the judge can't see, unless it has its verdict."""
        self._judge.verdict = self._judge.verdict or CanaryVerdict(Ending.TURNED_DOWN, why)

    async def run(self) -> Ending:
        """Wait for the verdict."""
        while True:
            now = monotonic()
            self._follow_calls(now)
            if verdict := self._judge.review(now):
                return verdict.ending
            await anyio.sleep(_REVIEW_SECONDS)

    def why(self, for_admin: bool = False) -> str:
        """The evidence for the verdict. Only an admin may see the paths of undeclared routes."""
        verdict = self._judge.verdict
        return verdict.describe(str if for_admin else self._public_name) if verdict else ""

    def status(self, for_admin: bool = False) -> CanaryStatus:
        judge = self._judge
        shown = (one for name, one in judge.routes.items() if for_admin or name not in self._shapes)
        routes = sorted(shown, key=lambda one: (-one.sides[Side.NEW].errors, -one.sides[Side.OLD].calls))
        return CanaryStatus(
            percent=self._percent,
            seconds_left=0 if judge.verdict else max(0, judge.ends_at - monotonic()),
            total=_figures(judge.total),
            routes=map(_figures, routes[:_ROUTES_SHOWN]),
            result=judge.verdict and judge.verdict.ending,
            why=self.why(for_admin),
        )

    def _public_name(self, route: str) -> str:
        return UNKNOWN if route in self._shapes else route

    # For the queue.

    def started(self, call: Call, app: str) -> None:
        is_forwarded = call.real_client not in ("", call.client)
        caller = ClientAddress(call.real_client or call.client, call.client_port, is_forwarded)
        side, client = self._sides.place(caller if call.door in ("http", "grpc") else None)
        self._calls[call] = _Placement(side, client, self._route_of(call))

    def takes(self, call: Call) -> bool:
        placement, judge = self._calls.get(call), self._judge
        if not placement or placement.side is Side.OLD or placement.ticket or placement.client in judge.moved:
            return False
        return bool(self._lanes.lanes) and not (judge.verdict and judge.verdict.ending is Ending.TURNED_DOWN)

    def choose_lane(self, call: Call, now: float) -> Lane | None:
        dispatcher = self._queue.dispatcher
        if (placement := self._calls.get(call)) is None:  # it came before the canary began
            return dispatcher.choose_lane(call, now)
        if self.takes(call):
            lane = None if self._judge.holds(placement.route, now) else self._lanes.choose_lane(call, now)
            if lane:
                placement.ticket = self._judge.begin(Side.NEW, placement.route, placement.client, now)
                return lane
            patience = min(_WAIT_SECONDS, call.deadline.limit / 4)
            if now < call.arrived + patience and len(dispatcher.waiting) <= _MOST_WAITING:
                return None
        if placement.ticket and call.ran_before:
            self._judge.end(placement.ticket, CallResult.LOST, "", now)
        elif placement.ticket:
            self._judge.drop(placement.ticket)
        placement.side, placement.ticket = Side.OLD, None
        if lane := dispatcher.choose_lane(call, now):
            placement.ticket = self._judge.begin(Side.OLD, placement.route, placement.client, now)
        return lane

    def ended(self, call: Call, app: str, code: str) -> None:
        if (placement := self._calls.pop(call, None)) and (ticket := placement.ticket):
            now = monotonic()
            if call.began_at:  # a stream is timed to its first part
                ticket.since = now - max(0, call.began_at - ticket.since)
            self._judge.end(ticket, *_result_of(call), now)

    def _follow_calls(self, now: float) -> None:
        """Tell the judge what gives no event: uploads, heartbeats, open streams and clients that leave."""
        for call, placement in list(self._calls.items()):
            if not placement.ticket:
                continue
            if call.began_at and now >= call.began_at + _STREAM_SECONDS:
                self.ended(call, self._queue.name, "ok")
            elif call.client_disconnect and not call.began_at:
                self.ended(call, self._queue.name, "cancelled")
            elif not call.began_at:
                placement.ticket.since = now if call.awaits_client else call.sent_at

    def _route_of(self, call: Call) -> str:
        """Give a call one name, whichever release serves it: the old one's if it has one."""
        if call.name not in ("", UNKNOWN):
            return call.name
        if self._catalog and (endpoint := self._catalog.find(call)) and endpoint.name != UNKNOWN:
            return endpoint.name
        if call.request is None:
            return UNKNOWN
        name = quote(shape(call.request.method, call.path[:200])[1:], " /*", "latin-1").strip()
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(name)
        return name if name in self._shapes else UNKNOWN


def _result_of(call: Call) -> tuple[CallResult, str]:
    """How a call fared, and its status in its caller's terms."""
    if call.head and call.head.status >= 400:
        return _by_status(call.head.status), f"status {call.head.status}"
    if error := call.error:
        if error.reason == "worker_lost":
            return CallResult.LOST, ""
        if error.reason == "deadline_exceeded":
            return CallResult.HUNG, "their deadlines passed"
        if error.reason != "cancelled":
            return _by_status(error.http_status), f"{error.code}, {error.reason}"
    if call.close_code == _INTERNAL_ERROR:
        return CallResult.FAILED, f"close code {call.close_code}"
    if call.close_code and not call.began_at:
        return CallResult.REFUSED, "status 403"
    has_left = not (call.began_at or call.head) and (call.error or call.client_disconnect)
    return CallResult.LEFT if has_left else CallResult.OK, ""


def _by_status(status: int) -> CallResult:
    return CallResult.FAILED if status >= 500 else CallResult.REFUSED


def _figures(route: Comparison) -> CanaryRoute:
    old, new = (
        CanarySide(calls=side.calls, errors=side.errors, latency_p50_seconds=side.median)
        for side in route.sides
    )
    return CanaryRoute(name=route.name, old=old, new=new)
