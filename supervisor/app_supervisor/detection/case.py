"""The state machine that decides whether one worker is replaced, for one stall or for its health check.

A restart helps only if the cause is inside the process. So, short of proof, another worker must first
succeed where this one fails, and this one must then fail again. That other worker is a peer, if the app has
several, or else a trial.

    WATCHING ─▶ READY ─▶ STARTING ─▶ TESTING ─▶ CONFIRMING ─▶ REPLACED
                  ▲                     │         ▲     └─▶ LAST_PROBE ─▶ REPLACED
                  └─ RESTING ◀─ NO_BETTER ◀┘──────┘

From any stage, proof leads to REPLACED, and the end of the evidence to WATCHING.
"""

from enum import Enum, auto
from typing import NamedTuple, assert_never

from app_supervisor.detection.clock import Clock
from app_supervisor.detection.rules import Evidence

_CONVINCING = 3  # this many successes elsewhere rule out chance
_LONGEST_REST_SECONDS = 60
# These are multiples of hang_timeout.
_SETTLE = 0.3  # by then, calls that only waited for a dependency to come back would have finished too
_UNCALLED = 3  # how long a trial is kept without the call that it needs
_UNEVEN = 5  # after this long, a trial need not be prompt with every call


class Stage(Enum):
    WATCHING = auto()  # there are no grounds for a trial
    READY = auto()  # the next call starts a trial
    STARTING = auto()
    TESTING = auto()  # the other worker gets a few calls
    NO_BETTER = auto()  # it is late too, and is kept only in case it answers after all
    RESTING = auto()  # it failed, and the next trial must wait
    CONFIRMING = auto()  # it succeeded, and gets all calls but one, which probes this worker
    LAST_PROBE = auto()  # likewise, but calls were too rare to keep it
    REPLACED = auto()


class Helper(Enum):
    """The other worker."""

    NONE = auto()
    STARTING = auto()
    TRIAL = auto()
    PEER = auto()


class HelperResult(Enum):
    """How the other worker fares."""

    UNTRIED = auto()  # it has had no call that could show anything
    WAITING = auto()
    LATE = auto()  # it has had no success in good time, but may still
    FAILED = auto()
    UNEVEN = auto()  # it has had a success, but some calls wait, as with long polls or overload
    BETTER = auto()


class Probe(Enum):
    """How the last call that was sent to test this worker fares."""

    NONE = auto()  # none has been sent, or the last one showed nothing
    WAITING = auto()
    LATE = auto()
    LOST = auto()


class Situation(NamedTuple):
    """All that the machine is told."""

    evidence: Evidence
    is_called: bool = False  # a call waits for a trial
    helper: Helper = Helper.NONE
    result: HelperResult = HelperResult.UNTRIED
    successes: int = 0
    probe: Probe = Probe.NONE
    abandoned: int = 0  # calls that are still stuck in this worker, though their callers have gone
    # The app keeps no state, and this worker may hold a lock outside itself that stalls all others too.
    may_replace_anyway: bool = False


class Step(NamedTuple):
    stage: Stage
    why: str = ""  # how a trial ended, if this step ends one


_WITH_TRIAL = (Stage.STARTING, Stage.TESTING, Stage.NO_BETTER, Stage.CONFIRMING)
_TOOK_OVER = Step(Stage.REPLACED, "it did better, and took over")
_DIED = Step(Stage.RESTING, "it failed to start, or died")


class Case:
    def __init__(self, hang_timeout: float, now: float) -> None:
        self.stage = Stage.WATCHING
        self.entered_at = now
        self.failures = 0  # trials in a row that did no better
        self._hang_timeout = hang_timeout

    @property
    def needs_helper(self) -> bool:
        return self.stage in _WITH_TRIAL

    @property
    def looks_like_outage(self) -> bool:
        has_cure = self.stage in (Stage.CONFIRMING, Stage.LAST_PROBE)
        return self.stage is Stage.NO_BETTER or (self.failures > 0 and not has_cure)

    def advance(self, situation: Situation, clock: Clock) -> Step | None:
        """Take the step that `situation` calls for, if any, and return it."""
        step = self._next(situation, clock.since(self.entered_at) / self._hang_timeout)
        if step is None or step.stage is self.stage:
            return None
        self.stage, self.entered_at = step.stage, clock.now
        if step.stage is Stage.RESTING:
            self.failures += 1
        elif situation.evidence is Evidence.NONE:
            self.failures = 0
        return step

    def _next(self, seen: Situation, stayed: float) -> Step | None:
        """`stayed` is the time in this stage, in multiples of hang_timeout."""
        if self.stage is Stage.REPLACED:
            return None
        if seen.evidence is Evidence.PROOF:
            return Step(Stage.REPLACED, "the hang was proven without it, and it took over")
        if seen.evidence is Evidence.NONE:
            return Step(Stage.WATCHING, "the old worker answered again")
        if seen.may_replace_anyway and self.looks_like_outage:
            return Step(Stage.REPLACED, "it did no better, but took over in case the old worker held a lock")
        if self.needs_helper and seen.helper is Helper.NONE:
            return _DIED
        has_succeeded = seen.result in (HelperResult.BETTER, HelperResult.UNEVEN)
        match self.stage:
            case Stage.WATCHING | Stage.READY if seen.evidence is not Evidence.GROUNDS:
                return Step(Stage.WATCHING)
            case Stage.WATCHING | Stage.READY:
                if seen.helper is Helper.PEER:
                    return Step(Stage.TESTING)
                return Step(Stage.STARTING if seen.is_called else Stage.READY)
            case Stage.STARTING:
                return None if seen.helper is Helper.STARTING else Step(Stage.TESTING)
            case Stage.TESTING | Stage.NO_BETTER if has_succeeded:
                return Step(Stage.CONFIRMING)
            case Stage.TESTING | Stage.NO_BETTER | Stage.CONFIRMING if seen.result is HelperResult.FAILED:
                return Step(Stage.RESTING, "it did no better")
            case Stage.TESTING | Stage.NO_BETTER | Stage.CONFIRMING if seen.result is HelperResult.LATE:
                return Step(Stage.NO_BETTER)
            case Stage.TESTING | Stage.NO_BETTER:
                is_unused = seen.result is HelperResult.UNTRIED and stayed > _UNCALLED
                return Step(Stage.READY, "no call came that could test it") if is_unused else None
            case Stage.RESTING:
                rest = min(_LONGEST_REST_SECONDS, self._hang_timeout * 2 ** min(self.failures - 1, 20))
                return Step(Stage.READY) if stayed * self._hang_timeout >= rest else None
            case Stage.CONFIRMING:
                return _confirm(seen, stayed)
            case Stage.LAST_PROBE:
                return _TOOK_OVER if seen.probe in (Probe.LATE, Probe.LOST) else None
            case _:
                assert_never(self.stage)


def _confirm(seen: Situation, stayed: float) -> Step | None:
    if seen.result is HelperResult.BETTER or stayed > _UNEVEN:
        if seen.probe is Probe.LOST:
            return _TOOK_OVER
        if seen.probe is Probe.LATE and (seen.successes >= _CONVINCING or stayed > 1):
            return _TOOK_OVER
        # With rare calls, threads that are still stuck are proof enough, and cost no further call.
        if seen.probe is Probe.NONE and seen.abandoned > 1 and stayed > _SETTLE:
            return _TOOK_OVER
    if seen.probe is Probe.NONE and stayed > _UNCALLED:
        return Step(Stage.LAST_PROBE, "it did better, but no further call came to test the old worker")
    return None
