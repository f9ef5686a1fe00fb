"""Sum up how another worker fares with the calls that were diverted to it, and how a probe fares."""

from collections.abc import Container, Iterable

from app_supervisor.detection.case import HelperResult, Probe
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.observations import LOSSES, Fate, SeenCall
from app_supervisor.detection.track_record import TrackRecord

_TRIAL_CALLS = 2  # the most that a trial may hold or lose before a success, so that an outage costs little
_LEAST_PATIENCE_SECONDS = 0.3


class TrialTally:
    """One round of calls to a trial, or to the app's other workers."""

    def __init__(self, hang_timeout: float) -> None:
        self.successes = 0
        self._hang_timeout = hang_timeout
        self._open: list[SeenCall] = []
        self._succeeded_at = 0.0
        # Since the last success.
        self._first_failure: SeenCall | None = None
        self._lost = 0
        self._withheld = 0

    def add(
        self, sent: Iterable[SeenCall], running: Container[int], stuck: Container[TrackRecord], now: float
    ) -> None:
        """Take in the diverted calls. Only a success of a `stuck` handler or route shows anything."""
        self._open = []
        for call in sent:
            if call.fate is Fate.WAITING or (call.fate in LOSSES and call.number in running):
                self._open.append(call)
            elif call.fate is Fate.SUCCEEDED and call.record in stuck:
                self.successes += 1
                self._succeeded_at, self._first_failure, self._lost, self._withheld = now, None, 0, 0
            elif call.fate in LOSSES or call.fate in (Fate.DECLINED, Fate.WITHHELD):
                self._first_failure = self._first_failure or call
                self._lost += call.fate in LOSSES
                self._withheld += call.fate is Fate.WITHHELD

    @property
    def room(self) -> int:
        """How many more calls a trial that has yet to succeed may be given."""
        return max(0, _TRIAL_CALLS - len(self._open) - self._lost - self._withheld)

    def result(self, clock: Clock) -> HelperResult:
        hang_timeout = self._hang_timeout
        troubled = [call for call in (self._first_failure, *self._open) if call]
        if not troubled:
            return HelperResult.BETTER if self.successes else HelperResult.UNTRIED
        oldest = min(troubled, key=lambda call: call.since)
        waited = clock.since(max(oldest.since, self._succeeded_at))
        usual = hang_timeout / 2 if oldest.record.samples and not self.successes else hang_timeout
        if self._withheld >= _TRIAL_CALLS and not self.successes:
            return HelperResult.FAILED
        if waited >= max(usual, oldest.record.too_long):
            # Its first calls may be filling a cache, so give those that still run some more time.
            may_answer = any(call.fate is Fate.WAITING or waited < hang_timeout for call in self._open)
            return HelperResult.LATE if may_answer else HelperResult.FAILED
        if not self.successes:
            return HelperResult.WAITING
        lags = any(clock.since(call.since) > _patience(call, hang_timeout) / 2 for call in self._open)
        return HelperResult.UNEVEN if lags or self._lost else HelperResult.BETTER


def judge_probe(probe: SeenCall | None, least_patience: float, hang_timeout: float, clock: Clock) -> Probe:
    if probe is None or not (probe.fate is Fate.WAITING or probe.fate in LOSSES):
        return Probe.NONE
    if clock.since(probe.since) <= max(least_patience, _patience(probe, hang_timeout)):
        return Probe.WAITING
    return Probe.LATE if probe.fate is Fate.WAITING else Probe.LOST


def _patience(call: SeenCall, hang_timeout: float) -> float:
    """How long a worker has to answer a call, once some worker has answered one like it."""
    return max(_LEAST_PATIENCE_SECONDS, hang_timeout / 10, 2 * call.record.too_long)
