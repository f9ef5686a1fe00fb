"""One process of a `command`: when it has started, when it is hung, and what its exit means."""

import contextlib
from time import monotonic
from typing import Self

import anyio

from app_protos.report_pb2 import Incident
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.host.services import background_tasks
from app_supervisor.keeping.commands.command_health import CommandHealth
from app_supervisor.keeping.commands.kept_program import KeptProgram
from app_supervisor.keeping.plan import worker_events
from app_supervisor.keeping.workers.kept_process import WorkerContext, WorkerStage
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.code import Code
from app_supervisor.processes.programs.notifications import Notifications
from app_supervisor.processes.programs.program import Program
from app_supervisor.text.units import duration

_LEAST_LIFE_SECONDS = 1


class KeptCommand(KeptProgram):
    @classmethod
    async def start(cls, context: WorkerContext, code: Code) -> Self:
        """Start the program, or raise StartError. Call `run` next."""
        settings = context.state.release.settings
        with contextlib.ExitStack() as unless_started:
            try:
                notifications = Notifications(settings.progress_timeout)
            except OSError as error:
                raise StartError(f"the front can't open what a command needs: {error}") from None
            unless_started.callback(notifications.close)
            process = await context.dependencies.launcher.run_program(
                context.queue.name, settings, settings.command, code, env=notifications.variables
            )
            unless_started.pop_all()
        notifications.listen(process.child)
        process.gone.add_done_callback(lambda _: notifications.close())
        return cls(context, process, notifications)

    def __init__(self, context: WorkerContext, process: Program, notifications: Notifications) -> None:
        super().__init__(context, process)
        run_program = context.dependencies.launcher.run_program
        self._health = CommandHealth(self.name, self.settings, process.code, run_program)
        self._notifications = notifications
        self._ready_at = 0.0
        self._why_not_ready = ""

    def check(self, clock: Clock) -> None:
        super().check(clock)
        if (allowed := self.settings.progress_timeout) and self._ready_at and not self._was_told_to_stop:
            silent = clock.since(max(self._ready_at, self._notifications.progress_at))
            if silent > allowed:
                summary = f"it has sent no WATCHDOG=1 for {duration(silent)}, past progress_timeout"
                self.mark_for_replacement(Verdict("unresponsive", summary, must_exit_soon=True))

    async def _work(self) -> None:
        async with background_tasks() as watchers:
            watchers.start_soon(self._watch, watchers.cancel_scope)
            await self._wait_until_unwanted()
        if self.verdict and self._ready_at:
            self._context.tell(worker_events.on_unfit, self.number, self.verdict.reason)

    async def _watch(self, working: anyio.CancelScope) -> None:
        """See the program start, and then watch its health. If it does not start, cancel `working`."""
        if problem := await self._wait_until_ready():
            self._why_not_ready = problem
            working.cancel()
            return
        self.stage, self._ready_at = WorkerStage.RUNNING, monotonic()
        self._context.tell(worker_events.on_started, self.number, self.process.code)
        if self.settings.health:
            self.mark_for_replacement(await self._health.wait_to_fail())

    async def _wait_until_ready(self) -> str:
        """Wait for READY=1, or else for a second of life and a good health check. Returns what went wrong."""
        problem = ""

        async def prove() -> None:
            nonlocal problem
            await anyio.sleep(_LEAST_LIFE_SECONDS)
            if self.settings.health:
                problem = await self._pass_health()
            race.cancel_scope.cancel()

        async with background_tasks() as race:
            race.start_soon(prove)
            await self._notifications.ready.wait()
        await anyio.lowlevel.checkpoint_if_cancelled()  # the program may have exited meanwhile
        return problem

    async def _pass_health(self) -> str:
        seconds = self.settings.start_timeout
        try:
            with anyio.fail_after(max(seconds - _LEAST_LIFE_SECONDS, _LEAST_LIFE_SECONDS)):
                await self._health.wait_to_pass()
        except StartError as error:
            return f"its health check can't be run: {error}"
        except TimeoutError:
            lead = f"it did not pass its health check within the start_timeout of {seconds:g} s"
            return "\n".join([f"{lead}; the check {self._health.error}", *self._health.output])
        return ""

    def _file(self, incident: Incident) -> None:
        if self._health.error:
            incident.log.extend(f"health check: {line}" for line in self._health.output)
        super()._file(incident)

    def _conclude(self) -> None:
        exited_unasked = not (self._was_told_to_stop or self.verdict)
        if self._ready_at:
            if exited_unasked:
                self._file(self._new_incident("crashed", self._describe_exit()))
        elif exited_unasked or self.verdict or self._why_not_ready:
            problem = self._why_not_ready or (self.verdict and self.verdict.summary) or self._describe_exit()
            lines = self.process.last_lines
            raise StartError("\n".join([f"{problem}. Its last output:", *lines]) if lines else problem)

    def _describe_exit(self) -> str:
        code = self.process.exited.result()
        if code == 0 and self.process.child.left_others:
            return (
                "the command exited with code 0 and left other processes, which were killed. If it forks "
                "into the background, as a daemon does, have it stay in the foreground"
            )
        if self._ready_at:
            return f"the command {describe_exit(code)}"
        hint = "; a command must keep running, unless a `schedule` makes it a job" * (code == 0)
        return f"the command {describe_exit(code)} as it started{hint}"
