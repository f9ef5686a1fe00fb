"""Look at one app's workers, several times a second, and tell its keeper what that shows."""

import logging

from app_supervisor.detection.clock import Clock
from app_supervisor.detection.orders import Trouble, TroubleKind
from app_supervisor.detection.verdicts import judge
from app_supervisor.host.services import StartTask
from app_supervisor.keeping.checks.routes import RouteChecks
from app_supervisor.keeping.checks.scaling import LoadMeter, Scaler
from app_supervisor.keeping.checks.slow_calls import SlowCalls
from app_supervisor.keeping.checks.trials import Trials
from app_supervisor.keeping.checks.vitals import Vitals
from app_supervisor.keeping.history import History
from app_supervisor.keeping.plan import modes
from app_supervisor.keeping.plan.app_state import AppState, Mode, State, WorkerPhase
from app_supervisor.keeping.plan.decide import Tell
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.deadlines import describe_holder

log = logging.getLogger("app_supervisor")


class AppChecks:
    def __init__(self, queue: AppQueue, tell: Tell, start_task: StartTask, history: History) -> None:
        self._queue = queue
        self._tell = tell
        self.trials = Trials(queue, start_task, history)
        self._routes = RouteChecks(queue)
        self._slow_calls = SlowCalls(queue, start_task)
        self._vitals: dict[KeptWorker, Vitals] = {}
        self._meter = LoadMeter()
        self._scaler = Scaler()

    def run(self, app: AppState, workers: list[KeptWorker], clock: Clock) -> tuple[Trouble, ...]:
        """Check every worker once, send the keeper any events, and return the app's current troubles."""
        watched = [worker for worker in workers if worker.process.judged and not worker.stopping]
        well = [
            worker for worker in watched if worker.state.phase is WorkerPhase.SERVING and not worker.verdict
        ]
        trial = next((worker for worker in watched if worker.state.phase is WorkerPhase.TRIAL), None)
        wants_trial = self.trials.review(clock, well, trial, app.wants_trial)
        self._vitals = {worker: self._vitals.get(worker) or Vitals(worker, self._queue) for worker in watched}
        for worker in watched:
            self._judge(worker, clock)
            self._free_calls(worker, clock.now)
        self._slow_calls.review(workers, clock.now)
        self._routes.review(clock)
        count = self._count(app, well, clock.now)
        if (count, wants_trial) != (app.count, app.wants_trial) and well:
            self._tell(modes.on_worker_count, count, wants_trial)
        if app.mode is Mode.STOPPING:
            self.tell_if_all_started()
        elif idle_timeout := self._queue.settings.idle_timeout:
            self._stop_if_idle(app, well, idle_timeout, clock.now)
        return (*self._blocked_keys(), *self.trials.orders.troubles)

    def forget(self, worker: KeptWorker) -> None:
        """Let go of a worker that is gone. An idle app has no further `run` to do that."""
        self._vitals.pop(worker, None)
        self.trials.forget(worker)
        self._slow_calls.forget(worker)
        self._meter.forget(worker)

    def tell_if_all_started(self) -> None:
        if self._queue.all_calls_started():
            self._tell(modes.on_all_started)

    def _judge(self, worker: KeptWorker, clock: Clock) -> None:
        facts = self._vitals[worker].read(clock)
        facts.left_to_trial = self.trials.is_testing(worker, clock.now)
        verdict = judge(facts, worker.settings)
        # Only a verdict to kill applies to a trial, whose strands are expected, or to a worker that is
        # already being replaced.
        if verdict and (verdict.kill or worker.state.phase is WorkerPhase.SERVING):
            worker.mark_for_replacement(verdict)

    def _free_calls(self, worker: KeptWorker, now: float) -> None:
        """Free the calls and max_calls places that a stuck worker holds, for other workers to use."""
        lane, is_draining = worker.lane, worker.state.phase is WorkerPhase.DRAINING
        others = (other for other in self._queue.dispatcher.lanes if other is not lane)
        lane.recall_if_late(now, has_alternative=any(other.is_open(now) for other in others))
        if is_draining or worker.verdict:
            worker.give_up_places()
        if is_draining:
            worker.wake()  # a client may have left, or a call come to wait behind strands

    def _count(self, app: AppState, well: list[KeptWorker], now: float) -> int:
        """Return how many workers the app should have, given its load."""
        fewest, most = app.release.settings.workers
        if fewest == most or len(well) != app.count:
            return app.count
        if not (load := self._meter.read(well, len(self._queue.calls), now)):
            return app.count
        count = max(fewest, min(most, self._scaler.advise(app.count, load, now)))
        if count != app.count:
            why = "calls wait for CPU or threads" if count > app.count else "the load has dropped"
            self._log("going from %d to %d workers: %s", app.count, count, why)
        return count

    def _stop_if_idle(self, app: AppState, well: list[KeptWorker], timeout: float, now: float) -> None:
        queue = self._queue
        is_steady = app.state is State.READY and len(app.fit) == len(well) == app.count
        if not is_steady or well[0].process.manifest.background:
            return
        calls = (call for worker in well for call in worker.lane.calls.values())
        if queue.calls or any(call.is_wanted and not call.is_health_check for call in calls):
            queue.last_active = now
        elif now - max(queue.last_active, well[-1].started_at) > timeout:
            self._log("idle for %g s; stopping until the next call", timeout)
            self._tell(modes.on_idle_timeout)

    def _blocked_keys(self) -> list[Trouble]:
        for worker in self._vitals:
            for call in worker.lane.calls.values() if worker.state.phase is WorkerPhase.DRAINING else ():
                if call.blocking_since:
                    public = "a stuck call holds a key that other calls need"
                    return [
                        Trouble(
                            TroubleKind.BLOCKED_KEY, public, f"calls need a key that {describe_holder(call)}"
                        )
                    ]
        return []

    def _log(self, message: str, *arguments: object) -> None:
        log.info(message, *arguments, extra={"app": self._queue.name})
