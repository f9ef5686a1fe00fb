"""Group one worker's waiting and lost calls by where they wait.

One tenant's lock, ninety routes on one pool, and a stream before its first item are then all one thing: a
place that gains waiters and lets none through.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from app_supervisor.detection.observations import Bystander, Fate, Look, Place, SeenCall, SeenWorker, Waits
from app_supervisor.detection.track_record import TrackRecord

_LOSSES_KEPT = 256
_LOSS_MEMORY_SECONDS = 3600
# One loss on each of several routes counts if there are this many such routes, and few others that work.
_FEWEST_ROUTES = 3
_MOST_WORKING = 2  # for each route that is stuck


class Waiter(NamedTuple):
    call: SeenCall
    place: Place
    since: float  # when its wait there began
    seen_at: float  # when a look first found it there
    is_gone: bool = False  # it was lost, and the worker no longer has it


@dataclass
class Stall:
    """The calls that wait, or were lost, at one place in one worker."""

    pid: int
    waiters: list[Waiter]  # oldest first
    calls: Mapping[int, SeenCall]  # all that the worker has, wherever they wait
    records: Collection[TrackRecord]  # all of the app's
    # The last look at the whole worker, if one was taken since these calls began to wait.
    looked_at: float = 0
    bystanders: Sequence[Bystander] = field(default_factory=tuple)

    @cached_property
    def place(self) -> Place:
        """Where most of them wait."""
        return Counter(waiter.place for waiter in self.waiters).most_common(1)[0][0]

    @cached_property
    def present(self) -> list[Waiter]:
        return [waiter for waiter in self.waiters if not waiter.is_gone]

    @cached_property
    def stuck(self) -> list[Waiter]:
        """Those whose handler or route has had no success in this worker since they began to wait."""
        found = [one for one in self.waiters if one.since > self._succeeded_at(one.call.record)]
        # Users leave now and then, so a route's only loss means nothing unless most routes have one.
        counts = Counter(waiter.call.record for waiter in found)
        lone = [one for one in found if counts[one.call.record] == 1 and one.is_gone]
        lone = [one for one in lone if one.call.fate is not Fate.TIMED_OUT]
        ignored = lone
        if lone and len(counts) >= _FEWEST_ROUTES:
            successes = sorted(map(self._succeeded_at, self.records))
            for at, waiter in enumerate(lone):
                working = len(successes) - bisect(successes, waiter.since)
                if len(counts) - at >= max(_FEWEST_ROUTES, working / _MOST_WORKING):
                    ignored = lone[:at]
                    break
        numbers = {waiter.call.number for waiter in ignored}
        return [waiter for waiter in found if waiter.call.number not in numbers]

    def working_records(self) -> frozenset[TrackRecord]:
        """The handlers and routes that have had a success in this worker since the stall began."""
        return frozenset(one for one in self.records if self._succeeded_at(one) > self.stuck[0].since)

    def _succeeded_at(self, record: TrackRecord) -> float:
        return record.succeeded_at.get(self.pid, 0)


class _Sighting(NamedTuple):
    place: Place
    first_at: float
    last_at: float


class Stalls:
    """Remembers, for one worker, where each call was last seen, and which calls were lost."""

    def __init__(self) -> None:
        self._sightings: dict[int, _Sighting] = {}
        self._usual_places: dict[TrackRecord, Place] = {}  # for lost calls that no look found
        self._lost: dict[int, SeenCall] = {}  # in the order of their loss
        self._passed_at: dict[str, float] = {}  # when a call last got past each of the app's own locks
        self._whole_look = Look(0, {})

    @property
    def is_empty(self) -> bool:
        return not (self._sightings or self._lost or self._usual_places)

    def update(self, worker: SeenWorker, records: Collection[TrackRecord], now: float) -> dict[str, Stall]:
        """Take in an observation, and return the worker's stalls by their places' keys."""
        calls = {call.number: call for call in worker.calls}
        self._lost.update((call.number, call) for call in worker.lost)
        if worker.look:
            self._note(worker.look, calls)
        self._forget(worker.pid, calls, now)
        groups = defaultdict(list)
        for number, call in (calls | self._lost).items():
            if waiter := self._locate(call, is_gone=number not in calls):
                groups[waiter.place.key].append(waiter)
        stalls = {}
        for key, waiters in groups.items():
            waiters.sort(key=lambda waiter: waiter.since)
            stall = stalls[key] = Stall(worker.pid, waiters, calls, records)
            if self._whole_look.at > waiters[0].since:
                stall.looked_at, stall.bystanders = self._whole_look.at, self._whole_look.bystanders or ()
        return stalls

    def _note(self, look: Look, calls: Mapping[int, SeenCall]) -> None:
        if look.bystanders is not None:
            self._whole_look = look._replace(places={})
        for number, place in look.places.items():
            before = self._sightings.get(number)
            call = calls.get(number) or self._lost.get(number)
            if call is None or (before and number not in calls):
                continue  # where a call stood as it was cancelled shows less than an earlier look did
            self._usual_places[call.record] = place
            if before and before.place.key == place.key:
                self._sightings[number] = before._replace(place=place, last_at=look.at)
            else:
                self._sightings[number] = _Sighting(place, look.at, look.at)

    def _forget(self, pid: int, calls: Mapping[int, SeenCall], now: float) -> None:
        for number in self._sightings.keys() - calls.keys() - self._lost.keys():
            if (place := self._sightings.pop(number).place).waits is Waits.OWN_LOCK:
                self._passed_at[place.key] = now
        counts = Counter(call.record for call in self._lost.values())
        places = {number: self._place_of(call) for number, call in self._lost.items()}
        over = {
            number
            for number, call in self._lost.items()
            if self._is_over(call, places[number], pid) or call.since < now - _LOSS_MEMORY_SECONDS
        }
        # When one route works again, the others that lost a call at that place would probably work too.
        recovered = {places[number].key for number in over}
        over.update(
            number
            for number, call in self._lost.items()
            if counts[call.record] == 1 and places[number].key in recovered and number not in calls
        )
        # Of too many, keep the first, which say when it began, and the last, which say that it goes on.
        over.update(list(self._lost)[_LOSSES_KEPT // 2 : -_LOSSES_KEPT // 2])
        for number in over:
            del self._lost[number]
            if number not in calls:  # or it would seem to have got past its lock
                self._sightings.pop(number, None)
        in_use = {call.record for call in (*calls.values(), *self._lost.values())}
        self._usual_places = {one: place for one, place in self._usual_places.items() if one in in_use}

    def _is_over(self, lost: SeenCall, place: Place, pid: int) -> bool:
        if place.waits is Waits.OWN_LOCK:  # its route may work for other tenants, who have other locks
            return self._passed_at.get(place.key, 0) > lost.since
        return lost.record.succeeded_at.get(pid, 0) > lost.since

    def _place_of(self, lost: SeenCall) -> Place:
        if sighting := self._sightings.get(lost.number):
            return sighting.place
        return self._usual_places.get(lost.record) or Place(lost.record.name, Waits.OTHER)

    def _locate(self, call: SeenCall, is_gone: bool) -> Waiter | None:
        sighting = self._sightings.get(call.number)
        if sighting and (sighting.last_at >= call.since or is_gone):
            # A stream may have been idle for long before it came to this place.
            since = max(call.since, sighting.first_at) if call.is_open_stream else call.since
            waiter = Waiter(call, sighting.place, since, max(since, sighting.first_at), is_gone)
        elif is_gone and not call.is_open_stream:
            waiter = Waiter(call, self._place_of(call), call.since, call.since, is_gone)
        else:
            return None
        return waiter if _is_suspicious(waiter) else None


def _is_suspicious(waiter: Waiter) -> bool:
    """A subscriber waits for news, on a queue or a socket, and leaves when it likes. That is no stall."""
    waits = waiter.place.waits
    if waiter.call.is_open_stream and waits not in (Waits.OWN_LOCK, Waits.POOL):
        return waiter.call.record.streams_end and waits in (Waits.OUTSIDE, Waits.OTHER)
    # An upload may be part-way while the app waits for a lock, but otherwise it waits for its client.
    return waits in (Waits.OWN_LOCK, Waits.POOL) or not (waits is Waits.CLIENT or waiter.call.awaits_client)
