"""One decision in the making, and the small changes that every part of the plan makes to it."""

import math
from collections.abc import Iterable
from dataclasses import replace

from app_supervisor.keeping.plan import actions
from app_supervisor.keeping.plan.app_state import (
    AppState,
    Deploy,
    Mode,
    Release,
    Reply,
    WorkerPhase,
    WorkerState,
    backoff,
)

_LEAVING = {WorkerPhase.DRAINING, WorkerPhase.ENDING}
_NEXT_PHASES = {
    WorkerPhase.STARTING: {WorkerPhase.TRIAL, WorkerPhase.CANARY, WorkerPhase.SERVING, *_LEAVING},
    WorkerPhase.TRIAL: {WorkerPhase.SERVING, *_LEAVING},
    WorkerPhase.CANARY: {WorkerPhase.SERVING, *_LEAVING},
    WorkerPhase.SERVING: _LEAVING,
    WorkerPhase.DRAINING: {WorkerPhase.ENDING},
    WorkerPhase.ENDING: set(),
}
STAYING = tuple(phase for phase in WorkerPhase if phase not in _LEAVING)


class Draft:
    """A copy of the app's state, which the plan changes in place, and the actions that it asks for."""

    def __init__(self, app: AppState, now: float) -> None:
        self.app = replace(app, workers=dict(app.workers))
        self.now = now
        self.actions: list[actions.Action] = []

    def launch(
        self,
        release: Release,
        fresh_after: float | None,
        deploy: Deploy | None = None,
        for_trial: bool = False,
        run: Reply | None = None,
    ) -> None:
        app = self.app
        app.launched = number = app.launched + 1
        app.workers[number] = WorkerState(
            number, release, WorkerPhase.STARTING, self.now, deploy, run, for_trial
        )
        served = app.past.served
        may_be_same = not release.code and served and served.settings == release.settings
        compare_with = served.code if served and may_be_same else None
        must_be_healthy = bool(deploy and app.release.code)
        self.actions.append(actions.Launch(number, release, fresh_after, must_be_healthy, compare_with))

    def serve(self, worker: WorkerState) -> None:
        """Let a worker serve. If it has loaded code of its own, all workers are to run that."""
        app = self.app
        if worker.code is not app.release.code:
            app.release = replace(app.release, code=worker.code)
        app.past = app.past._replace(served=app.release)
        self.move(self.change(worker, release=app.release), WorkerPhase.SERVING)
        app.has_been_ready, app.start_error, app.failures, app.retry_at = True, "", 0, 0
        if app.unreplaced:
            (number, reason), app.unreplaced = app.unreplaced[0], app.unreplaced[1:]
            self.actions.append(actions.CountRestart(reason, number))

    def retire(self, worker: WorkerState) -> None:
        """Have a worker leave gracefully. A program may be at work even before it counts as started."""
        if worker.forced or (worker.phase is WorkerPhase.STARTING and not worker.is_program):
            self.move(worker, WorkerPhase.ENDING)
            return
        self.move(worker, WorkerPhase.DRAINING)
        if worker.is_program and not (self.app.stop_is_patient and self.app.mode is Mode.STOPPED):
            self.limit_drain(worker, worker.release.settings.drain_timeout)

    def limit_drain(self, worker: WorkerState, seconds: float) -> None:
        self.change(worker, cutoff=min(self.app.workers[worker.number].cutoff, self.now + seconds))

    def back_off(self, error: str) -> None:
        """Note a failed start that leaves nothing to fall back on, and set the time of the next try."""
        app = self.app
        app.failures += 1
        delay = backoff(app.failures, app.release.settings.max_backoff)
        self.report_failure(error, f"trying again in {delay:g} s")
        app.start_error, app.retry_at = error, self.now + delay
        self.answer(app.awaiting_start, error)
        app.awaiting_start = ()

    def set_running(self) -> None:
        app = self.app
        self.answer(app.awaiting_stop, "it was started again before it had stopped")
        app.mode, app.awaiting_stop, app.stop_cutoff = Mode.RUNNING, (), math.inf

    def report_failure(self, error: str, next_step: str, what: str = "failed to start") -> None:
        self.actions.append(
            actions.ReportFailure(what, error, next_step, repeated=error == self.app.start_error)
        )

    def move(self, worker: WorkerState, phase: WorkerPhase) -> None:
        if phase not in _NEXT_PHASES[before := self.app.workers[worker.number].phase]:
            raise RuntimeError(f"worker {worker.number} can't go from {before} to {phase}")
        self.change(worker, phase=phase, since=self.now)

    def change(self, worker: WorkerState, **changes: object) -> WorkerState:
        workers = self.app.workers
        workers[worker.number] = replace(workers[worker.number], **changes)  # type: ignore[arg-type]
        return workers[worker.number]

    def answer(self, replies: Iterable[Reply], error: str = "") -> None:
        self.actions += [actions.AnswerCommand(reply, error) for reply in replies]
