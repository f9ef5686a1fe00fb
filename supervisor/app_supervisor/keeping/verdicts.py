"""When is a worker sick? Pure functions of what the front has seen."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from app_supervisor.config.settings import AppSettings
from app_supervisor.units import duration, size

_PATIENCE = 6  # times hang_timeout, for a silent worker that may be making progress
# A worker just past max_memory may finish its calls, but not for long, and not if it goes on growing.
_MEMORY_GRACE_SECONDS = 2
_MEMORY_MARGIN = 1.25


@dataclass
class Facts:
    """Each time is for how many seconds the thing has been so, and 0 if it is not."""

    silent: float = 0
    using_cpu: bool = False
    has_wanted_call: bool = False  # one that it has started
    wedged: float = 0
    oldest_strand: float = 0  # or call that ignores its cancellation
    key_blocked: float = 0
    memory: int = 0
    over_memory: float = 0


class Verdict(NamedTuple):
    reason: str
    summary: str
    kill: bool  # at once; if not, it is replaced and then drains


def judge(facts: Facts, app: AppSettings) -> Verdict | None:
    verdicts = [
        verdict for verdict in (_silence(facts, app), _memory(facts, app), _strands(facts, app)) if verdict
    ]
    return max(verdicts, key=lambda verdict: verdict.kill, default=None)


def _silence(facts: Facts, app: AppSettings) -> Verdict | None:
    if facts.silent < app.hang_timeout:
        return None
    spared = facts.using_cpu and facts.has_wanted_call and facts.silent < _PATIENCE * app.hang_timeout
    return Verdict("unresponsive", f"the loop has been silent for {duration(facts.silent)}", not spared)


def _memory(facts: Facts, app: AppSettings) -> Verdict | None:
    if not app.max_memory or facts.memory <= app.max_memory:
        return None
    near = facts.memory < _MEMORY_MARGIN * app.max_memory and facts.over_memory < _MEMORY_GRACE_SECONDS
    summary = (
        f"the worker and its children use {size(facts.memory)}, past max_memory of {size(app.max_memory)}"
    )
    return Verdict("memory", summary, not (near and facts.has_wanted_call))


def _strands(facts: Facts, app: AppSettings) -> Verdict | None:
    if facts.wedged >= app.hang_timeout:
        return Verdict("stranded", f"strands have kept other work out for {duration(facts.wedged)}", False)
    if facts.key_blocked >= app.hang_timeout:
        return Verdict(
            "stranded", f"a strand has kept a call from its key for {duration(facts.key_blocked)}", False
        )
    if facts.oldest_strand >= app.strand_timeout:
        return Verdict("stranded", f"a strand has lived for {duration(facts.oldest_strand)}", False)
    return None


class Clock:
    """Counts only the time for which the front was awake. If it was frozen, so may its workers have been."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._pauses: deque[tuple[float, float]] = deque(maxlen=100)

    def advance(self, now: float, expected: float) -> None:
        if now - self.now > 3 * expected:
            self._pauses.append((self.now + expected, now))
        self.now = now

    def since(self, then: float) -> float:
        """0 for a time of 0, which stands for never."""
        if not 0 < then < self.now:
            return 0
        return self.now - then - sum(end - max(start, then) for start, end in self._pauses if end > then)
