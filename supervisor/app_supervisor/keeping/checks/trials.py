"""Join one app to the hang detector: tell it what the workers show, and carry out its orders."""

import logging
import math
from collections import deque

from app_protos.admin_pb2 import Trial
from app_protos.errors import printable
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.detector import Detector
from app_supervisor.detection.observations import (
    LOSSES,
    CaseKey,
    Fate,
    Limits,
    SeenApp,
    SeenCall,
    SeenDetour,
    SeenHealth,
    SeenWorker,
)
from app_supervisor.detection.orders import Orders, Stuck
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.host.services import StartTask
from app_supervisor.keeping.checks.looks import Looks
from app_supervisor.keeping.history import EntryKind, History, HistoryEntry
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.detours import Detour
from app_supervisor.routing.lanes.outcomes import describe
from app_supervisor.text.units import timestamp

log = logging.getLogger("app_supervisor")

_TRIALS_KEPT = 10
_REPORT_SECONDS = 1  # a worker reports its pools at least this often, when they change
_CALM_REVIEW = 0.02  # of hang_timeout: how often to review while nothing is wrong


class Trials:
    def __init__(self, queue: AppQueue, start_task: StartTask, history: History) -> None:
        self.orders = Orders()
        self.records: deque[Trial] = deque(maxlen=_TRIALS_KEPT)
        self._entry = HistoryEntry(EntryKind.TRIAL)  # the latest one's, in the history
        self._queue = queue
        self._start_task = start_task
        self._history = history
        self._detector = Detector()
        self._looks: dict[KeptWorker, Looks] = {}
        self._detours: dict[CaseKey, Detour] = {}
        self._undecided_at: dict[int, float] = {}  # by pid
        self._reviewed_at = 0.0

    def review(
        self, clock: Clock, serving: list[KeptWorker], trial: KeptWorker | None, granted: bool
    ) -> bool:
        """Mark the workers that hang for replacement, and return whether a trial is wanted.

        `granted` is whether the keeper still means to run the trial that was last asked for.
        """
        settings, before = self._queue.settings, self.orders
        is_calm = not (before.troubles or before.wants_trial)
        if is_calm and clock.now < self._reviewed_at + _CALM_REVIEW * settings.hang_timeout:
            return False
        self._reviewed_at = clock.now
        if not (trial or any(map(_has_news, serving))) and self._detector.is_at_rest:
            return False
        keeps_state = settings.workers[1] == 1 or settings.affinity == "client"
        app = SeenApp(
            Limits(settings.hang_timeout, keeps_state, settings.exclusive),
            [self._observe(worker, clock, is_serving=True) for worker in serving],
            self._queue.catalog.records.values() if self._queue.catalog else (),
            self._observe(trial, clock, is_serving=False) if trial else None,
            granted,
            self._queue.admission.full_at,
            {key: self._observe_detour(detour) for key, detour in self._detours.items()},
        )
        self.orders = self._detector.review(app, clock)
        workers = {worker.pid: worker for worker in (*serving, trial) if worker}
        self._direct_workers(workers, clock.now)
        self._direct_calls(workers, keeps_state)
        self._keep_records(before, trial)
        return self.orders.wants_trial

    def forget(self, worker: KeptWorker) -> None:
        self._looks.pop(worker, None)
        self._undecided_at.pop(worker.pid, None)

    def is_testing(self, worker: KeptWorker, now: float) -> bool:
        """Whether a trial has yet to show if a fresh worker would do better than this one."""
        if worker.pid in self.orders.stuck:
            return worker.pid in self.orders.undecided
        # Just after an outage, the worker's last report may still list strands that have finished.
        return now - self._undecided_at.get(worker.pid, -math.inf) < _REPORT_SECONDS

    # Observing.

    def _observe(self, worker: KeptWorker, clock: Clock, is_serving: bool) -> SeenWorker:
        lane, hang_timeout = worker.lane, worker.settings.hang_timeout
        seen = SeenWorker(worker.pid, worker.started_at, worker.start_seconds, lost=list(lane.outcomes.lost))
        lane.outcomes.lost.clear()
        seen.is_silent = clock.since(worker.process.slate.beat_due()) > hang_timeout / 2
        calls = [call for call in lane.calls.values() if _is_unanswered(call)]
        if is_serving and (calls or seen.lost):
            if (looks := self._looks.get(worker)) is None:
                looks = self._looks[worker] = Looks(worker.process, lane, hang_timeout, self._start_task)
            seen.look, whole = looks.take(), worker.pid in self.orders.whole_looks
            if not lane.is_late(clock.now):
                looks.plan(calls, [call.number for call in seen.lost], whole, clock.now)
            # An app may have thousands of idle streams. One matters only while it may hold a lock.
            calls = [call for call in calls if whole or not looks.is_idle(call)]
        seen.calls = list(map(_describe, calls))
        if health := worker.health:
            error = health.error and f"{worker.settings.health}, {health.error}"
            times = health.failing_since, health.failed_at, health.passed_at
            seen.health = SeenHealth(error, *times, is_crowded_out=bool(error) and _is_busy(worker))
        return seen

    def _observe_detour(self, detour: Detour) -> SeenDetour:
        sent = []
        for call, lane in list(detour.sent.items()):
            is_there = call.lane is lane
            if call.number in lane.screen.declined:
                fate = Fate.DECLINED
            else:
                fate = call.fate if is_there or call.done else Fate.DROPPED
            if fate is not Fate.WAITING and not (fate in LOSSES and is_there):
                del detour.sent[call]
            sent.append(
                describe(call, Fate.LEFT if fate is Fate.WAITING and call.client_disconnect else fate)
            )
        probe = detour.probe
        was_withdrawn = probe and not probe.done and probe.lane is not detour.stalled
        is_holding = any(map(detour.covers, self._queue.dispatcher.held.values()))
        return SeenDetour(is_holding, sent, _describe_probe(probe) if probe and not was_withdrawn else None)

    # Carrying out orders.

    def _direct_workers(self, workers: dict[int, KeptWorker], now: float) -> None:
        orders = self.orders
        self._undecided_at.update(dict.fromkeys(orders.undecided, now))
        for pid, worker in workers.items():
            worker.stuck = orders.stuck.get(pid, Stuck())
            if worker.health and pid in orders.health_checks:
                worker.health.check_soon()
        for one in orders.replacements:
            is_urgent = one.reason == "stalled"
            workers[one.pid].mark_for_replacement(
                Verdict(one.reason, one.summary, False, is_urgent, one.calls, one.must_exit_soon)
            )

    def _direct_calls(self, workers: dict[int, KeptWorker], keeps_state: bool) -> None:
        before, self._detours = self._detours, {}
        for key, order in self.orders.diversions.items():
            worker = workers[key.pid]
            detour = self._detours[key] = before.get(key) or Detour(worker.lane, order, screens=keeps_state)
            detour.order, detour.to = order, [workers[pid].lane for pid in order.to]
            stuck = [
                call for call in worker.lane.calls.values() if detour.is_stuck(call) and worker.is_stuck(call)
            ]
            detour.lent_places = sum(call.has_place for call in stuck)
            # With several workers allowed, a trial needs no loss, so a route with no record may just be slow.
            for call in stuck if order.holds and not detour.probe else ():
                if keeps_state or (call.endpoint and call.endpoint.record.samples):
                    worker.lane.withdraw_if_queued(call)
        if before or self._detours:
            self._queue.dispatcher.set_detours(list(self._detours.values()))

    def _keep_records(self, before: Orders, trial: KeptWorker | None) -> None:
        orders, app = self.orders, {"app": self._queue.name}
        if {one.kind for one in orders.troubles} - {one.kind for one in before.troubles}:
            for trouble in orders.troubles:
                log.warning("%s", trouble.full, extra=app)
        if orders.trial_began:
            why = orders.trial_began
            routes = tuple(dict.fromkeys(route for one in orders.troubles for route in one.routes))
            self._entry = HistoryEntry(
                EntryKind.TRIAL, "a fresh worker was tried", why, ended=None, routes=routes
            )
            self._history.record(self._entry)
            self.records.append(Trial(time=timestamp(self._entry.time), why=printable(why)))
            log.warning("a trial begins: %s", why, extra=app)
        if self.records and not (record := self.records[-1]).ending:
            record.pid, record.ending = trial.pid if trial else record.pid, orders.trial_ended
            if record.ending:
                log.warning("the trial has ended: %s", record.ending, extra=app)
                self._entry.end("old worker replaced" if orders.replacements else "old worker kept")
                self._entry.detail += f"; {record.ending}"
                self._history.record(self._entry)


def _has_news(worker: KeptWorker) -> bool:
    return bool(worker.lane.calls or worker.lane.outcomes.lost or (worker.health and worker.health.error))


def _is_unanswered(call: Call) -> bool:
    """Whether it is still wanted, or is work that runs on though its caller has had an error."""
    return not call.is_health_check and (not call.done or call.fate in LOSSES or call.fate is Fate.DROPPED)


def _describe(call: Call) -> SeenCall:
    if call.done:
        return describe(call, call.fate if call.fate in LOSSES else Fate.LEFT)
    return describe(call, Fate.LEFT if call.client_disconnect else Fate.WAITING)


def _describe_probe(call: Call) -> SeenCall:
    return _describe(call) if call.fate is Fate.WAITING else describe(call, call.fate)


def _is_busy(worker: KeptWorker) -> bool:
    """Whether work queues for a pool whose threads serve calls that seem healthy."""
    queues, calls = worker.process.report.queues, worker.lane.calls
    holders = (calls.get(number) for queue in queues for number in queue.holding_calls)
    return any(
        call and not (call.done or call.client_disconnect or worker.is_stuck(call)) for call in holders
    )
