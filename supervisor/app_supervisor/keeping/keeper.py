"""One app's keeper: a task that reads commands and events in order, and does what its plan decides."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import replace
from time import monotonic

import anyio
from anyio.abc import TaskGroup

from app_protos.report_pb2 import Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.clock import Clock
from app_supervisor.keeping.checks.app_checks import AppChecks
from app_supervisor.keeping.lives import run_worker
from app_supervisor.keeping.plan import decide
from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import AppState, Mode, Release, Reply, State, WorkerPhase
from app_supervisor.keeping.view import FAILED_DEPLOY, HistoryEntry, View, WorkerView
from app_supervisor.keeping.workers.dependencies import Dependencies
from app_supervisor.keeping.workers.kept_process import RestartSummary, WorkerContext, WorkerStage
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.app_queue import AppQueue

log = logging.getLogger("app_supervisor")

_HISTORY = 20
_HOLD_SECONDS = 2  # for how long calls wait for a sick worker's replacement, rather than go to it
_REFUSALS = {
    State.FAILED: "failed to start, and will be tried again; its log says why",
    State.RETRYING: "failed to start, and is being tried again; its log says why",
}


class Keeper:
    def __init__(
        self,
        name: str,
        release: Release,
        dependencies: Dependencies,
        why_not_admit: Callable[[AppSettings, Manifest], str],
        on_change: Callable[[View, View], None],
    ) -> None:
        """The app is stopped until `start`. `on_change` is called with the previous view and the new one."""
        self.name = name
        self.queue = AppQueue(
            name, release.settings, self._on_demand, dependencies.observers, dependencies.locks
        )
        self.view = View(self.queue, State.STOPPED, release.settings, release.settings)
        self._past_cpu_seconds = 0.0
        self._app = AppState(release)
        self._dependencies = dependencies
        self._why_not_admit = why_not_admit
        self._on_change = on_change
        self._inbox: asyncio.Queue[ev.Event] = asyncio.Queue()
        self._contexts: dict[int, WorkerContext] = {}
        self._summaries: dict[int, RestartSummary] = {}  # by worker, until its restart has been counted
        self._history: deque[HistoryEntry] = deque(maxlen=_HISTORY)
        self._failing_before_deploy = frozenset[str]()  # background tasks, by name
        self._checks = AppChecks(self.queue, self._inbox.put_nowait, self._start_task)
        self._tasks: TaskGroup

    # Commands. The keeper's task does the work, so cancelling the wait for a reply does not cancel it.

    def start(self, lazily: bool = False) -> Reply:
        return self._command(lambda reply: ev.Start(reply, lazily))

    def wake(self) -> Reply:
        return self._command(ev.Wake)

    def restart(
        self, reason: str, settings: AppSettings, force: bool = False, only_if_started: bool = False
    ) -> Reply:
        if self.view.serving:
            self._failing_before_deploy = frozenset(task.name for task in self.view.failing_tasks)
        return self._command(lambda reply: ev.Restart(reply, reason, settings, force, only_if_started))

    def stop(self, why: str = "is stopped", force: bool = False, bounded: bool = False) -> Reply:
        """Calls already admitted are served first. If `bounded`, it all takes at most drain_timeout."""
        return self._command(lambda reply: ev.Stop(reply, why, force, bounded))

    def _command(self, make: Callable[[Reply], ev.Command]) -> Reply:
        reply: Reply = asyncio.get_running_loop().create_future()
        self._inbox.put_nowait(make(reply))
        return reply

    def _on_demand(self) -> None:
        if self._app.mode is Mode.IDLE:
            self._inbox.put_nowait(ev.Wake())

    @property
    def has_nothing_to_do(self) -> bool:
        return self._app.mode is Mode.STOPPED and not self._contexts and self._inbox.empty()

    # The task.

    async def run(self) -> None:
        """Handle the inbox until cancelled. Cancellation kills the app's workers."""
        async with anyio.create_task_group() as self._tasks:
            timer_at = math.inf
            while True:
                event: ev.Event = ev.Timer()
                with anyio.move_on_after(timer_at - monotonic()):
                    event = await self._inbox.get()
                now = monotonic()
                try:
                    self._handle(event, now)
                except Exception:  # a fault of ours must not cost the app its workers
                    log.exception("the keeper failed on %s", type(event).__name__, extra={"app": self.name})
                timer_at = decide.next_timer(self._app, now)

    def check(self, clock: Clock) -> None:
        workers = [one.worker for one in self.view.workers if isinstance(one.worker, KeptWorker)]
        troubles = self._checks.run(self._app, workers, clock)
        if troubles != self.view.troubles:
            self._publish(replace(self.view, troubles=troubles))

    def _handle(self, event: ev.Event, now: float) -> None:
        before = self._app
        self._app, actions = decide.decide(before, event, now)
        if isinstance(event, ev.Gone):
            self._forget(self._contexts.pop(event.worker))
        for action in actions:
            self._act(action)
        for number, context in self._contexts.items():
            self._direct(context, number)
        if self._app.deploy_error is not before.deploy_error and self._app.deploy_error:
            self._history.append(HistoryEntry(time.time(), FAILED_DEPLOY, RestartSummary()))
        self._direct_calls()
        self._publish(self._new_view())
        if isinstance(event, ev.Stop):
            self._checks.tell_if_all_started()

    def _act(self, action: ev.Action) -> None:
        match action:
            case ev.Launch():
                context = self._contexts[action.worker] = WorkerContext(
                    self._app.workers[action.worker],
                    self.queue,
                    self._dependencies,
                    self._inbox.put_nowait,
                    self._why_not_admit,
                    anyio.CancelScope(),
                    self._failing_before_deploy,
                )
                self._tasks.start_soon(run_worker, context, action, name=f"worker of {self.name}")
            case ev.AnswerCommand() if not action.reply.done():  # a cancelled reply is already done
                action.reply.set_result(action.error)
            case ev.CountRestart():
                summary = self._summaries.get(action.replaced or 0) or RestartSummary()
                self._history.append(HistoryEntry(time.time(), action.reason, summary))
                self.queue.figures.count_restart(action.reason)
            case ev.ReportFailure():
                detail = " (the same error)" if action.repeated else f"\n{action.error}"
                log.error("failed to start; %s%s", action.next_step, detail, extra={"app": self.name})

    def _direct(self, context: WorkerContext, number: int) -> None:
        """Have a worker's task follow its new state."""
        before, context.state = context.state, self._app.workers[number]
        phase, worker = context.state.phase, context.worker
        if phase is WorkerPhase.ENDING:
            context.starting.cancel()
        if not worker or context.state == before:
            return
        self._summaries[number] = worker.summary
        if phase in (WorkerPhase.DRAINING, WorkerPhase.ENDING):
            if isinstance(worker, KeptWorker):
                worker.lane.retire()
                worker.give_up_places()
        elif phase is not before.phase:
            if isinstance(worker, KeptWorker):
                worker.lane.screen.stop()
            what = "is ready" if phase is WorkerPhase.SERVING else "is on trial"
            log.info("worker %d %s", worker.pid, what, extra={"app": self.name})
        worker.wake()

    def _forget(self, context: WorkerContext) -> None:
        if context.worker:
            self._past_cpu_seconds += context.worker.process.cpu_total
        if isinstance(context.worker, KeptWorker):
            self._checks.forget(context.worker)
            waits = self.queue.figures.past_waits
            for pool in context.worker.process.report.pools:
                waits[pool.name] = waits.get(pool.name, 0) + pool.wait_seconds
        for number in self._summaries.keys() - self._contexts.keys() - dict(self._app.unreplaced).keys():
            del self._summaries[number]

    def _direct_calls(self) -> None:
        """Give the app's queue the lanes that should take calls now, or the reason to refuse calls."""
        app, settings = self._app, self._app.release.settings
        serving = app.in_phase(WorkerPhase.SERVING)
        well = [state for state in serving if not state.sick_since]
        workers = [self._contexts[state.number].worker for state in well or serving]
        sick_since = max((state.sick_since for state in serving), default=0) if not well else 0
        hold = min(_HOLD_SECONDS, settings.hang_timeout) if sick_since and not app.failures else 0
        self.queue.dispatcher.hold_until = hold and sick_since + hold
        closed = app.closed if app.mode in (Mode.STOPPING, Mode.STOPPED) else ""
        refusal = _REFUSALS.get(app.state, "")
        lanes = [worker.lane for worker in workers if isinstance(worker, KeptWorker)]
        self.queue.serve(settings, lanes, closed or refusal, final=bool(refusal) or app.mode is Mode.STOPPED)
        if self.queue.dispatcher.waiting:
            self._on_demand()  # a call may have come back from a worker as the app went idle

    def _new_view(self) -> View:
        app = self._app
        workers = tuple(
            WorkerView(context.worker, context.state.phase, bool(context.state.sick_since))
            for context in self._contexts.values()
            if context.worker
            and context.worker.stage is not WorkerStage.PROVING
            and context.state.phase is not WorkerPhase.STARTING
        )
        starts = [state.since for state in app.in_phase(WorkerPhase.STARTING) if not state.for_trial]
        return View(
            self.queue,
            state=app.state,
            settings=app.release.settings,
            newest_settings=app.newest_settings,
            code=app.release.code,
            workers=workers,
            closed=app.mode in (Mode.STOPPING, Mode.STOPPED),
            has_been_ready=app.has_been_ready,
            starting_since=min(starts, default=0),
            start_error=app.start_error,
            deploy_error=app.deploy_error,
            history=tuple(self._history),
            troubles=self.view.troubles if workers else (),
            trials=self._checks.trials.records,
            past_cpu_seconds=self._past_cpu_seconds,
        )

    def _publish(self, view: View) -> None:
        before, self.view = self.view, view
        self._on_change(before, view)

    def _start_task(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self._tasks.start_soon(work)
