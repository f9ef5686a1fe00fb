"""One route's calls on the two sides of a canary, and the tests that compare them."""

import statistics
from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from app_supervisor.keeping.deploys.regressions import (
    CallResult,
    Client,
    Counts,
    Regression,
    RegressionKind,
    Side,
)
from app_supervisor.text.units import duration

# A test that is repeated after every call must ask for far stronger evidence than one that is made once.
REPEATED_CHANCE = 1e-5
SINGLE_CHANCE = 1e-3

_WINDOWS = (4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64)  # how many of the latest failures to look back over
_FEWEST_REFUSALS = 8
_NEARLY_ALL = 0.9

_TIMES_SLOWER = 2.5
_LEAST_SLOWDOWN_SECONDS = 0.01
_MOSTLY = 0.75
_WARM_UP_SECONDS = 10  # how long a route may be slow, as it is while a new worker fills its caches
_TIMING_GAP_SECONDS = 0.05  # so that a few timings span more than one pause of a busy worker
_FEWEST_TIMINGS = 5


class EndedCall(NamedTuple):
    route: str
    client: Client
    result: CallResult
    status: str
    before: Counts  # the failures when it was sent


class Timing(NamedTuple):
    ended: float
    seconds: float
    client: Client


@dataclass
class SideFigures:
    results: Counter[CallResult] = field(default_factory=Counter)
    timings: deque[Timing] = field(default_factory=lambda: deque(maxlen=100))  # of the latest successes
    _median: float | None = None  # kept, since it is read for each waiting call

    @property
    def calls(self) -> int:
        return self.results.total()

    @property
    def errors(self) -> int:
        return self.calls - self.results[CallResult.OK] - self.results[CallResult.REFUSED]

    @property
    def median(self) -> float:
        if self._median is None:
            self._median = _median(self.timings)
        return self._median

    def add_timing(self, timing: Timing) -> None:
        if not self.timings or timing.ended >= self.timings[-1].ended + _TIMING_GAP_SECONDS:
            self.timings.append(timing)
            self._median = None

    def add_late_success(self, timing: Timing) -> None:
        """A call that was counted as hung has succeeded after all, as a long poll does."""
        self.results.update({CallResult.HUNG: -1, CallResult.OK: 1})
        self.add_timing(timing)


class Comparison:
    def __init__(self, name: str, excused: Container[Client]) -> None:
        """Bad calls from the `excused` clients are no evidence."""
        self.name = name
        self.sides = SideFigures(), SideFigures()
        self.failures = Counts()
        self.held_until = 0.0  # until then, the new release gets no more of these calls
        self._excused = excused
        self._failed: deque[EndedCall] = deque(maxlen=_WINDOWS[-1])
        self._refused: deque[EndedCall] = deque(maxlen=_WINDOWS[-1])
        self._slow_since: Timing | None = None

    @property
    def has_never_worked(self) -> bool:
        return self.failures.new_bad == self.failures.new_calls

    def add(self, side: Side, call: EndedCall, seconds: float, now: float) -> None:
        figures, is_failure = self.sides[side], call.result in (CallResult.FAILED, CallResult.HUNG)
        figures.results[call.result] += 1
        if call.result is not CallResult.LOST:
            self.failures = self.failures.plus(side, is_failure)
        if call.result is CallResult.OK:
            figures.add_timing(Timing(now, seconds, call.client))
        elif side is Side.NEW and call.result is not CallResult.LOST:
            (self._failed if is_failure else self._refused).append(call)

    def find_recent_failures(self, chance: float) -> Regression | None:
        """Call this just after a failure. Only calls since those failures began are compared with them.

        The old side's earlier successes say nothing of an outage that has begun since.
        """
        failed = self._evidence(self._failed)
        for size in _WINDOWS:
            if size <= len(failed):
                counts = self.failures.since(failed[-size].before)._replace(new_bad=size)
                if counts.is_worse(chance):
                    return _regression(failed[-size:], counts)
        return None

    def find_failures(self, fewest: int, chance: float) -> Regression | None:
        """Compare all the calls so far."""
        failed = self._evidence(self._failed)
        counts = self.failures._replace(new_bad=self.failures.new_bad - len(self._failed) + len(failed))
        return _regression(failed, counts) if len(failed) >= fewest and counts.is_worse(chance) else None

    def find_refusals(self, is_last_look: bool) -> Regression | None:
        """Refusals count only if the route gives little else, as when it is gone.

        A few are expected, from clients whose sessions were in the old worker's memory.
        """
        old, new = self.sides
        refused = self._evidence(self._refused)
        bad = new.results[CallResult.REFUSED] - len(self._refused) + len(refused)
        counts = Counts(bad, new.calls, old.calls - old.results[CallResult.OK], old.calls)
        is_enough = len(refused) >= (_WINDOWS[0] if is_last_look else _FEWEST_REFUSALS)
        if is_enough and bad >= _NEARLY_ALL * new.calls and counts.is_worse(SINGLE_CHANCE):
            return _regression(refused, counts)
        return None

    def find_slowness(self, is_last_look: bool) -> Regression | None:
        """Call this after the new side has had a success."""
        regression, timings = self._compare_timings(), self.sides[Side.NEW].timings
        self._slow_since = (self._slow_since or timings[-1]) if regression else None
        if is_last_look or not self._slow_since:
            return regression
        has_lasted = timings[-1].ended >= self._slow_since.ended + _WARM_UP_SECONDS
        return regression if has_lasted else None

    def _compare_timings(self) -> Regression | None:
        new = [one for one in self.sides[Side.NEW].timings if one.client not in self._excused][-20:]
        if len(new) < _FEWEST_TIMINGS:
            return None
        old = [one for one in self.sides[Side.OLD].timings if one.ended >= new[0].ended - new[0].seconds]
        usual = _median(old)
        too_long = max(_TIMES_SLOWER * usual, usual + _LEAST_SLOWDOWN_SECONDS)
        slow = Counter(one.client for one in new if one.seconds > too_long)
        counts = Counts(slow.total(), len(new), sum(one.seconds > too_long for one in old), len(old))
        is_still_slow = min(one.seconds for one in new[-2:]) > too_long
        if not (is_still_slow and counts.new_bad >= _MOSTLY * len(new) and counts.is_worse(SINGLE_CHANCE)):
            return None
        detail = f"a median of {duration(_median(new))}, up from {duration(usual)}"
        return Regression((self.name,), RegressionKind.SLOW, counts, slow, detail, too_long)

    def _evidence(self, calls: deque[EndedCall]) -> list[EndedCall]:
        return [call for call in calls if call.client not in self._excused]


def _regression(calls: list[EndedCall], counts: Counts) -> Regression:
    results = {call.result for call in calls}
    kind = RegressionKind[results.pop().name] if len(results) == 1 else RegressionKind.FAILED_OR_HUNG
    routes = tuple(route for route, _ in Counter(call.route for call in calls).most_common())
    status = statistics.mode(call.status for call in calls)
    return Regression(routes, kind, counts, Counter(call.client for call in calls), status)


def _median(timings: Sequence[Timing]) -> float:
    return statistics.median(one.seconds for one in timings) if timings else 0
