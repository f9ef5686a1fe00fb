"""Which worker each call goes to, and the calls that wait for one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic

from app_supervisor.routing.call import Call, Phase
from app_supervisor.routing.lane import Lane

MANY_ROUTES = "*"  # the name of the detour for a stall that is spread over many handlers or routes
# Affinity is kept for groups of addresses, so that memory has a bound and yet no client is ever forgotten.
_CLIENT_GROUPS = 4096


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
        self.by_client = False  # `affinity = "client"`
        self._homes: dict[int, int] = {}  # the pid of each client group's worker
        self._send = send
        self._turn_back = turn_back

    def open_lane(self, now: float) -> Lane | None:
        if now < self.hold_until:
            return None
        if len(self.lanes) == 1:
            return self.lanes[0] if self.lanes[0].is_open(now) else None
        return _least_loaded(self.lanes, now)

    def choose_lane(self, call: Call, now: float) -> Lane | None:
        """Return the lane to which the caller must now send `call`, or None if it has to wait."""
        if (lane := self.open_lane(now)) is None:
            return None
        if self.by_client and call.door in ("http", "grpc"):
            return self._home(call.real_client or call.client, lane, now)
        # Under the usual servers a connection belongs to one process, so keep to it while that is no busier.
        if (last_pids := call.last_pids) is not None and (pid := last_pids.get(call.route.name)) != lane.pid:
            last = self._lane_of(pid)
            if last and last.load <= lane.load and last.is_open(now):
                return last
            last_pids[call.route.name] = lane.pid
        return lane

    def _home(self, client: str, least_loaded: Lane, now: float) -> Lane | None:
        """Return the client's lane if it is open. A client whose worker no longer serves gets a new one."""
        group = hash(client) % _CLIENT_GROUPS
        if home := self._lane_of(self._homes.get(group)):
            return home if home.is_open(now) else None
        self._homes[group] = least_loaded.pid
        return least_loaded

    def _lane_of(self, pid: int | None) -> Lane | None:
        return next((lane for lane in self.lanes if lane.pid == pid), None)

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
                if (call := self.waiting.get(number)) is None:
                    continue
                if lane := self.choose_lane(call, now):
                    del self.waiting[number]
                    self._send(call, lane, now)
                elif not self.by_client:  # with affinity, a later call's worker may be open
                    break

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
