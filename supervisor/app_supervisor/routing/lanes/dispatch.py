"""Which worker each call goes to, and the calls that wait for one."""

from collections.abc import Callable, Iterable
from time import monotonic

from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.detours import Detour
from app_supervisor.routing.lanes.lane import Lane

# Affinity is kept for groups of addresses, so that memory has a bound and yet no client is ever forgotten.
_CLIENT_GROUPS = 4096


class Dispatcher:
    def __init__(self, send: Callable[[Call, Lane, float], None], turn_back: Callable[[Call], bool]) -> None:
        """`turn_back` is given each call that a detour could not take, and returns True if it refused it."""
        self.lanes: list[Lane] = []
        self.hold_until = 0.0  # until this time, calls wait for a replacement instead of using `lanes`
        self.detours: list[Detour] = []
        self.held: dict[int, Call] = {}  # the calls that wait for a detour, by number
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
        if (last_pids := call.last_pids) is not None and (pid := last_pids.get(call.queue.name)) != lane.pid:
            last = self._lane_of(pid)
            if last and last.load <= lane.load and last.is_open(now):
                return last
            last_pids[call.queue.name] = lane.pid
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

    def places_lent_to(self, call: Call) -> int:
        return sum(detour.lent_places for detour in self.detours if detour.is_open and detour.covers(call))

    def add(self, call: Call) -> None:
        if any(detour.covers(call) for detour in self.detours):
            self.held[call.number] = call
            self._divert(call)
        else:
            self.waiting[call.number] = call
        self.dispatch()

    def remove(self, call: Call) -> None:
        self.waiting.pop(call.number, None)
        self.held.pop(call.number, None)

    def set_detours(self, detours: list[Detour]) -> None:
        self.detours = detours
        for call in list(self.held.values()):
            if call.number in self.held:
                self._divert(call)
        self.dispatch()

    def _divert(self, call: Call) -> None:
        """Send a held call where the detours say, or keep it, or let it take the usual way."""
        detours, now = [detour for detour in self.detours if detour.covers(call)], monotonic()
        probing = [detour for detour in detours if detour.order.probes and detour.is_stuck(call)]
        with_room = [detour for detour in detours if detour.order.room > 0]
        if lane := _least_loaded((detour.stalled for detour in probing), now):
            for detour in probing:
                if detour.stalled is lane:
                    detour.note_probe(call)
        elif lane := _least_loaded((lane for detour in with_room for lane in detour.to), now):
            for detour in detours:
                if lane in detour.to:
                    detour.note_sent(call, lane)
        elif any(detour.holds for detour in detours):
            return
        del self.held[call.number]
        if lane:
            self._send(call, lane, now)
        elif not self._turn_back(call):
            self.waiting[call.number] = call

    def dispatch(self) -> None:
        """Send waiting calls to open lanes.

        This must be reentrant: a call that fails as it is sent releases its key, which dispatches the next
        call with that key.
        """
        now = monotonic()
        if self.waiting and self.open_lane(now):
            for number in sorted(self.waiting):  # oldest first
                if (call := self.waiting.get(number)) is None:
                    continue
                if lane := self.choose_lane(call, now):
                    del self.waiting[number]
                    self._send(call, lane, now)
                elif not self.by_client:  # with affinity, a later call's worker may be open
                    break


def _least_loaded(lanes: Iterable[Lane], now: float) -> Lane | None:
    """Return the open lane with the fewest calls, or None. Lanes with equal loads take turns."""
    best = None
    for lane in lanes:
        if (best is None or (lane.load, lane.sent_at) < (best.load, best.sent_at)) and lane.is_open(now):
            best = lane
    return best
