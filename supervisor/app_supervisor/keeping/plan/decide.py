"""Every transition of an app and of its workers, as one pure function. It is given the time.

`decide` takes two steps, which this file has in order. First it records the event: what a command asks for,
or what has happened to a worker. Then, whatever the event was, it starts, promotes and retires workers until
they match what is wanted. The rules:

- A worker that serves is never given up for one that has not started, unless the app is exclusive.
- Only a deploy loads code from disk, and it proves one worker before it replaces the others.
- A worker that is lost is replaced at once. Any other start waits while too many workers are draining.
- Calls wait for a worker only while there is reason to expect one. After a failed start they fail fast.
- A worker's phase only moves forward, as `_NEXT_PHASES` allows. `Gone` removes it from any phase.

The app's mode changes like this. What `status` shows is derived from it and the phases (`AppState.state`).

    any      -> RUNNING   Start or Restart
    STOPPED  -> IDLE      a lazy Start
    IDLE     -> RUNNING   Wake
    RUNNING  -> IDLE      IdleTimeout, unless a worker is missing or a deploy is under way
    RUNNING  -> STOPPING  Stop; from IDLE too
    STOPPING -> STOPPED   AllStarted, or drain_timeout has passed; at once if forced or idle
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import assert_never

from app_supervisor.keeping.plan import events as ev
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

_NEXT_PHASES = {
    WorkerPhase.STARTING: {WorkerPhase.TRIAL, WorkerPhase.SERVING, WorkerPhase.ENDING},
    WorkerPhase.TRIAL: {WorkerPhase.SERVING, WorkerPhase.DRAINING, WorkerPhase.ENDING},
    WorkerPhase.SERVING: {WorkerPhase.DRAINING, WorkerPhase.ENDING},
    WorkerPhase.DRAINING: {WorkerPhase.ENDING},
    WorkerPhase.ENDING: set(),
}

# How many workers may be draining, for each one that serves, when another starts.
_DRAINING_FOR_A_RESTART = 2
_DRAINING_FOR_A_RECOVERY = 4
# An exclusive app serves nobody until its sick worker has gone, so that worker's calls get only this long.
_URGENT_DRAIN_SECONDS = 0.3
# After this many workers in a row that lived under a second, the next start waits a little.
_SHORT_LIVES = 5


def decide(app: AppState, event: ev.Event, now: float) -> tuple[AppState, list[ev.Action]]:
    """Return the app's next state, and what its keeper must do. `app` is not changed."""
    decision = _Decision(app, now)
    decision.record(event)
    decision.reconcile()
    return decision.app, decision.actions


def next_timer(app: AppState, now: float) -> float:
    """Return the time at which `decide` next needs a Timer event, or infinity."""
    times = (app.retry_at, app.stop_at if app.mode is Mode.STOPPING else 0)
    return min((time for time in times if time > now), default=math.inf)


class _Decision:
    """A copy of the app's state, which the methods change in place, and the actions that they ask for."""

    def __init__(self, app: AppState, now: float) -> None:
        self.app = replace(app, workers=dict(app.workers))
        self.now = now
        self.actions: list[ev.Action] = []

    # Step 1: record the event.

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
                if app.mode is Mode.RUNNING and len(app.fit) >= app.count and not app.has_deploy:
                    app.mode = Mode.IDLE
            case ev.AllStarted():
                app.stop_at = self.now
            case ev.Timer():
                pass
            case _:
                assert_never(event)

    # Step 1, for commands.

    def _start(self, command: ev.Start) -> None:
        app = self.app
        if command.lazily and app.mode is Mode.STOPPED:
            app.mode = Mode.IDLE
            self._answer([command.reply])
            return
        self._set_running()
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
            self._set_running()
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

    def _set_running(self) -> None:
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

    # Step 1, for what happens to workers.

    def _started(self, worker: WorkerState, event: ev.Started) -> None:
        app = self.app
        if worker.phase is not WorkerPhase.STARTING:
            return  # the keeper abandoned this start before the event arrived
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
                sick_since=worker.sick_since or (self.now if event.sick else 0),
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

    # Step 2: make the workers match what is wanted.

    def reconcile(self) -> None:
        app = self.app
        if app.mode is Mode.STOPPING and self.now >= app.stop_at:
            self._finish_stopping()
        fewest, most = app.release.settings.workers
        if app.mode in (Mode.STOPPED, Mode.IDLE):
            self._wind_down()
            app.count = fewest
            return
        app.count = max(fewest, min(app.count, most))
        self._promote_trial()
        self._retire_surplus()
        if len(app.fit) >= app.count:
            self._answer(app.awaiting_start)
            app.awaiting_start, app.unreplaced = (), ()
            app.failures, app.start_error = 0, ""
        self._begin_deploy()
        self._fill()
        self._keep_trial()

    def _finish_stopping(self) -> None:
        """Mark the app stopped, and forget its pinned code so that its next start loads what is on disk."""
        app = self.app
        for deploy in (app.next_deploy, app.deploying and app.deploying.deploy):
            app.awaiting_start += deploy.replies if deploy else ()
        app.mode, app.release, app.next_deploy = Mode.STOPPED, Release(app.newest_settings), None
        app.failures, app.short_lives, app.retry_at, app.deploy_error = 0, 0, 0, ""

    def _wind_down(self) -> None:
        app = self.app
        for worker in app.in_phase(WorkerPhase.STARTING, WorkerPhase.SERVING, WorkerPhase.TRIAL):
            self._retire(worker)
        for worker in app.in_phase(WorkerPhase.DRAINING):
            self._change(worker, cutoff=min(worker.cutoff, app.stop_cutoff))
        self._answer(app.awaiting_start, "the app was stopped before its worker had started")
        app.awaiting_start, app.unreplaced, app.wants_trial = (), (), False
        if not app.workers:
            self._answer(app.awaiting_stop)
            app.awaiting_stop = ()

    def _promote_trial(self) -> None:
        """Use a trial in place of a missing worker, which is quicker than starting another."""
        app = self.app
        for worker in app.trials:
            if worker.release is app.release and app.missing > 0:
                app.wants_trial = False
                worker = self._change(worker, for_trial=False)
                if worker.phase is WorkerPhase.TRIAL:
                    self._serve(worker)

    def _retire_surplus(self) -> None:
        app = self.app
        for worker in app.in_phase(WorkerPhase.STARTING):
            outdated = worker.release is not app.release
            if not worker.deploy and (outdated or (not worker.for_trial and app.missing < 0)):
                self._retire(worker)
        fit = app.fit
        worst_first = sorted(
            app.in_phase(WorkerPhase.SERVING),
            key=lambda worker: (not worker.sick_since, worker in fit, -worker.number),
        )
        for worker in worst_first[: -app.count]:
            self._retire(worker)

    def _begin_deploy(self) -> None:
        app, deploy = self.app, self.app.next_deploy
        if not deploy or app.mode is not Mode.RUNNING or app.is_loading_from_disk:
            return
        is_served = any(not worker.sick_since for worker in app.in_phase(WorkerPhase.SERVING))
        if is_served and not deploy.force and not self._has_room(_DRAINING_FOR_A_RESTART):
            return
        if self._is_clear_to_start(deploy.force):
            app.next_deploy = None
            self._launch(Release(deploy.settings), deploy.asked_at, deploy=deploy)

    def _fill(self) -> None:
        """Start workers until the app has as many as it needs."""
        app = self.app
        if self.now < app.retry_at:
            return
        serving = app.in_phase(WorkerPhase.SERVING)
        # A deploy starts its own worker. Only a lost or unfit one is replaced meanwhile, in case the deploy
        # fails.
        if app.has_deploy and (not app.unreplaced or not app.release.code or app.is_exclusive):
            return
        while app.missing > 0 and (app.release.code or not app.is_loading_from_disk):
            if len(serving) + len(app.replacements) >= app.release.settings.workers[0]:
                recycling = {worker.unfit for worker in serving} - {""} == {"recycled"}
                if not self._has_room(_DRAINING_FOR_A_RESTART if recycling else _DRAINING_FOR_A_RECOVERY):
                    return
            if not self._is_clear_to_start(force=False):
                return
            is_recovery = app.release.code and not app.failures and (serving or app.unreplaced)
            self._launch(app.release, None if is_recovery else self.now)

    def _keep_trial(self) -> None:
        app = self.app
        wanted = app.wants_trial and app.release.code and not app.is_exclusive
        for worker in app.trials:
            if not wanted or worker.release is not app.release:
                self._retire(worker)
        if wanted and not app.trials and app.fit and self._has_room(_DRAINING_FOR_A_RECOVERY):
            self._launch(app.release, None, for_trial=True)

    def _has_room(self, draining_each: int) -> bool:
        """Whether few enough workers are draining for another to start.

        If too many are, tell them to stop waiting for their stalled calls.
        """
        draining = self.app.in_phase(WorkerPhase.DRAINING)
        if len(draining) < draining_each * self.app.count:
            return True
        for worker in draining:
            self._change(worker, skip_stalled_calls=True)
        return False

    def _is_clear_to_start(self, force: bool) -> bool:
        """Whether a worker may start now.

        An exclusive app's workers must be gone first, so this retires them.
        """
        app = self.app
        if not app.is_exclusive or not app.workers:
            return True
        for worker in app.in_phase(WorkerPhase.STARTING, WorkerPhase.SERVING, WorkerPhase.TRIAL):
            self._retire(worker)
        for worker in app.in_phase(WorkerPhase.DRAINING):
            seconds = worker.release.settings.drain_timeout
            cutoff = self.now + (min(seconds, _URGENT_DRAIN_SECONDS) if worker.urgent else seconds)
            worker = self._change(worker, cutoff=min(worker.cutoff, cutoff))
            if force:
                self._move(worker, WorkerPhase.ENDING)
        return False

    # The changes that both steps make.

    def _launch(
        self,
        release: Release,
        fresh_after: float | None,
        deploy: Deploy | None = None,
        for_trial: bool = False,
    ) -> None:
        app = self.app
        app.launched = number = app.launched + 1
        app.workers[number] = WorkerState(number, release, WorkerPhase.STARTING, self.now, deploy, for_trial)
        self.actions.append(ev.Launch(number, release, fresh_after, bool(deploy and app.release.code)))

    def _retire(self, worker: WorkerState) -> None:
        at_once = worker.forced or worker.phase is WorkerPhase.STARTING
        self._move(worker, WorkerPhase.ENDING if at_once else WorkerPhase.DRAINING)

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

    def _move(self, worker: WorkerState, phase: WorkerPhase) -> None:
        if phase not in _NEXT_PHASES[before := self.app.workers[worker.number].phase]:
            raise RuntimeError(f"worker {worker.number} can't go from {before} to {phase}")
        self._change(worker, phase=phase, since=self.now)

    def _change(self, worker: WorkerState, **changes: object) -> WorkerState:
        workers = self.app.workers
        workers[worker.number] = replace(workers[worker.number], **changes)  # type: ignore[arg-type]
        return workers[worker.number]

    def _answer(self, replies: Iterable[Reply], error: str = "") -> None:
        self.actions += [ev.AnswerCommand(reply, error) for reply in replies]
