"""One app's counts. Plain integers, since a metrics library's locks would slow every call."""

from bisect import bisect_left
from collections import Counter, deque
from typing import NamedTuple

BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
RESTART_REASONS = (
    *("operator", "config", "recycled"),
    *("crashed", "unresponsive", "stranded", "stalled", "unhealthy", "memory"),
)
SAMPLE_SECONDS = 5


class Tally:
    """One handler's calls. A stream or an ASGI response is timed to its first item."""

    def __init__(self) -> None:
        self.codes = {"ok": 0}
        self.buckets = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0

    def add(self, code: str, seconds: float) -> None:
        self.codes[code] = self.codes.get(code, 0) + 1
        self.buckets[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


class Sample(NamedTuple):
    """Totals at one time, or the difference of two such."""

    calls: int = 0
    errors: int = 0
    buckets: tuple[int, ...] = (0,) * (len(BUCKETS) + 1)
    stranded: int = 0

    def since(self, earlier: "Sample") -> "Sample":
        buckets = tuple(now - then for now, then in zip(self.buckets, earlier.buckets, strict=True))
        return Sample(self.calls - earlier.calls, self.errors - earlier.errors, buckets, self.stranded)

    def latency(self, quantile: float) -> float:
        """Estimated as Prometheus does, by a straight line within the bucket."""
        rank, low = quantile * self.calls, 0.0
        for high, count in zip(BUCKETS, self.buckets, strict=False):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank, low = rank - count, high
        return low if self.calls else 0.0


class Figures:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        self.restarts = Counter(dict.fromkeys(RESTART_REASONS, 0))
        # By pool, the time that work waited in workers that are gone.
        self.past_waits = {"default": 0.0}
        self.history = deque([Sample()], maxlen=61)  # five minutes

    def tally(self, handler: str) -> Tally:
        if handler not in self.tallies:
            self.tallies[handler] = Tally()
        return self.tallies[handler]

    def totals(self, stranded: int = 0) -> Sample:
        tallies = self.tallies.values()
        calls = sum(sum(tally.codes.values()) for tally in tallies)
        if (calls, stranded) == (self.history[-1].calls, self.history[-1].stranded):
            return self.history[-1]  # so that an idle app's history costs nothing
        fine = sum(tally.codes["ok"] + tally.codes.get("cancelled", 0) for tally in tallies)
        buckets = tuple(map(sum, zip(Sample().buckets, *(tally.buckets for tally in tallies), strict=True)))
        return Sample(calls, calls - fine, buckets, stranded)

    def last_minute(self) -> tuple[Sample, float]:
        """With the seconds that it covers, to within one sample's."""
        steps = min(len(self.history), 60 // SAMPLE_SECONDS)
        return self.totals().since(self.history[-steps]), (steps - 0.5) * SAMPLE_SECONDS
