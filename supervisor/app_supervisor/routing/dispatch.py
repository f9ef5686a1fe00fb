"""Which worker each call goes to, and the calls that wait for one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic

from app_supervisor.routing.call import Call, Phase
from app_supervisor.routing.lane import Lane

MANY_ROUTES = "*"  # the name of the detour for a stall that is spread over many handlers or routes


def _any_call(_: Call) -> bool:
    return True


@dataclass
class Detour:
    """Where new calls to a stalled handler or route go, while the keeper tests for a better worker."""

    to: list[Lane] = field(default_factory=list)
    budget: float = 0  # how many more calls those lanes may be given
    # Until this time, a call that `to` can't take waits instead of going to a stalled lane.
    hold_until: float = 0
    probes: list[Lane] = field(default_factory=list)  # stalled lanes that are each to get one call
    probed: dict[Lane, Call] = field(default_factory=dict)  # the last probe that was sent to each lane
    stalled_calls: int = 0  # how many places in max_calls the stalled calls lend to detoured ones
    held: dict[int, Call] = field(default_factory=dict)  # the calls that wait for this detour, by number
    covers: Callable[[Call], bool] = _any_call
    can_probe: Callable[[Call], bool] = _any_call

    def is_open(self, now: float) -> bool:
        return bool(self.probes or (self.to and self.budget > 0)) or now < self.hold_until


class Dispatcher:
    def __init__(self, send: Callable[[Call, Lane, float], None], turn_back: Callable[[Call], bool]) -> None:
        """`turn_back` is given each call that a detour could not take, and returns True if it refused it."""
        self.lanes: list[Lane] = []
        self.hold_until = 0.0  # until this time, calls wait for a replacement instead of using `lanes`
        self.detours: dict[str, Detour] = {}
        self.waiting: dict[int, Call] = {}
        self._send = send
        self._turn_back = turn_back

    def open_lane(self, now: float) -> Lane | None:
        if now < self.hold_until:
            return None
        if len(self.lanes) == 1:
            return self.lanes[0] if self.lanes[0].is_open(now) else None
        return _least_loaded(self.lanes, now)

    def detour_for(self, call: Call) -> Detour | None:
        detour = self.detours.get(call.name) or self.detours.get(MANY_ROUTES)
        return detour if detour and detour.covers(call) else None

    def add(self, call: Call) -> None:
        call.phase = Phase.AWAITING_WORKER
        detour = self.detour_for(call)
        (detour.held if detour else self.waiting)[call.number] = call
        self.dispatch()

    def remove(self, call: Call) -> None:
        self.waiting.pop(call.number, None)
        for detour in self.detours.values():
            detour.held.pop(call.number, None)

    def end_detour(self, name: str) -> None:
        self.waiting.update(self.detours.pop(name).held)
        self.dispatch()

    def release_uncovered(self) -> None:
        """Stop holding the calls that their detour no longer covers. Call `dispatch` afterwards."""
        if detour := self.detours.get(MANY_ROUTES):
            for call in list(detour.held.values()):
                if call.number in detour.held and not detour.covers(call):
                    del detour.held[call.number]
                    self._give_up_detour(call)

    def _give_up_detour(self, call: Call) -> None:
        if not self._turn_back(call):
            self.waiting[call.number] = call

    def dispatch(self) -> None:
        """Send waiting calls to open lanes.

        This must be reentrant: a call that fails as it is sent releases its key, which dispatches the next
        call with that key.
        """
        now = monotonic()
        for detour in list(self.detours.values()):
            self._follow(detour, now)
        if self.waiting and self.open_lane(now):
            for number in sorted(self.waiting):  # oldest first
                if not (lane := self.open_lane(now)):
                    break
                if call := self.waiting.pop(number, None):
                    self._send(call, lane, now)

    def _follow(self, detour: Detour, now: float) -> None:
        while detour.held:
            call = next(iter(detour.held.values()))
            probes = detour.probes if detour.probes and detour.can_probe(call) else ()
            if lane := _least_loaded(probes, now):
                detour.probes.remove(lane)
                detour.probed[lane] = call
            elif detour.budget > 0 and (lane := _least_loaded(detour.to, now)):
                detour.budget -= 1
            elif now < detour.hold_until:
                return
            del detour.held[call.number]
            if lane:
                self._send(call, lane, now)
            else:
                self._give_up_detour(call)


def _least_loaded(lanes: Iterable[Lane], now: float) -> Lane | None:
    """Return the open lane with the fewest calls, or None. Lanes with equal loads take turns."""
    best = None
    for lane in lanes:
        if (best is None or (lane.load, lane.sent_at) < (best.load, best.sent_at)) and lane.is_open(now):
            best = lane
    return best
