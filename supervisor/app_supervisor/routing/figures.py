"""One app's counts. Plain integers, since a metrics library's locks would slow every call."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable
from operator import sub
from struct import Struct
from typing import NamedTuple

from app_supervisor.detection.routes.findings import RouteWarning, SlowPlace

BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
RESTART_REASONS = (
    *("operator", "config", "recycled"),
    *("crashed", "unresponsive", "stranded", "stalled", "unhealthy", "memory"),
)
SAMPLE_SECONDS = 5
_MINUTE = 60 // SAMPLE_SECONDS
_HOUR = 60 * _MINUTE
_ENDED_WARNINGS = 200
# Errors that are the caller's own doing, or the app's considered answer.
BLAMELESS = ("app_error", "invalid_request", "unknown_handler", "too_large", "interrupted")


class Sample(NamedTuple):
    """The calls that ended in some span of time."""

    calls: int = 0
    errors: int = 0
    faults: int = 0  # the errors that are not blameless
    buckets: tuple[int, ...] = (0,) * (len(BUCKETS) + 1)
    slowest: float = 0

    @property
    def error_rate(self) -> float:
        return self.errors / (self.calls or 1)

    def latency(self, quantile: float) -> float:
        """Estimate a latency quantile by linear interpolation in its bucket, capped at the slowest call."""
        rank, low = quantile * self.calls, 0.0
        for high, count in zip(BUCKETS, self.buckets, strict=False):
            if count and rank <= count:
                return min(low + (min(high, self.slowest) - low) * rank / count, self.slowest)
            rank, low = rank - count, high
        return low if self.calls else 0.0


_NOTHING = Sample()


def _sum(samples: Iterable[Sample]) -> Sample:
    if len(some := [sample for sample in samples if sample.calls]) < 2:
        return some[0] if some else _NOTHING
    calls, errors, faults, buckets, slowest = zip(*some, strict=True)
    return Sample(
        sum(calls), sum(errors), sum(faults), tuple(map(sum, zip(*buckets, strict=True))), max(slowest)
    )


class Point(NamedTuple):
    """What the status page plots of one sample."""

    calls_per_second: float = 0
    errors_per_second: float = 0
    latency_p99: float = 0
    stranded: float = 0  # always 0 for a route


_PACKED_POINT = Struct(f"I{len(Point._fields)}f")  # after its sample's number


class _Hour:
    """The points of the last hour. One that is all zeros takes no room."""

    def __init__(self) -> None:
        self._packed = bytearray()

    def add(self, number: int, sample: Sample, stranded: int = 0) -> None:
        """Call this with every sample, since it also drops the point that has grown too old."""
        if sample.calls or stranded:
            rates = (sample.calls / SAMPLE_SECONDS, sample.errors / SAMPLE_SECONDS)
            self._packed += _PACKED_POINT.pack(number, *rates, sample.latency(0.99), stranded)
        if self._packed and _PACKED_POINT.unpack_from(self._packed)[0] <= number - _HOUR:
            del self._packed[: _PACKED_POINT.size]

    def points(self, numbers: range) -> list[Point]:
        kept = {number: values for number, *values in _PACKED_POINT.iter_unpack(self._packed)}
        return [Point(*kept.get(number, ())) for number in numbers] if kept else []


class _Minute:
    """The samples of the last minute: those that are closed, and the one that is still open."""

    def __init__(self) -> None:
        self._closed: deque[Sample] | None = None  # None while all are empty, as an idle app's are
        self._hour = _Hour()

    def _open(self) -> Sample:
        raise NotImplementedError

    def _close(self, sample: Sample) -> None:
        if sample.calls or self._closed:
            closed = self._closed or deque(maxlen=_MINUTE - 1)
            closed.appendleft(sample)
            self._closed = closed if any(one.calls for one in closed) else None

    def latest(self, calls: float = float("inf")) -> Sample:
        """Sum the newest samples, going back until they hold `calls` calls or cover the last minute."""
        taken = []
        for sample in (self._open(), *(self._closed or ())):
            taken.append(sample)
            if (calls := calls - sample.calls) <= 0:
                break
        return _sum(taken)


class Tally(_Minute):
    """The calls to one handler or HTTP route. A stream or a response is timed to its first part."""

    def __init__(self) -> None:
        super().__init__()
        self.codes = {"ok": 0}
        self.buckets = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0
        self.server_faults = 0  # app errors whose status blames the app, as UNAVAILABLE does
        self.slow_places: list[SlowPlace] = []  # the costliest first
        self.polled_at = 0.0  # when one of its calls was last seen waiting for news, as a long poll does
        # How many calls were ok by the first error since the routes' review cleared this, and by the last.
        self.ok_at_first_error: int | None = None
        self.ok_at_last_error = 0
        self._slowest = -1.0  # in the open sample; negative while that is empty
        self._before = _NOTHING  # the totals when the open sample began

    def add(self, code: str, seconds: float) -> None:
        self.codes[code] = self.codes.get(code, 0) + 1
        if code != "ok":
            self.ok_at_last_error = self.codes["ok"]
            if self.ok_at_first_error is None:
                self.ok_at_first_error = self.ok_at_last_error
        self.buckets[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds
        if seconds > self._slowest:
            self._slowest = seconds

    def totals(self) -> Sample:
        calls = sum(self.codes.values())
        errors = calls - self.codes["ok"] - self.codes.get("cancelled", 0)
        blameless = sum(self.codes.get(code, 0) for code in BLAMELESS)
        return Sample(calls, errors, errors - blameless + self.server_faults, tuple(self.buckets))

    def sample(self, number: int) -> Sample:
        """Close the open sample, and return it."""
        self._close(sample := self._open())
        self._hour.add(number, sample)
        if sample.calls:
            self._before, self._slowest = self.totals(), -1
        return sample

    def _open(self) -> Sample:
        if self._slowest < 0:
            return _NOTHING
        now, then = self.totals(), self._before
        calls, errors, faults = map(sub, now[:3], then[:3])
        return Sample(calls, errors, faults, tuple(map(sub, now.buckets, then.buckets)), self._slowest)


class Figures(_Minute):
    """One app's counts: a tally for each endpoint, its restarts, and an hour of points to plot."""

    def __init__(self) -> None:
        super().__init__()
        self.tallies: dict[str, Tally] = {}
        self.restarts = Counter(dict.fromkeys(RESTART_REASONS, 0))
        # By pool, the time that work waited in workers that are gone.
        self.past_waits = {"default": 0.0}
        self.warnings: tuple[RouteWarning, ...] = ()  # those that stand now, oldest first
        self.ended_warnings: deque[RouteWarning] = deque(maxlen=_ENDED_WARNINGS)  # for the history to take
        self.sampled_at = 0.0  # when the newest point ended, on the wall clock
        self._samples = 0

    def tally(self, handler: str) -> Tally:
        if handler not in self.tallies:
            self.tallies[handler] = Tally()
        return self.tallies[handler]

    def sample(self, stranded: int) -> None:
        """Call this every SAMPLE_SECONDS, with the most stranded calls that there were at once."""
        self._samples += 1
        self.sampled_at = time.time()
        self._close(sample := _sum([tally.sample(self._samples) for tally in self.tallies.values()]))
        self._hour.add(self._samples, sample, stranded)

    def count_restart(self, reason: str) -> None:
        self.restarts[reason] += 1

    @property
    def calls(self) -> int:
        return sum(sum(tally.codes.values()) for tally in self.tallies.values())

    @property
    def minute_seconds(self) -> float:
        """How many seconds "the last minute" really covers, to within half a sample."""
        return (min(self._samples + 1, _MINUTE) - 0.5) * SAMPLE_SECONDS

    def last_minute(self) -> tuple[Sample, float]:
        return self.latest(), self.minute_seconds

    def points(self, seconds: float, route: str = "") -> list[Point]:
        """Return the app's or one route's points for the last `seconds`, or [] after an hour with no call.

        They are SAMPLE_SECONDS apart, and the last ends at `sampled_at`.
        """
        count = min(int(seconds / SAMPLE_SECONDS), self._samples, _HOUR)
        counts = self.tallies[route] if route else self
        return counts._hour.points(range(self._samples - count + 1, self._samples + 1))

    def _open(self) -> Sample:
        return _sum([tally._open() for tally in self.tallies.values()])
