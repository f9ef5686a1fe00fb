"""Calls that go round a stalled worker, while the keeper tests whether another does better."""

from dataclasses import dataclass, field

from app_supervisor.detection.orders import Diversion
from app_supervisor.routing.calls.call import Call, CallKind
from app_supervisor.routing.lanes.lane import Lane


@dataclass(eq=False)
class Detour:
    """One case's diversion, as it is carried out. The keeper sets the first part, and reads the second."""

    stalled: Lane
    order: Diversion
    to: list[Lane] = field(default_factory=list)
    screens: bool = False  # callers may see only the successes of those lanes
    lent_places: int = 0  # how many places in max_calls the stalled calls lend to diverted ones

    sent: dict[Call, Lane] = field(default_factory=dict)
    probe: Call | None = None

    @property
    def is_open(self) -> bool:
        return self.order.holds or self.order.probes or bool(self.to and self.order.room > 0)

    @property
    def holds(self) -> bool:
        """A caller who gives up often tries again at once, so that call waits until the loss is reviewed."""
        return self.order.holds or bool(self.stalled.outcomes.lost)

    def is_stuck(self, call: Call) -> bool:
        return call.endpoint is not None and call.endpoint.record in self.order.stuck

    def covers(self, call: Call) -> bool:
        if call.endpoint is None or call.ran_before:  # a trial may have just declined it
            return False
        if self.is_stuck(call):
            return True
        # Don't send streams or calls with long timeouts to a trial on a guess, since it may be stopped.
        may_last = call.endpoint.streams or call.configured_timeout or call.kind is CallKind.WEBSOCKET
        working = self.order.working
        return working is not None and not may_last and call.endpoint.record not in working

    def note_probe(self, call: Call) -> None:
        self.probe, self.order = call, self.order._replace(probes=False)

    def note_sent(self, call: Call, lane: Lane) -> None:
        self.sent[call], self.order = lane, self.order._replace(room=self.order.room - 1)
        if self.screens:
            lane.screen.calls.add(call.number)
