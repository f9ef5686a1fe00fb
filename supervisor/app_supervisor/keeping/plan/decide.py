"""Every decision of a keeper, as one pure function. It does no I/O, and is given the time.

`decide` first records the event (`intake.py`), and then works out what must follow, whatever it was:

- A worker that serves is never given up for one that has not started, unless the app is exclusive.
- Only a deploy loads code from disk, and it proves one worker before it replaces the others.
- A worker that is lost is replaced at once. Any other start waits while too many workers are draining.
- Calls wait for a worker only while there is reason to expect one. After a failed start they fail fast.
"""

import math
from dataclasses import replace

from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import AppState, Deploy, Mode, Release, WorkerPhase, WorkerState
from app_supervisor.keeping.plan.draft import Draft
from app_supervisor.keeping.plan.intake import Intake

# How many workers may be draining, for each one that serves, when another starts.
_DRAINING_FOR_A_RESTART = 2
_DRAINING_FOR_A_RECOVERY = 4
# An exclusive app serves nobody until its sick worker has gone, so that worker's calls get only this long.
_URGENT_DRAIN_SECONDS = 0.3


def decide(app: AppState, event: ev.Event, now: float) -> tuple[AppState, list[ev.Action]]:
    app, actions = replace(app, workers=dict(app.workers)), list[ev.Action]()
    Intake(app, now, actions).record(event)
    _FollowUp(app, now, actions).run()
    return app, actions


def next_timer(app: AppState, now: float) -> float:
    """Return the time at which `decide` next needs a Timer event, or infinity."""
    times = (app.retry_at, app.stop_at if app.mode is Mode.STOPPING else 0)
    return min((time for time in times if time > now), default=math.inf)


class _FollowUp(Draft):
    """The second half of the plan: start, promote and retire workers until they match what is wanted."""

    def run(self) -> None:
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
        for worker in self._trials():
            if worker.release is self.app.release and self._missing() > 0:
                self.app.wants_trial = False
                worker = self._change(worker, for_trial=False)
                if worker.phase is WorkerPhase.TRIAL:
                    self._serve(worker)

    def _retire_surplus(self) -> None:
        app = self.app
        for worker in app.in_phase(WorkerPhase.STARTING):
            outdated = worker.release is not app.release
            if not worker.deploy and (outdated or (not worker.for_trial and self._missing() < 0)):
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
        if not deploy or app.mode is not Mode.RUNNING or self._is_loading_from_disk():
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
        if self._has_deploy() and (not app.unreplaced or not app.release.code or self._is_exclusive()):
            return
        while self._missing() > 0 and (app.release.code or not self._is_loading_from_disk()):
            if len(serving) + len(self._replacements()) >= app.release.settings.workers[0]:
                recycling = {worker.unfit for worker in serving} - {""} == {"recycled"}
                if not self._has_room(_DRAINING_FOR_A_RESTART if recycling else _DRAINING_FOR_A_RECOVERY):
                    return
            if not self._is_clear_to_start(force=False):
                return
            cannot_wait = app.release.code and not app.failures and (serving or app.unreplaced)
            self._launch(app.release, None if cannot_wait else self.now)

    def _keep_trial(self) -> None:
        app = self.app
        wanted = app.wants_trial and app.release.code and not self._is_exclusive()
        for worker in self._trials():
            if not wanted or worker.release is not app.release:
                self._retire(worker)
        if wanted and not self._trials() and app.fit and self._has_room(_DRAINING_FOR_A_RECOVERY):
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
        if not self._is_exclusive() or not app.workers:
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

    # Helpers.

    def _is_loading_from_disk(self) -> bool:
        return any(not worker.release.code for worker in self.app.in_phase(WorkerPhase.STARTING))

    def _is_exclusive(self) -> bool:
        app = self.app
        releases = [app.release, *(worker.release for worker in app.workers.values())]
        is_next = app.mode is Mode.RUNNING and app.newest_settings.exclusive
        return is_next or any(release.settings.exclusive for release in releases)

    def _trials(self) -> list[WorkerState]:
        return [
            worker
            for worker in self.app.in_phase(WorkerPhase.STARTING, WorkerPhase.TRIAL)
            if worker.for_trial
        ]

    def _replacements(self) -> list[WorkerState]:
        starting = self.app.in_phase(WorkerPhase.STARTING)
        return [worker for worker in starting if worker.release is self.app.release and not worker.for_trial]

    def _missing(self) -> int:
        return self.app.count - len(self.app.fit) - len(self._replacements())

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
