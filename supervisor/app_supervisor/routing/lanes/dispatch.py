"""The calls that wait for a worker, and those that a trial or a canary takes another way."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.calls.observer import Observer
from app_supervisor.routing.lanes.choice import LaneChoice, least_loaded
from app_supervisor.routing.lanes.detours import Detour
from app_supervisor.routing.lanes.lane import Lane


class Split(Observer, Protocol):
    """A canary, which shares the calls between its own lanes and the dispatcher's."""

    def takes(self, call: Call) -> bool: ...
    def choose_lane(self, call: Call, now: float) -> Lane | None: ...


class Dispatcher(LaneChoice):
    def __init__(self, send: Callable[[Call, Lane, float], None], turn_back: Callable[[Call], bool]) -> None:
        """`turn_back` is given each call that a detour could not take, and returns True if it refused it."""
        super().__init__()
        self.detours: list[Detour] = []
        self.split: Split | None = None
        self.is_direct = True  # there is no detour and no split, so `choose_lane` alone decides
        self.held: dict[int, Call] = {}  # the calls that wait for a detour, by number
        self.waiting: dict[int, Call] = {}
        self._send = send
        self._turn_back = turn_back

    def places_lent_to(self, call: Call) -> int:
        return sum(detour.lent_places for detour in self.detours if detour.is_open and detour.covers(call))

    def add(self, call: Call) -> None:
        is_for_canary = self.split and self.split.takes(call)
        if not is_for_canary and any(detour.covers(call) for detour in self.detours):
            self.held[call.number] = call
            self._divert(call)
        else:
            self.waiting[call.number] = call
        self.dispatch()

    def remove(self, call: Call) -> None:
        self.waiting.pop(call.number, None)
        self.held.pop(call.number, None)

    def set_split(self, split: Split | None) -> None:
        self.split, self.is_direct = split, not (self.detours or split)
        self.dispatch()

    def set_detours(self, detours: list[Detour]) -> None:
        self.detours, self.is_direct = detours, not (detours or self.split)
        for call in list(self.held.values()):
            if call.number in self.held:
                self._divert(call)
        self.dispatch()

    def _divert(self, call: Call) -> None:
        """Send a held call where the detours say, or keep it, or let it take the usual way."""
        detours, now = [detour for detour in self.detours if detour.covers(call)], monotonic()
        probing = [detour for detour in detours if detour.order.probes and detour.is_stuck(call)]
        with_room = [detour for detour in detours if detour.order.room > 0]
        if lane := least_loaded((detour.stalled for detour in probing), now):
            for detour in probing:
                if detour.stalled is lane:
                    detour.note_probe(call)
        elif lane := least_loaded((lane for detour in with_room for lane in detour.to), now):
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
        if self.waiting and (self.split or self.open_lane(now)):
            for number in sorted(self.waiting):  # oldest first
                if (call := self.waiting.get(number)) is None:
                    continue
                if lane := (self.split or self).choose_lane(call, now):
                    del self.waiting[number]
                    self._send(call, lane, now)
                elif not (self.by_client or self.split):  # or else a later call's worker may be open
                    break
