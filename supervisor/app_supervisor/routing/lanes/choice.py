"""Which of a release's workers a call goes to."""

from collections.abc import Iterable

from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.lane import Lane

# Affinity is kept for groups of addresses, so that memory has a bound and yet no client is ever forgotten.
_CLIENT_GROUPS = 4096


class LaneChoice:
    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.hold_until = 0.0  # until this time, calls wait for a replacement instead of using `lanes`
        self.by_client = False  # `affinity = "client"`
        self._homes: dict[int, int] = {}  # the pid of each client group's worker

    def open_lane(self, now: float) -> Lane | None:
        if now < self.hold_until:
            return None
        if len(self.lanes) == 1:
            return self.lanes[0] if self.lanes[0].is_open(now) else None
        return least_loaded(self.lanes, now)

    def choose_lane(self, call: Call, now: float) -> Lane | None:
        """Return the lane to which the caller must now send `call`, or None if it has to wait."""
        if (lane := self.open_lane(now)) is None:
            return None
        if self.by_client and call.door in ("http", "grpc"):
            return self._home(call.real_client or call.client, lane, now)
        # Under the usual servers a connection belongs to one process, so keep to it while that is no busier.
        if (last_pids := call.last_pids) is not None and (pid := last_pids.get(call.queue.name)) != lane.pid:
            last = pid and self._lane_of(pid)
            if last and last.load <= lane.load and last.is_open(now):
                return last
            last_pids[call.queue.name] = lane.pid
        return lane

    def _home(self, client: str, otherwise: Lane, now: float) -> Lane | None:
        """Return the client's lane if it is open. A client whose worker no longer serves gets a new one."""
        group = hash(client) % _CLIENT_GROUPS
        if home := self._lane_of(self._homes.get(group)):
            return home if home.is_open(now) else None
        self._homes[group] = otherwise.pid
        return otherwise

    def _lane_of(self, pid: int | None) -> Lane | None:
        return next((lane for lane in self.lanes if lane.pid == pid), None)


def least_loaded(lanes: Iterable[Lane], now: float) -> Lane | None:
    """Return the open lane with the fewest calls, or None. Lanes with equal loads take turns."""
    best = None
    for lane in lanes:
        if (best is None or (lane.load, lane.sent_at) < (best.load, best.sent_at)) and lane.is_open(now):
            best = lane
    return best
