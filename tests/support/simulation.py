"""Play traffic against the hang detector, with a given clock, and no process or socket.

A pattern says how a call fares in a worker. The simulation plays the rest: callers, looks, the dispatcher and
the keeper.
"""

import itertools
import math
import random
from dataclasses import dataclass, field

from app_supervisor.detection.clock import Clock
from app_supervisor.detection.detector import Detector
from app_supervisor.detection.observations import (
    Bystander,
    Fate,
    Limits,
    Look,
    Place,
    SeenApp,
    SeenCall,
    SeenDetour,
    SeenWorker,
)
from app_supervisor.detection.orders import Orders
from app_supervisor.detection.track_record import TrackRecord

HANG_TIMEOUT, TIMEOUT, START_SECONDS, TICK = 10, 60, 0.3, 0.1
TROUBLE_AT = 120.0  # the clock starts 20 s before this
FIRST_PID = 1


@dataclass(eq=False)
class Call:
    number: int
    record: TrackRecord
    arrived: float
    luck: float  # from 0 to 1, for the pattern to use
    patience: float
    sent_at: float = 0
    pid: int = 0
    fate: Fate = Fate.WAITING
    place: Place | None = None
    was_declined: bool = False

    def seen(self, is_open_stream=False):
        return SeenCall(self.number, self.record, self.arrived, self.sent_at, self.fate, 0, is_open_stream)


@dataclass
class Worker:
    pid: int
    started_at: float
    calls: list[Call] = field(default_factory=list)
    lost: list[SeenCall] = field(default_factory=list)


class Pattern:
    routes = 1
    rate = 2.0  # calls a second
    streams = False  # its calls send a first item at once, and then wait
    cancels = False  # a call ends when its caller leaves

    def serve(self, call, worker, now) -> Place | Fate:
        """Where the call waits now, or how it ends."""
        raise NotImplementedError

    def others(self, worker, now) -> list[Bystander]:
        """What is alive in the worker besides its calls."""
        return []

    def holds_lock(self, call):
        return False


@dataclass
class Detour:
    order: object
    sent: list[tuple[Call, int]] = field(default_factory=list)
    probe: Call | None = None

    def covers(self, call):
        is_untried = self.order.working is not None and call.record not in self.order.working
        return not call.was_declined and (call.record in self.order.stuck or is_untried)


class Simulation:
    def __init__(self, pattern, seed, patience=math.inf, leaving=1.0, workers=1, **limits):
        """The share `leaving` of callers give up after `patience` seconds."""
        self.pattern, self.random = pattern, random.Random(seed)
        self.patience, self.leaving = patience, leaving
        self.limits = Limits(HANG_TIMEOUT, **limits)
        self.clock, self.detector, self.orders = Clock(TROUBLE_AT - 20), Detector(), Orders()
        self.records = [TrackRecord(f"GET /{number}") for number in range(pattern.routes)]
        self.pids, self.numbers = itertools.count(FIRST_PID), itertools.count(1)
        self.serving = [Worker(next(self.pids), 1) for _ in range(workers)]
        self.trial = None
        self.held, self.detours = [], {}
        self.next_call_at = self.clock.now + self.random.random() / pattern.rate
        # What a test reads.
        self.trials, self.replaced, self.diverted = [], [], 0
        self.stuck_at = self.cured_at = self.shown_at = math.inf
        self.refusals_seen = 0

    def run(self, seconds):
        for tick in range(round((20 + seconds) / TICK)):
            self.clock.advance(self.clock.now + TICK, TICK)
            self._arrive()
            for worker in self._workers():
                self._work(worker)
            self._obey(self._review(self._observe(looks=tick % 5 == 0)))
        return self

    def _review(self, app):
        """The front skips the review of a detector at rest, so that must have nothing to order."""
        may_skip = self.detector.is_at_rest and not any(one.calls or one.lost for one in app.serving)
        orders = self.detector.review(app, self.clock)
        assert not may_skip or (orders == Orders() and self.detector.is_at_rest)
        return orders

    def _workers(self):
        return [one for one in (*self.serving, self.trial) if one and one.started_at <= self.clock.now]

    def _arrive(self):
        while self.next_call_at <= self.clock.now:
            self.next_call_at += self.random.uniform(0.8, 1.2) / self.pattern.rate
            patience = self.patience if self.random.random() < self.leaving else math.inf
            record = self.random.choice(self.records)
            record.called_at = self.clock.now
            self.held.append(Call(next(self.numbers), record, self.clock.now, self.random.random(), patience))
        self.held = [call for call in self.held if self.clock.now - call.arrived < call.patience]
        self.held = [call for call in self.held if not self._dispatch(call)]

    def _dispatch(self, call):
        """Returns whether the call was sent."""
        covering = {key: detour for key, detour in self.detours.items() if detour.covers(call)}
        for key, detour in covering.items():
            if detour.order.probes and call.record in detour.order.stuck:
                detour.probe, detour.order = call, detour.order._replace(probes=False)
                return self._send(call, key.pid)
        for detour in covering.values():
            if detour.order.room > 0 and detour.order.to:
                pid, self.diverted = detour.order.to[0], self.diverted + 1
                for one in covering.values():
                    one.sent.append((call, pid))
                    one.order = one.order._replace(room=one.order.room - 1)
                return self._send(call, pid)
        ready = [worker for worker in self._workers() if worker is not self.trial]
        if not ready or any(detour.order.holds for detour in covering.values()):
            return False
        return self._send(call, min(ready, key=lambda one: (len(one.calls), self.random.random())).pid)

    def _send(self, call, pid):
        call.pid, call.sent_at = pid, self.clock.now
        next(worker for worker in self._workers() if worker.pid == pid).calls.append(call)
        if self.pattern.streams:
            call.record.succeeded_at[pid] = self.clock.now
        return True

    def _work(self, worker):
        now = self.clock.now
        for call in list(worker.calls):
            result = self.pattern.serve(call, worker, now)
            if isinstance(result, Place):
                call.place = result
                if now >= TROUBLE_AT:
                    self.stuck_at = min(self.stuck_at, call.sent_at)
                if now - call.arrived >= TIMEOUT and not self.pattern.streams:
                    self._lose(call, worker, Fate.LEFT if call.fate is Fate.LEFT else Fate.TIMED_OUT)
                elif now - call.arrived >= call.patience:
                    call.fate = Fate.LEFT
                    if self.pattern.cancels:
                        self._lose(call, worker, Fate.LEFT)
            elif result is Fate.FAILED:
                self._lose(call, worker, result)
            else:
                self._end(call, worker, result)

    def _lose(self, call, worker, fate):
        call.fate = fate
        worker.calls.remove(call)
        worker.lost.append(call.seen(self.pattern.streams))

    def _end(self, call, worker, fate):
        worker.calls.remove(call)
        now, record = self.clock.now, call.record
        if fate is Fate.DECLINED and worker is self.trial and self.limits.keeps_state:
            call.was_declined = True
            self.held.append(call)
            return
        call.fate = fate
        self.refusals_seen += fate is Fate.DECLINED
        if fate is Fate.SUCCEEDED:
            record.succeeded_at[worker.pid] = now
            if call.sent_at >= record.sampled_at:
                record.sample(now - call.sent_at, now)
            if worker.started_at > TROUBLE_AT:
                self.cured_at = min(self.cured_at, now)

    def _observe(self, looks):
        def see(worker):
            calls = [call.seen(self.pattern.streams) for call in worker.calls]
            seen = SeenWorker(worker.pid, worker.started_at, START_SECONDS, calls, worker.lost)
            worker.lost, seen.look = [], self._look(worker) if looks else None
            return seen

        ready, detours = self._workers(), {}
        for key, detour in self.detours.items():
            sent = [
                call.seen()._replace(fate=Fate.DECLINED) if call.was_declined else call.seen()
                for call, _ in detour.sent
            ]
            running = {call for worker in ready for call in worker.calls if not call.was_declined}
            detour.sent = [(call, pid) for call, pid in detour.sent if call in running]
            is_holding = any(map(detour.covers, self.held))
            detours[key] = SeenDetour(is_holding, sent, detour.probe and detour.probe.seen())
        serving = [see(worker) for worker in ready if worker is not self.trial]
        trial = see(self.trial) if self.trial in ready else None
        return SeenApp(self.limits, serving, self.records, trial, bool(self.trial), 0, detours)

    def _look(self, worker):
        now, is_whole = self.clock.now, worker.pid in self.orders.whole_looks
        calls = [call for call in worker.calls if call.place and (is_whole or now - call.sent_at >= 0.5)]
        bystanders = [
            Bystander(call.place.waits, call.number, self.pattern.holds_lock(call)) for call in calls
        ]
        bystanders += self.pattern.others(worker, now)
        return Look(now, {call.number: call.place for call in calls}, bystanders if is_whole else None)

    def _obey(self, orders):
        now, self.orders = self.clock.now, orders
        if orders.troubles:
            self.shown_at = min(self.shown_at, now)
        if orders.trial_began:
            self.trials.append([orders.trial_began, ""])
        if orders.trial_ended:
            self.trials[-1][1] = orders.trial_ended
        for one in {one.pid: one for one in orders.replacements}.values():
            self.replaced.append((now, one))
            fresh, self.trial = self.trial or Worker(next(self.pids), now + START_SECONDS), None
            self.serving = [fresh if worker.pid == one.pid else worker for worker in self.serving]
        if not orders.wants_trial:
            self.trial = None
        elif not self.trial and not orders.replacements:
            self.trial = Worker(next(self.pids), now + START_SECONDS)
        pids = {worker.pid for worker in self._workers()}
        before, self.detours = self.detours, {}
        for key, order in orders.diversions.items():
            if key.pid in pids:
                self.detours[key] = before.get(key) or Detour(order)
                self.detours[key].order = order._replace(to=tuple(pids.intersection(order.to)))
