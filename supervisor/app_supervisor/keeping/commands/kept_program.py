"""What is the same in the life of a command's process and of a job's run: verdicts, the stop, incidents."""

import asyncio
import logging
import math
import signal
import time
from abc import abstractmethod
from time import monotonic

import anyio

from app_protos.report_pb2 import Incident
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.verdicts import Facts, Verdict, judge
from app_supervisor.keeping.commands.program_evidence import add_stacks
from app_supervisor.keeping.plan import worker_events
from app_supervisor.keeping.plan.app_state import WorkerPhase
from app_supervisor.keeping.workers.kept_process import KeptProcess, WorkerContext, WorkerStage
from app_supervisor.processes.programs.program import Program
from app_supervisor.text.units import timestamp

log = logging.getLogger("app_supervisor")

_HUNG_STOP_SECONDS = 2


class KeptProgram(KeptProcess):
    process: Program

    def __init__(self, context: WorkerContext, process: Program) -> None:
        super().__init__(context, process)
        self.name = context.queue.name
        self._was_told_to_stop = False
        self._over_memory_at = 0.0

    @abstractmethod
    async def _work(self) -> None:
        """Return once the program should be stopped. Its exit cancels this."""

    @abstractmethod
    def _conclude(self) -> None:
        """Say how it ended. It is gone by now, and all its output has been read."""

    async def run(self, must_be_healthy: bool) -> None:
        process = self.process
        async with anyio.create_task_group() as self._tasks:
            try:
                with anyio.CancelScope() as alive:
                    process.exited.add_done_callback(lambda _: alive.cancel())
                    await self._work()
                    await self._stop()
            finally:
                process.kill()
            if self.stage is WorkerStage.RUNNING:
                self.stage = WorkerStage.STOPPING
                self._context.tell(
                    worker_events.on_lost, self.number, self.verdict.reason if self.verdict else "crashed"
                )
            await asyncio.wait([process.gone])
        self._conclude()

    def check(self, clock: Clock) -> None:
        """Enforce max_memory. A program just past it has a moment to finish, as a worker with calls has."""
        is_over = self.settings.max_memory and self.process.memory > self.settings.max_memory
        self._over_memory_at = (self._over_memory_at or clock.now) if is_over else 0
        over_for = clock.since(self._over_memory_at)
        facts = Facts(memory=self.process.memory, over_memory=over_for, has_wanted_call=True)
        if verdict := judge(facts, self.settings):
            self.mark_for_replacement(verdict)

    def mark_for_replacement(self, verdict: Verdict) -> None:
        """The first verdict stands, though a later one may still have the program killed."""
        if self.process.exited.done():
            return
        if self.verdict is None:
            self.verdict = verdict
            self._tasks.start_soon(self._report, verdict)
            self.wake()
        if verdict.kill:
            self.process.kill()

    async def look(self) -> Incident:
        incident = self._new_incident("", "")
        incident.summary = await add_stacks(incident, self.process) or "no Python stacks could be read"
        return incident

    async def _wait_until_unwanted(self, until: float = math.inf) -> None:
        """Return once there is a verdict, the plan wants the program stopped, or that time has come."""
        while self._is_wanted and not self.verdict and monotonic() < until:
            await self._wait(until)

    @property
    def _is_wanted(self) -> bool:
        return self.state.phase not in (WorkerPhase.DRAINING, WorkerPhase.ENDING)

    async def _stop(self) -> None:
        """Ask the program to exit. Its exit cancels this, so it returns only if a kill is due."""
        limit = math.inf  # a stop that the plan asked for has the plan's cutoff
        if self.verdict:
            await self._incident_filed.wait()
        if self.verdict or self._is_wanted:
            is_hung = self.verdict and self.verdict.must_exit_soon
            limit = monotonic() + min(
                self.settings.drain_timeout, _HUNG_STOP_SECONDS if is_hung else math.inf
            )
        self._was_told_to_stop = True
        self.process.signal(self.settings.stop_signal)
        self.process.signal(signal.SIGCONT)  # a stopped process runs no handler
        while self.state.phase is not WorkerPhase.ENDING:
            if monotonic() >= (kill_at := min(limit, self.state.cutoff)):
                name = self.settings.stop_signal.name
                log.warning(
                    "process %d did not exit in time after %s; killing it",
                    self.pid,
                    name,
                    extra=self._for_log,
                )
                return
            await self._wait(kill_at)

    async def _report(self, verdict: Verdict) -> None:
        incident = self._new_incident(verdict.reason, verdict.summary)
        if not verdict.kill and (places := await add_stacks(incident, self.process)):
            incident.summary += f"; {places}"
        self._file(incident)

    def _new_incident(self, reason: str, summary: str) -> Incident:
        return Incident(
            time=timestamp(time.time()), app=self.name, pid=self.pid, reason=reason, summary=summary
        )

    def _file(self, incident: Incident) -> None:
        self.process.child.output.catch_up()
        incident.log.extend(self._context.dependencies.logs.last_lines(self.name, self.pid))
        self._add_incident(incident)
