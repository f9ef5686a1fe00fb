"""Run one app's `before_deploy` and canary when its plan says so, and put each deploy in its history."""

import contextlib
import logging
from functools import partial
from typing import assert_never

import anyio

from app_protos.admin_pb2 import DeployProgress, LogLine
from app_supervisor.host.services import StartTask
from app_supervisor.keeping.deploys.before_deploy import run_before_deploy
from app_supervisor.keeping.deploys.canary import RunningCanary
from app_supervisor.keeping.deploys.canary_judge import Ending
from app_supervisor.keeping.deploys.commits import git_commit
from app_supervisor.keeping.history import EntryKind, HistoryEntry
from app_supervisor.keeping.plan import actions, deploys
from app_supervisor.keeping.plan.app_state import CALLED_OFF, Deploy, Release
from app_supervisor.keeping.plan.decide import Tell
from app_supervisor.keeping.workers.dependencies import Dependencies
from app_supervisor.processes.code import Code
from app_supervisor.routing.app_queue import AppQueue

log = logging.getLogger("app_supervisor")

_FIGURES_SECONDS = 0.5
_CAUSES = {"operator": "by a restart", "config": "after a change on disk"}


class DeploySteps:
    def __init__(
        self,
        queue: AppQueue,
        dependencies: Dependencies,
        tell: Tell,
        start_task: StartTask,
    ) -> None:
        self.canary: RunningCanary | None = None
        self._name = queue.name
        self._queue = queue
        self._dependencies = dependencies
        self._history = dependencies.histories.of(queue.name)
        self._tell = tell
        self._start_task = start_task
        self._preparing = anyio.CancelScope()
        self._comparing = anyio.CancelScope()
        self._entry = HistoryEntry(EntryKind.DEPLOY)  # of the latest deploy

    def act(self, action: actions.DeployAction) -> None:
        match action:
            case actions.DeployBegan():
                self._begin(action.deploy)
            case actions.Prepare():
                self._preparing = anyio.CancelScope()
                self._start_task(partial(self._prepare, action.release, self._preparing))
            case actions.CancelPreparing():
                self._preparing.cancel()
            case actions.CanaryBegan():
                assert action.deploy.canary
                self.canary = RunningCanary(
                    self._queue, action.deploy.release.settings, *action.deploy.canary
                )
                self._comparing = anyio.CancelScope()
                self._start_task(partial(self._compare, self.canary, self._comparing))
            case actions.CountLoss():
                if self.canary:
                    self.canary.note_loss(action.is_canary, action.reason)
            case actions.DeployEnded():
                self._end(action.deploy, action.error)
            case actions.Loaded():
                self._record(
                    HistoryEntry(EntryKind.START, "on the code on disk", result="succeeded"),
                    action.release,
                    is_new=True,
                )
            case _:
                assert_never(action)

    # before_deploy.

    async def _prepare(self, release: Release, scope: anyio.CancelScope) -> None:
        """Run the commands that have yet to succeed. The workers are then started in the same place."""
        settings, succeeded, error = release.settings, release.prepared, "before_deploy was cut short"
        code = Code(settings.directory, location=release.location)
        run = partial(run_before_deploy, self._dependencies.launcher.run_program, self._name, settings)
        locks, lock = self._dependencies.locks, f"{self._name}/before_deploy"
        try:
            with scope, contextlib.ExitStack() as held:
                await locks.take_worker(lock, exclusive=True)
                held.callback(locks.release_worker, lock)
                for words in settings.before_deploy[succeeded:]:
                    if failure := await run(words, code, self._show_line):
                        break
                    succeeded += 1
                error = failure
        except Exception:  # a fault of ours must not cost the app its workers
            log.exception("the front failed to run before_deploy", extra={"app": self._name})
        self._tell(deploys.on_prepared, code.location, succeeded, error)

    def _show_line(self, line: LogLine) -> None:
        self._show(DeployProgress(output=line))

    # A canary.

    async def _compare(self, canary: RunningCanary, scope: anyio.CancelScope) -> None:
        with scope:
            ending = None
            try:
                while ending is None:
                    self._show(DeployProgress(canary=canary.status(for_admin=True)))
                    with anyio.move_on_after(_FIGURES_SECONDS):
                        ending = await canary.run()
            except Exception:
                log.exception("the front failed to judge a canary", extra={"app": self._name})
                canary.call_off("the front failed to judge it")
            is_rejected = ending in (None, Ending.TURNED_DOWN)
            why = f"the canary was turned down: {canary.why(for_admin=True)}"
            self._tell(deploys.on_canary_ended, why if is_rejected else "")

    # The history.

    def _begin(self, deploy: Deploy) -> None:
        if deploy.with_app:
            summary = f"with {deploy.release.settings.part_of}"
        elif deploy.is_rollback:
            summary = "to the release before"
        else:
            summary = "as a canary" if deploy.canary else _CAUSES[deploy.reason]
        self._entry = HistoryEntry(
            EntryKind.ROLLBACK if deploy.is_rollback else EntryKind.DEPLOY, summary, ended=None
        )
        self._record(self._entry, deploy.release, is_new=not deploy.release.code)

    def _end(self, deploy: Deploy, error: str) -> None:
        entry, canary, self.canary = self._entry, self.canary, None
        is_called_off = error == CALLED_OFF
        entry.end("called off" if is_called_off else "failed" if error else "succeeded")
        entry.reason = "" if error or deploy.release.is_job else deploy.reason  # if it counts as a restart
        entry.detail = "" if is_called_off else _gist(error)
        if canary:
            self._comparing.cancel()
            canary.call_off("it was called off" if is_called_off else _gist(error))
            self._show(DeployProgress(canary=canary.status(for_admin=True)))
            entry.detail = "" if is_called_off else canary.why(for_admin=True)
            if not error:
                log.info("the canary takes over: %s", entry.detail, extra={"app": self._name})
            elif not is_called_off:
                entry.result = "turned down"
        self._history.record(entry)

    def _record(self, entry: HistoryEntry, release: Release, is_new: bool) -> None:
        """Add an entry, and later its commit. An earlier release's folder may hold another commit by now."""

        async def find_commit() -> None:
            settings, run_program = release.settings, self._dependencies.launcher.run_program
            code = release.code or Code(settings.directory, location=release.location)
            if commit := await git_commit(run_program, self._name, settings, code):
                entry.commit = release.origin.commit = commit
                self._history.record(entry)

        entry.commit = release.origin.commit
        self._history.record(entry)
        if is_new:
            self._start_task(find_commit)

    def _show(self, news: DeployProgress) -> None:
        for follower in self._dependencies.followers:
            follower(self._name, news)


def _gist(error: str) -> str:
    """The line of an error that says most: a traceback's last, or else the first."""
    lines = error.strip().splitlines() or [""]
    return lines[-1] if "Traceback" in lines[0] else lines[0]
