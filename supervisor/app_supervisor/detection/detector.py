"""One app's cases, and the one trial worker that they share."""

from typing import NamedTuple

from app_supervisor.detection.case import Helper, Stage
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.observations import HEALTH, CaseKey, SeenApp
from app_supervisor.detection.orders import Orders
from app_supervisor.detection.rules import Evidence
from app_supervisor.detection.stalls import Stalls
from app_supervisor.detection.subjects import HealthSubject, StallSubject, Subject
from app_supervisor.detection.track_record import TrackRecord


class _Outage(NamedTuple):
    """A stall for which a worker was replaced, though another did no better."""

    records: frozenset[TrackRecord]
    replaced_at: float
    pids: frozenset[int]  # the workers that served then, any of which may hold the lock


class Detector:
    def __init__(self) -> None:
        self._stalls: dict[int, Stalls] = {}  # by pid
        self._subjects: dict[CaseKey, Subject] = {}
        self._outages: list[_Outage] = []
        self._asked_for_trial = False

    @property
    def is_at_rest(self) -> bool:
        """Whether a review would do nothing, unless a worker has a call, a loss or a failing health check."""
        return not (self._subjects or self._outages) and all(one.is_empty for one in self._stalls.values())

    def review(self, app: SeenApp, clock: Clock) -> Orders:
        """Take in one observation of the app, move each case on, and return all that should now be so."""
        workers, orders = {worker.pid: worker for worker in app.serving}, Orders()
        tried = {key.pid for key, subject in self._subjects.items() if subject.case.needs_helper}
        self._open_and_close_cases(app, clock)
        for subject in self._subjects.values():
            subject.finding = subject.judge(workers[subject.key.pid], app, clock)
        ending = ""
        for subject in self._subjects.values():
            worker, helper = workers[subject.key.pid], self._find_helpers(subject, app)
            had_trial = subject.case.needs_helper
            step = subject.case.advance(subject.read(worker, helper, app, clock), clock)
            subject.order(orders, worker, app, clock)
            if subject.case.needs_helper and helper is not Helper.PEER:
                if not (orders.wants_trial or self._asked_for_trial):
                    orders.trial_began = subject.describe(clock)
                orders.wants_trial = True
            elif had_trial and (not ending or subject.case.stage is Stage.REPLACED):
                ending = step.why if step else "another of the app's workers could serve in its place"
        if self._asked_for_trial and not orders.wants_trial:
            is_there = any(pid in workers and not workers[pid].is_silent for pid in tried)
            usual = "the old worker answered again" if is_there else "the old worker stopped, or fell silent"
            orders.trial_ended = ending or usual
        self._asked_for_trial = orders.wants_trial
        self._note_outages(orders, clock)
        # Those at another place may be what these queue behind, so the incident names them too.
        orders.replacements = [
            one._replace(calls=(*one.calls, *orders.stuck[one.pid].calls)) if one.calls else one
            for one in orders.replacements
        ]
        return orders

    def _open_and_close_cases(self, app: SeenApp, clock: Clock) -> None:
        self._stalls = {worker.pid: self._stalls.get(worker.pid) or Stalls() for worker in app.serving}
        self._outages = [outage for outage in self._outages if not _has_ended(outage)]
        before, self._subjects = self._subjects, {}
        hang_timeout = app.limits.hang_timeout
        for worker in app.serving:
            if worker.health and worker.health.error:
                key = CaseKey(worker.pid, HEALTH)
                self._subjects[key] = before.get(key) or HealthSubject(key, hang_timeout, clock.now)
            stalls = self._stalls[worker.pid].update(worker, app.records, clock.now)
            for place, stall in () if worker.is_silent else stalls.items():
                key = CaseKey(worker.pid, place)
                subject = self._subjects[key] = before.get(key) or StallSubject(key, hang_timeout, clock.now)
                assert isinstance(subject, StallSubject)
                subject.stall = stall
                subject.may_replace_anyway = not app.limits.keeps_state and all(
                    worker.pid in outage.pids for outage in self._outages if subject.records & outage.records
                )

    def _find_helpers(self, subject: Subject, app: SeenApp) -> Helper:
        troubled = {
            other.key.pid
            for other in self._subjects.values()
            if other.finding.evidence is not Evidence.NONE and subject.concerns(other)
        }
        subject.helpers = [one for one in app.serving if one.pid not in troubled | {subject.key.pid}]
        if subject.helpers:
            return Helper.PEER
        if app.trial and app.trial_is_granted:
            subject.helpers = [app.trial]
            return Helper.TRIAL
        return Helper.STARTING if app.trial_is_granted else Helper.NONE

    def _note_outages(self, orders: Orders, clock: Clock) -> None:
        pids = {one.pid for one in orders.replacements if one.must_exit_soon}
        for subject in self._subjects.values():
            if isinstance(subject, StallSubject) and subject.key.pid in pids:
                self._outages.append(_Outage(subject.records, clock.now, frozenset(self._stalls)))


def _has_ended(outage: _Outage) -> bool:
    times = (at for record in outage.records for at in record.succeeded_at.values())
    return max(times, default=0) > outage.replaced_at
