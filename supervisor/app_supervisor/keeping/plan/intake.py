"""The first half of the plan: record what a command asks for, or what has happened to a worker."""

import math
from typing import assert_never

from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import (
    Deploy,
    Mode,
    Release,
    Reply,
    WorkerPhase,
    WorkerState,
    backoff,
)
from app_supervisor.keeping.plan.draft import Draft

# After this many workers in a row that lived under a second, the next start waits a little.
_SHORT_LIVES = 5


class Intake(Draft):
    def record(self, event: ev.Event) -> None:
        app = self.app
        match event:
            case ev.Start():
                self._start(event)
            case ev.Restart():
                self._restart(event)
            case ev.Stop():
                self._stop(event)
            case ev.Wake():
                self._wake(event)
            case ev.Started():
                self._started(app.workers[event.worker], event)
            case ev.StartFailed():
                self._start_failed(app.workers[event.worker], event.error)
            case ev.Unfit():
                self._unfit(event)
            case ev.Lost():
                self._lost(event)
            case ev.Gone():
                del app.workers[event.worker]
            case ev.SetWorkerCount():
                app.count, app.wants_trial = event.count, event.trial
            case ev.IdleTimeout():
                if app.mode is Mode.RUNNING and len(app.fit) >= app.count and not self._has_deploy():
                    app.mode = Mode.IDLE
            case ev.AllStarted():
                app.stop_at = self.now
            case ev.Timer():
                pass
            case _:
                assert_never(event)

    # Commands.

    def _start(self, command: ev.Start) -> None:
        app = self.app
        if command.lazily and app.mode is Mode.STOPPED:
            app.mode = Mode.IDLE
            self._answer([command.reply])
            return
        self._run()
        app.retry_at = 0
        self._await_worker(command.reply)

    def _wake(self, command: ev.Wake) -> None:
        if self.app.mode is Mode.IDLE:
            self.app.mode = Mode.RUNNING
        if command.reply:
            self._await_worker(command.reply)

    def _await_worker(self, reply: Reply) -> None:
        if self.app.in_phase(WorkerPhase.SERVING):
            self._answer([reply])
        else:
            self.app.awaiting_start += (reply,)

    def _restart(self, command: ev.Restart) -> None:
        app = self.app
        replies: tuple[Reply, ...] = (command.reply,)
        if not command.only_if_started or (app.mode is Mode.IDLE and app.release.code):
            self._run()
        elif app.mode is not Mode.RUNNING:
            self._answer(replies)
            if app.mode is not Mode.STOPPING:
                app.release = Release(command.settings)
                return
            replies = ()
        # Abandon the starts that this deploy supersedes. One that is already loading from disk could miss the
        # newest code, and one that keeps failing would only delay the deploy.
        superseded = [app.next_deploy]
        for worker in app.in_phase(WorkerPhase.STARTING):
            if (command.force and not worker.release.code) or (app.failures and not worker.deploy):
                superseded.append(worker.deploy)
                self._move(worker, WorkerPhase.ENDING)
        earlier = [deploy for deploy in superseded if deploy]
        force = command.force or any(deploy.force for deploy in earlier)
        replies += tuple(reply for deploy in earlier for reply in deploy.replies)
        app.next_deploy = Deploy(command.settings, command.reason, force, self.now, replies)
        if command.force:
            for worker in app.in_phase(WorkerPhase.DRAINING):
                self._move(worker, WorkerPhase.ENDING)

    def _run(self) -> None:
        app = self.app
        self._answer(app.awaiting_stop, "it was started again before it had stopped")
        app.mode, app.awaiting_stop, app.stop_cutoff = Mode.RUNNING, (), math.inf

    def _stop(self, command: ev.Stop) -> None:
        app = self.app
        cutoff = self.now + app.release.settings.drain_timeout
        if app.mode in (Mode.RUNNING, Mode.IDLE):
            app.mode, app.stop_at = Mode.STOPPING, cutoff if app.mode is Mode.RUNNING else self.now
        app.closed = command.why
        app.awaiting_stop += (command.reply,)
        if command.bounded:
            app.stop_cutoff = min(app.stop_cutoff, cutoff)
        if command.force:
            app.stop_at = self.now
            for worker in app.in_phase(WorkerPhase.SERVING, WorkerPhase.TRIAL, WorkerPhase.DRAINING):
                self._move(worker, WorkerPhase.ENDING)

    # Workers.

    def _started(self, worker: WorkerState, event: ev.Started) -> None:
        app = self.app
        if (
            worker.phase is not WorkerPhase.STARTING
        ):  # the keeper abandoned this start before the event arrived
            return
        worker = self._change(worker, code=event.code)
        if worker.for_trial:
            self._move(worker, WorkerPhase.TRIAL)
            return
        if not worker.release.code:
            app.deploy_error = ""
        if deploy := worker.deploy:
            app.awaiting_start += deploy.replies
            self.actions += [ev.CountRestart(reason, number) for number, reason in app.unreplaced]
            self.actions.append(ev.CountRestart(deploy.reason, None))
            app.unreplaced, app.wants_trial = (), False
            for old in app.in_phase(WorkerPhase.SERVING, WorkerPhase.TRIAL):
                self._change(old, forced=old.forced or deploy.force)
        self._serve(self._change(worker, deploy=None))

    def _start_failed(self, worker: WorkerState, error: str) -> None:
        app = self.app
        if worker.phase is not WorkerPhase.STARTING:
            return
        self._move(worker, WorkerPhase.ENDING)
        self._answer(worker.deploy.replies if worker.deploy else (), error)
        repeated = error == app.start_error
        if worker.for_trial:
            app.wants_trial = False
            next_step = "it was only a trial"
        elif worker.deploy and app.release.code:
            app.deploy_error = error
            serving = app.in_phase(WorkerPhase.SERVING)
            next_step = "the old worker goes on serving" if serving else "going back to the code that it ran"
        else:
            if worker.deploy:  # no earlier release has ever started, so keep trying this one
                app.release = worker.release
            app.failures += 1
            delay = backoff(app.failures, app.release.settings.max_backoff)
            app.start_error, app.retry_at = error, self.now + delay
            self._answer(app.awaiting_start, error)
            app.awaiting_start = ()
            next_step = f"trying again in {delay:g} s"
        self.actions.append(ev.ReportFailure(error, next_step, repeated))

    def _unfit(self, event: ev.Unfit) -> None:
        worker = self.app.workers.get(event.worker)
        if worker and worker.phase is WorkerPhase.SERVING:
            self._owe_replacement(worker, event.reason)
            self._change(
                worker,
                unfit=event.reason,
                sick_since=worker.sick_since or self.now * event.sick,
                urgent=worker.urgent or event.urgent,
                skip_stalled_calls=worker.skip_stalled_calls or event.skip_stalled_calls,
            )

    def _lost(self, event: ev.Lost) -> None:
        app = self.app
        if (worker := app.workers.get(event.worker)) is None or worker.phase is WorkerPhase.ENDING:
            return
        if worker.phase is WorkerPhase.TRIAL:
            app.wants_trial = False
        elif worker.phase is WorkerPhase.SERVING:
            self._owe_replacement(worker, event.reason)
            app.short_lives = app.short_lives + 1 if self.now - worker.since < 1 else 0
            delay = backoff(app.short_lives - _SHORT_LIVES, min(1, app.release.settings.max_backoff))
            app.retry_at = max(app.retry_at, self.now + delay)
        self._move(worker, WorkerPhase.ENDING)

    def _owe_replacement(self, worker: WorkerState, reason: str) -> None:
        """Note that the worker needs replacing. It counts as one restart, under its first fault."""
        if not worker.sick_since:
            others = tuple(entry for entry in self.app.unreplaced if entry[0] != worker.number)
            self.app.unreplaced = (*others, (worker.number, reason))
