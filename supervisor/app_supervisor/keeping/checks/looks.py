"""Ask one worker where its calls wait, as seldom as will do, since each look holds up its loop."""

import heapq
from functools import partial
from time import monotonic
from typing import NamedTuple

from app_protos import link_pb2 as wire
from app_supervisor.detection.observations import Bystander, Look, Place, Waits
from app_supervisor.host.services import StartTask
from app_supervisor.processes.workers.worker_handle import WorkerHandle
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.lane import Lane
from app_supervisor.routing.lanes.outcomes import is_open_stream

_CALLS_PER_LOOK = 32
_LOOP_SHARE = 0.03  # the most of its time that a worker spends on looks
_ANSWER_SECONDS = 1
_SHARED = (Waits.OWN_LOCK, Waits.POOL)
# These are multiples of hang_timeout.
_FIRST_LOOK = 0.05
_WHOLE_LOOK = 0.1
_LONGEST_GAP = 0.5


class _Visit(NamedTuple):
    at: float
    credit: int  # it changes when the call's client sends something
    waits: Waits


class Looks:
    def __init__(self, process: WorkerHandle, lane: Lane, hang_timeout: float, start_task: StartTask) -> None:
        self._process = process
        self._lane = lane
        self._hang_timeout = hang_timeout
        self._start_task = start_task
        self._visits: dict[int, _Visit] = {}
        self._lost: list[int] = []  # calls that were lost before any look found them
        self._result: Look | None = None
        self._next_at = 0.0
        self._next_whole_at = 0.0

    def take(self) -> Look | None:
        """Return the look that has finished since this was last called, if one has."""
        look, self._result = self._result, None
        return look

    def is_idle(self, call: Call) -> bool:
        """Whether the call is a stream that was last seen waiting for news, or has yet to be seen."""
        visit = self._visits.get(call.number)
        return is_open_stream(call) and (
            not visit or visit.waits in (Waits.SIGNAL, Waits.SLEEP, Waits.CLIENT)
        )

    def plan(self, calls: list[Call], lost: list[int], whole: bool, now: float) -> None:
        """Start a look if one is due. `calls` are the worker's unanswered calls."""
        self._lost += (number for number in lost if number not in self._visits)
        del self._lost[:-_CALLS_PER_LOOK]
        if now < self._next_at or self._result:
            return
        self._visits = {call.number: visit for call in calls if (visit := self._visits.get(call.number))}
        due = heapq.nsmallest(_CALLS_PER_LOOK, ((self._due_at(call), call.number) for call in calls))
        numbers = [number for at, number in due if at <= now] + self._lost
        whole = whole and now >= self._next_whole_at
        if numbers or whole:
            self._lost, self._next_at = [], now + _ANSWER_SECONDS
            self._start_task(partial(self._look, wire.LookRequest(calls=numbers, whole=whole)))

    def _due_at(self, call: Call) -> float:
        """A call is looked at ever more rarely as it waits, unless it has been heard from."""
        first = _FIRST_LOOK * self._hang_timeout
        visit = self._visits.get(call.number)
        if not visit or visit.at < call.sent_at:
            return call.sent_at + first
        if visit.credit != call.credit or visit.waits in _SHARED:
            return visit.at + 2 * first
        gap = visit.at - call.sent_at
        return visit.at + (gap if is_open_stream(call) else min(gap, _LONGEST_GAP * self._hang_timeout))

    async def _look(self, request: wire.LookRequest) -> None:
        asked_at = monotonic()
        credits = {number: call.credit for number, call in self._lane.calls.items()}
        answer = await self._process.ask(wire.LOOK, _ANSWER_SECONDS, request.SerializeToString())
        if answer is None:
            return
        look, places = wire.Look.FromString(answer), {}
        for one in look.places:
            place = Place(
                one.key, _waits(one.waits), one.words, one.has_timer, one.is_queued, one.hides_holder
            )
            places.update(dict.fromkeys(one.calls, place))
        for number in {*request.calls, *places}:
            waits = places[number].waits if number in places else Waits.CLIENT
            self._visits[number] = _Visit(asked_at, credits.get(number, 0), waits)
        bystanders = [
            Bystander(_waits(one.waits), one.call, one.may_hold_lock, one.may_hold_connection, one.is_job)
            for one in look.bystanders
        ]
        self._result = Look(asked_at, places, bystanders if request.whole else None)
        pause = look.seconds / _LOOP_SHARE
        if request.whole:
            self._next_at = asked_at
            self._next_whole_at = asked_at + max(pause, _WHOLE_LOOK * self._hang_timeout)
        else:
            self._next_at = asked_at + max(pause, _FIRST_LOOK * self._hang_timeout / 2)


def _waits(kind: "wire.Look.Waits") -> Waits:
    return Waits[wire.Look.Waits.Name(kind)]
