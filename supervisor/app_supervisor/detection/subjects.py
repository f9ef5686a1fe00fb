"""The two things that a case can be about: a stall, and a failing health check.

Each turns observations into the state machine's situation, and the machine's stage into orders.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from app_supervisor.detection.case import Case, Helper, HelperResult, Probe, Situation, Stage
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.observations import LOSSES, CaseKey, SeenApp, SeenDetour, SeenWorker
from app_supervisor.detection.orders import Diversion, Orders, Replacement, Stuck, Trouble, TroubleKind
from app_supervisor.detection.rules import Evidence, Finding, StallRules, judge_health, needs_whole_look
from app_supervisor.detection.stalls import Stall, Waiter
from app_supervisor.detection.track_record import TrackRecord
from app_supervisor.detection.trial_tally import TrialTally, judge_probe
from app_supervisor.text.units import duration

_START_MARGIN_SECONDS = 2
# These are multiples of hang_timeout.
_REPLACE_ANYWAY = 2.5  # a shorter outage costs no worker
_SHOWN_AFTER_LOSS = 6
# Untried routes are taken to be stuck too, once this many are, and this many times as many as work.
_NEARLY_ALL = 5
_NO_BETTER = "a fresh worker did no better, so look to what {} on"


class Subject(ABC):
    def __init__(self, key: CaseKey, hang_timeout: float, now: float) -> None:
        self.key = key
        self.case = Case(hang_timeout, now)
        self.finding = Finding(Evidence.NONE)
        self.helpers: Sequence[SeenWorker] = ()  # the trial, or the app's other workers
        self._hang_timeout = hang_timeout

    @abstractmethod
    def judge(self, worker: SeenWorker, app: SeenApp, clock: Clock) -> Finding: ...

    @abstractmethod
    def concerns(self, other: "Subject") -> bool:
        """Whether `other` shows that its worker has the same trouble, and so can't serve as a peer."""

    @abstractmethod
    def read(self, worker: SeenWorker, helper: Helper, app: SeenApp, clock: Clock) -> Situation: ...

    @abstractmethod
    def order(self, orders: Orders, worker: SeenWorker, app: SeenApp, clock: Clock) -> None: ...

    @abstractmethod
    def describe(self, clock: Clock) -> str:
        """Say why a trial is needed."""


class StallSubject(Subject):
    stall: Stall  # the detector sets this before each review
    may_replace_anyway = False  # likewise: no worker has been replaced in this outage

    def __init__(self, key: CaseKey, hang_timeout: float, now: float) -> None:
        super().__init__(key, hang_timeout, now)
        self.records = frozenset[
            TrackRecord
        ]()  # the handlers and routes whose success elsewhere would be proof
        self._rules = StallRules()
        self._tally = TrialTally(hang_timeout)
        self._probe = Probe.NONE

    def judge(self, worker: SeenWorker, app: SeenApp, clock: Clock) -> Finding:
        stuck = self.stall.stuck
        self.records = frozenset(waiter.call.record for waiter in stuck)
        if app.limits.keeps_state:
            # In an outage, routes that only queue for its threads would succeed in a fresh worker, until that
            # one's threads filled too. So they count only once the route that fills them is called no more.
            cause = frozenset(waiter.call.record for waiter in stuck if not waiter.place.is_queued)
            if any(clock.since(record.called_at) < self._hang_timeout for record in cause):
                self.records = cause
        peer_works = any(
            waiter.call.record.succeeded_at.get(peer.pid, 0) > waiter.since
            for peer in app.serving
            for waiter in stuck[:1]
        )
        finding = self._rules.judge(self.stall, app.limits, clock, app.refused_at, peer_works)
        if app.limits.exclusive and finding.evidence is Evidence.GROUNDS:
            return Finding(Evidence.SUSPECT)
        if not stuck and self.case.stage is not Stage.WATCHING and finding.evidence is Evidence.SUSPECT:
            return Finding(Evidence.NONE)  # some calls are still stuck, but there is nothing left to test
        return finding

    def concerns(self, other: Subject) -> bool:
        return isinstance(other, StallSubject) and not self.records.isdisjoint(other.records)

    def read(self, worker: SeenWorker, helper: Helper, app: SeenApp, clock: Clock) -> Situation:
        detour, stage = app.detours.get(self.key, SeenDetour()), self.case.stage
        if self.case.needs_helper:
            running = {call.number for one in self.helpers for call in one.calls}
            self._tally.add(detour.sent, running, self.records, clock.now)
        else:
            self._tally = TrialTally(self._hang_timeout)
        probe = detour.probe if detour.probe and detour.probe.since >= self.case.entered_at else None
        least_patience = self._hang_timeout if stage is Stage.LAST_PROBE else 0
        self._probe = judge_probe(probe, least_patience, self._hang_timeout, clock)
        return Situation(
            self.finding.evidence,
            is_called=detour.is_holding,
            helper=helper,
            result=self._tally.result(clock),
            successes=self._tally.successes,
            probe=self._probe,
            abandoned=sum(not one.is_gone and one.call.fate in LOSSES for one in self.stall.stuck),
            may_replace_anyway=self.may_replace_anyway
            and self._waited(clock) >= _REPLACE_ANYWAY * self._hang_timeout,
        )

    def order(self, orders: Orders, worker: SeenWorker, app: SeenApp, clock: Clock) -> None:
        stall, stage = self.stall, self.case.stage
        if needs_whole_look(stall, app.limits, clock):
            orders.whole_looks.add(worker.pid)
        if self.finding.evidence is Evidence.NONE:
            return
        records = frozenset(waiter.call.record for waiter in stall.stuck)
        stuck = Stuck(records, frozenset(waiter.call.number for waiter in stall.present))
        for one in [worker, *self.helpers] if self.case.looks_like_outage else [worker]:
            before = orders.stuck.get(one.pid, Stuck())
            orders.stuck[one.pid] = Stuck(before.records | stuck.records, before.calls | stuck.calls)
        if stage is Stage.REPLACED:
            orders.replacements.append(self._replacement(clock))
            return
        if stage is not Stage.RESTING and self.records and not app.limits.exclusive:
            orders.diversions[self.key] = self._diversion(worker, app, clock)
        if self._is_undecided(app, clock):
            orders.undecided.add(worker.pid)
        if stall.present or clock.since(stall.waiters[-1].since) < _SHOWN_AFTER_LOSS * self._hang_timeout:
            orders.troubles.append(self._trouble(worker, app, clock))

    def describe(self, clock: Clock) -> str:
        return f"{self._symptom(clock)}{self._where(', and wait')}; {self.finding.why}"

    def _diversion(self, worker: SeenWorker, app: SeenApp, clock: Clock) -> Diversion:
        to = tuple(helper.pid for helper in self.helpers)
        diversion = Diversion(self.records, self._working(), to, holds=True)
        match self.case.stage:
            case Stage.READY:
                return diversion
            case Stage.STARTING:
                return diversion._replace(holds=not self._starts_slowly(worker, clock))
            case Stage.TESTING:
                is_trial = not to or self.helpers[0] is app.trial or app.limits.keeps_state
                return diversion._replace(room=self._tally.room if is_trial else math.inf)
            case Stage.CONFIRMING:
                return diversion._replace(room=math.inf, probes=self._probe is Probe.NONE)
            case Stage.LAST_PROBE:
                return Diversion(self.records, probes=self._probe is Probe.NONE)
        return Diversion(self.records)

    def _working(self) -> frozenset[TrackRecord] | None:
        """A stall of very many routes may be long over before one of them is called again."""
        if len(self.records) < _NEARLY_ALL or self.case.failures:
            return None
        working = self.stall.working_records() - self.records
        return working if len(self.records) >= _NEARLY_ALL * len(working) else None

    def _starts_slowly(self, worker: SeenWorker, clock: Clock) -> bool:
        """A trial's start-up may be waiting for the same dependency as the calls."""
        allowance = _START_MARGIN_SECONDS + 1.5 * worker.start_seconds
        return self.case.stage is Stage.STARTING and clock.since(self.case.entered_at) > allowance

    def _is_undecided(self, app: SeenApp, clock: Clock) -> bool:
        if self.case.stage in (Stage.STARTING, Stage.TESTING, Stage.NO_BETTER):
            return True
        if self.case.stage is Stage.CONFIRMING:
            return clock.since(self.case.entered_at) < self._hang_timeout / 10
        quiet_for = min((clock.since(record.called_at) for record in self.records), default=math.inf)
        return not app.limits.exclusive and quiet_for < self._hang_timeout * (
            6 if self.case.failures else 0.5
        )

    # Words.

    def _waited(self, clock: Clock) -> float:
        return clock.since((self.stall.stuck or self.stall.waiters)[0].since)

    def _where(self, lead: str) -> str:
        return f"{lead} in {self.stall.place.words}" if self.stall.place.words else ""

    def _symptom(self, clock: Clock) -> str:
        names = _name_routes(self.stall.stuck or self.stall.waiters)
        if len(self.stall.waiters) == 1 and self.stall.present:
            return f"a call to {names} has not finished in {duration(self._waited(clock))}"
        return f"{'' if self.stall.stuck else 'some '}calls to {names} have stopped finishing"

    def _trouble(self, worker: SeenWorker, app: SeenApp, clock: Clock) -> Trouble:
        kind = TroubleKind.STALL
        if self.case.looks_like_outage or self._starts_slowly(worker, clock):
            kind, rest = TroubleKind.OUTAGE, _NO_BETTER.format("they depend")
        elif self.case.stage is not Stage.WATCHING:
            rest = "new calls will show whether a fresh worker does better"
        elif app.limits.exclusive:
            rest = "only a restart can show whether that helps"
        else:
            rest = "nothing yet shows that the worker is at fault"
        symptom, lead = self._symptom(clock), ", and waits" if len(self.stall.waiters) == 1 else ", and wait"
        waiters = self.stall.stuck or self.stall.waiters
        full = f"{symptom}{self._where(lead)}; {rest}"
        return Trouble(kind, f"{symptom}; {rest}", full, _routes_of(waiters), waiters[0].since)

    def _replacement(self, clock: Clock) -> Replacement:
        is_proven = self.finding.evidence is Evidence.PROOF
        waiters = self.stall.waiters if is_proven else self.stall.stuck
        names, count, waited = _name_routes(waiters), len(waiters), duration(clock.since(waiters[0].since))
        is_anyway = not (is_proven or self._tally.successes) and self._probe is Probe.NONE
        lead = f"{names} has answered none of {count} calls in {waited}"
        if is_proven:
            summary = f"{count} calls to {names} have waited up to {waited} for a lock that has no holder"
        elif is_anyway:
            summary = f"{lead}, nor does another worker, perhaps for a lock that this one holds"
        else:
            summary = f"{lead}, but does in another worker"
        numbers = tuple(waiter.call.number for waiter in waiters)
        return Replacement(self.key.pid, "stalled", summary, numbers, must_exit_soon=is_anyway)


def _routes_of(waiters: Sequence[Waiter]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(waiter.call.record.name for waiter in waiters))


def _name_routes(waiters: Sequence[Waiter]) -> str:
    first, *others = _routes_of(waiters)
    return f"a group of {len(others) + 1} routes (the first was {first})" if others else first


class HealthSubject(Subject):
    def judge(self, worker: SeenWorker, app: SeenApp, clock: Clock) -> Finding:
        assert worker.health
        return judge_health(worker.health, clock.since(worker.started_at), app.limits)

    def concerns(self, other: Subject) -> bool:
        return isinstance(other, HealthSubject)

    def read(self, worker: SeenWorker, helper: Helper, app: SeenApp, clock: Clock) -> Situation:
        assert worker.health
        others = [one.health for one in self.helpers if one.health]
        result = HelperResult.WAITING
        if any(health.error for health in others):
            result = HelperResult.FAILED
        elif any(health.passed_at > worker.health.failing_since for health in others):
            result = HelperResult.BETTER
        fails_again = worker.health.failed_at > self.case.entered_at and not worker.health.is_crowded_out
        probe = Probe.LOST if fails_again else Probe.WAITING
        return Situation(self.finding.evidence, is_called=True, helper=helper, result=result, probe=probe)

    def order(self, orders: Orders, worker: SeenWorker, app: SeenApp, clock: Clock) -> None:
        assert worker.health
        if self.case.stage is Stage.REPLACED:
            orders.replacements.append(Replacement(worker.pid, "unhealthy", self.describe(clock)))
            return
        has_failed_once = worker.health.failed_at == worker.health.failing_since
        if has_failed_once or self.case.stage is Stage.CONFIRMING:
            orders.health_checks.add(worker.pid)
        if self.case.stage is Stage.TESTING:
            orders.health_checks.update(helper.pid for helper in self.helpers)
        is_no_better = self.case.looks_like_outage or (app.limits.exclusive and not worker.health.passed_at)
        rest = f"; {_NO_BETTER.format('it depends')}" if is_no_better else ""
        public, full = f"its health check fails{rest}", f"{self.describe(clock)}{rest}"
        orders.troubles.append(
            Trouble(TroubleKind.UNHEALTHY, public, full, since=worker.health.failing_since)
        )

    def describe(self, clock: Clock) -> str:
        return f"its health check, {self.finding.why}"
