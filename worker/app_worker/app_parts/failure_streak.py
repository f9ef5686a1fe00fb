"""Tell a background task that keeps failing from one that has failed and recovered. It is given the time."""

from collections import deque

# A task keeps failing once this many runs in a row have raised, and they took this long in all.
_FAILURES, _FAILING_SECONDS = 3, 3.0
# A run is steady once it has lasted twice as long as the latest failed ones, within these bounds.
_LEAST_STEADY_SECONDS, _MOST_STEADY_SECONDS = 2.0, 120.0


class FailureStreak:
    """The runs of one task that have raised in a row. A steady run ends the streak."""

    def __init__(self) -> None:
        self._failures = 0
        self._first_began = self._last_failed = 0.0
        self._run_began: float | None = None
        self._failed_run_seconds: deque[float] = deque(maxlen=_FAILURES - 1)

    def begin_run(self, now: float) -> None:
        self._run_began = now

    def fail_run(self, now: float) -> None:
        assert self._run_began is not None
        if self.is_steady(now):
            self._failures, self._first_began = 0, now
        elif not self._failures:
            self._first_began = self._run_began
        self._failures += 1
        self._failed_run_seconds.append(now - self._run_began)
        self._last_failed, self._run_began = now, None

    def is_steady(self, now: float) -> bool:
        needed = max(_LEAST_STEADY_SECONDS, 2 * max(self._failed_run_seconds, default=0))
        return self._run_began is not None and now - self._run_began >= min(needed, _MOST_STEADY_SECONDS)

    def keeps_failing(self, now: float) -> bool:
        is_long = self._failures >= _FAILURES and self._last_failed - self._first_began >= _FAILING_SECONDS
        return is_long and not self.is_steady(now)
