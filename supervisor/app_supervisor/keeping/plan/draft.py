"""A keeper's next state while it is being worked out, and the steps that both halves of the plan take."""

from collections.abc import Iterable
from dataclasses import replace

from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import AppState, Mode, Release, Reply, WorkerPhase, WorkerState


class Draft:
    def __init__(self, app: AppState, now: float, actions: list[ev.Action]) -> None:
        """The steps change `app` in place, and append to `actions`."""
        self.app = app
        self.now = now
        self.actions = actions

    def _has_deploy(self) -> bool:
        return bool(self.app.deploying or (self.app.next_deploy and self.app.mode is Mode.RUNNING))

    def _move(self, worker: WorkerState, phase: WorkerPhase) -> None:
        self._change(worker, phase=phase, since=self.now)

    def _change(self, worker: WorkerState, **changes: object) -> WorkerState:
        workers = self.app.workers
        workers[worker.number] = replace(workers[worker.number], **changes)  # type: ignore[arg-type]
        return workers[worker.number]

    def _answer(self, replies: Iterable[Reply], error: str = "") -> None:
        self.actions += [ev.AnswerCommand(reply, error) for reply in replies]

    def _serve(self, worker: WorkerState) -> None:
        """Let a worker serve. If it has loaded code of its own, all workers are to run that."""
        app = self.app
        if worker.code is not worker.release.code:
            app.release = Release(worker.release.settings, worker.code)
        self._move(self._change(worker, release=app.release), WorkerPhase.SERVING)
        app.has_been_ready, app.start_error, app.failures, app.retry_at = True, "", 0, 0
        if app.unreplaced:
            (number, reason), app.unreplaced = app.unreplaced[0], app.unreplaced[1:]
            self.actions.append(ev.CountRestart(reason, number))
