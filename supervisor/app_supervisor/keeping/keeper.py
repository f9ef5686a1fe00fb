"""One app's keeper: a task that reads commands and events in order, and does what its plan decides."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Coroutine
from dataclasses import replace
from time import monotonic
from typing import Concatenate, ParamSpec

import anyio
from anyio.abc import TaskGroup

from app_protos.report_pb2 import Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.clock import Clock
from app_supervisor.keeping.call_direction import direct_calls
from app_supervisor.keeping.checks.app_checks import AppChecks
from app_supervisor.keeping.commands.kept_program import KeptProgram
from app_supervisor.keeping.deploying import DeploySteps
from app_supervisor.keeping.lives import run_worker
from app_supervisor.keeping.plan import actions, decide, deploy_requests, modes, runs
from app_supervisor.keeping.plan.app_state import AppState, Deploy, Mode, Reply, WorkerPhase
from app_supervisor.keeping.plan.draft import Draft
from app_supervisor.keeping.view import View, WorkerView
from app_supervisor.keeping.workers.dependencies import Dependencies
from app_supervisor.keeping.workers.kept_process import RestartSummary, WorkerContext, WorkerStage
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.keeping.workers.recycling import Recycler
from app_supervisor.routing.app_queue import AppQueue

log = logging.getLogger("app_supervisor")
P = ParamSpec("P")

_ARRIVALS = {
    WorkerPhase.SERVING: "is ready",
    WorkerPhase.TRIAL: "is on trial",
    WorkerPhase.CANARY: "is a canary",
}


class Keeper:
    def __init__(
        self,
        name: str,
        app: AppState,
        dependencies: Dependencies,
        why_not_admit: Callable[[AppSettings, Manifest], str],
        on_change: Callable[[View, View], None],
    ) -> None:
        """The app is stopped until `start`. `on_change` is called with the previous view and the new one."""
        self.name = name
        self.queue = AppQueue(
            name, app.release.settings, self._on_demand, dependencies.observers, dependencies.locks
        )
        self.history = dependencies.histories.of(name)
        self._past_cpu_seconds = 0.0
        self._app = app
        self._dependencies = dependencies
        self._why_not_admit = why_not_admit
        self._on_change = on_change
        self._inbox: asyncio.Queue[decide.Event] = asyncio.Queue()
        self._contexts: dict[int, WorkerContext] = {}
        self._summaries: dict[int, RestartSummary] = {}  # by worker, until its restart has been counted
        self._failing_before_deploy = frozenset[str]()  # background tasks, by name
        self._checks = AppChecks(self.queue, self.tell, self._start_task, self.history)
        self._recycler = Recycler(name, self.tell)
        self._steps = DeploySteps(self.queue, dependencies, self.tell, self._start_task)
        self._tasks: TaskGroup
        self._published = asyncio.Event()
        self.view = self._new_view()

    # Commands. The keeper's task does the work, so cancelling the wait for a reply does not cancel it.

    def start(self, lazily: bool = False) -> Reply:
        return self._ask(modes.on_start, lazily)

    def wake(self) -> Reply:
        return self._ask(modes.on_wake)

    def restart(self, deploy: Deploy, only_if_started: bool = False) -> Reply:
        if self.view.serving:
            self._failing_before_deploy = frozenset(task.name for task in self.view.failing_tasks)
        return self._ask(deploy_requests.on_restart, deploy, only_if_started)

    def roll_back(self, with_app: bool = False) -> Reply:
        previous = self.view.past.previous
        is_gone = bool(previous and previous.code and not os.path.isdir(previous.code.directory))
        return self._ask(deploy_requests.on_roll_back, with_app, is_gone)

    def call_off_canary(self) -> Reply:
        return self._ask(deploy_requests.on_call_off_canary)

    def run_job(self) -> Reply:
        """The reply comes when the run is over, and says how it failed in words that anyone may see."""
        return self._ask(runs.on_run)

    def stop(
        self, why: str = "is stopped", force: bool = False, bounded: bool = False, patient: bool = False
    ) -> Reply:
        """Calls already admitted are served first. If `bounded`, it all takes at most drain_timeout."""
        return self._ask(modes.on_stop, why, force, bounded, patient)

    def tell(self, event: Callable[Concatenate[Draft, P], None], /, *a: P.args, **k: P.kwargs) -> None:
        self._inbox.put_nowait(lambda draft: event(draft, *a, **k))

    def _ask(self, command: Callable[Concatenate[Draft, Reply, P], None], *a: P.args, **k: P.kwargs) -> Reply:
        reply: Reply = asyncio.get_running_loop().create_future()
        self.tell(command, reply, *a, **k)
        return reply

    def _on_demand(self) -> None:
        if self._app.mode is Mode.IDLE:
            self.tell(modes.on_wake)

    async def next_view(self) -> None:
        """Wait for a new view. One follows each answer to a command."""
        self._published.clear()
        await self._published.wait()

    @property
    def has_nothing_to_do(self) -> bool:
        is_busy = self._contexts or self._app.preparing or not self._inbox.empty()
        return self._app.mode is Mode.STOPPED and not is_busy

    @property
    def has_processes(self) -> bool:
        return bool(self._contexts)

    # The task.

    async def run(self) -> None:
        """Handle the inbox until cancelled. Cancellation kills the app's workers."""
        async with anyio.create_task_group() as self._tasks:
            timer_at = math.inf
            while True:
                event: decide.Event = decide.on_timer
                with anyio.move_on_after(timer_at - monotonic()):
                    event = await self._inbox.get()
                now = monotonic()
                try:
                    self._handle(event, now)
                except Exception:  # a fault of ours must not cost the app its workers
                    log.exception("the keeper failed on an event", extra={"app": self.name})
                timer_at = decide.next_timer(self._app, now)

    def check(self, clock: Clock) -> None:
        workers = [one.worker for one in self.view.workers if isinstance(one.worker, KeptWorker)]
        for context in self._contexts.values():
            if isinstance(context.worker, KeptProgram):
                context.worker.check(clock)
        self._recycler.check(self._app, self.view.serving, clock.now)
        troubles = self._checks.run(self._app, workers, clock)
        if troubles != self.view.troubles:
            self._publish(replace(self.view, troubles=troubles))

    def _handle(self, event: decide.Event, now: float) -> None:
        self._app, to_do = decide.decide(self._app, event, now)
        for number in self._contexts.keys() - self._app.workers.keys():
            self._forget(self._contexts.pop(number))
        for action in to_do:
            self._act(action)
        for number, context in self._contexts.items():
            self._direct(context, number)
        direct_calls(self.queue, self._app, self._contexts, self._steps.canary)
        if self.queue.dispatcher.waiting:
            self._on_demand()  # a call may have come back from a worker as the app went idle
        self._publish(self._new_view())
        if self._app.mode is Mode.STOPPING:
            self._checks.tell_if_all_started()

    def _act(self, action: actions.Action) -> None:
        match action:
            case actions.Launch():
                context = self._contexts[action.worker] = WorkerContext(
                    self._app.workers[action.worker],
                    self.queue,
                    self._dependencies,
                    self.tell,
                    self._why_not_admit,
                    anyio.CancelScope(),
                    self._failing_before_deploy,
                )
                self._tasks.start_soon(run_worker, context, action, name=f"worker of {self.name}")
            case actions.AnswerCommand():
                if not action.reply.done():  # a cancelled reply is already done
                    action.reply.set_result(action.error)
            case actions.CountRestart():
                if summary := self._summaries.get(action.replaced or 0):
                    summary.note_replaced(action.reason)
                self.queue.figures.count_restart(action.reason)
            case actions.ReportFailure():
                detail = " (the same error)" if action.repeated else f"\n{action.error}"
                log.error("%s; %s%s", action.what, action.next_step, detail, extra={"app": self.name})
            case _:
                self._steps.act(action)

    def _direct(self, context: WorkerContext, number: int) -> None:
        """Have a worker's task follow its new state."""
        before, context.state = context.state, self._app.workers[number]
        phase, worker = context.state.phase, context.worker
        if phase in (WorkerPhase.DRAINING, WorkerPhase.ENDING):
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
            what = "has begun a run" if context.state.run else _ARRIVALS[phase]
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
        context.worker = None  # each refers to the other, which would keep its release's code in memory
        for number in self._summaries.keys() - self._contexts.keys() - dict(self._app.unreplaced).keys():
            del self._summaries[number]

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
        deploys = [deploy for deploy in (app.deploy, app.next_deploy) if deploy]
        return View(
            self.queue,
            self._dependencies.ledger,
            self.history,
            state=app.state,
            release=app.release,
            newest_settings=app.newest_settings,
            past=app.past,
            workers=workers,
            closed_why=app.closed_why,
            has_been_ready=app.has_been_ready,
            starting_since=min(starts, default=0),
            start_error=app.start_error,
            deploy_error=app.deploy_error,
            deploys=tuple(deploys),
            running_canary=self._steps.canary,
            troubles=self.view.troubles if workers else (),
            trials=self._checks.trials.records,
            past_cpu_seconds=self._past_cpu_seconds,
        )

    def _publish(self, view: View) -> None:
        before, self.view = self.view, view
        self._published.set()
        self._on_change(before, view)

    def _start_task(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self._tasks.start_soon(work)
