"""One worker's life, from top to bottom: start, serve, drain, stop, and clear up."""

import asyncio
import logging
import math
from time import monotonic

import anyio

from app_protos import link_pb2 as wire
from app_protos.report_pb2 import Incident
from app_supervisor.detection.observations import Fate
from app_supervisor.detection.orders import Stuck
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.keeping.plan import worker_events
from app_supervisor.keeping.plan.app_state import WorkerPhase
from app_supervisor.keeping.workers.background_tasks import wait_until_steady
from app_supervisor.keeping.workers.health_check import HealthChecker
from app_supervisor.keeping.workers.inspection import Inspector
from app_supervisor.keeping.workers.kept_process import KeptProcess, WorkerContext, WorkerStage
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.workers.worker_handle import WorkerHandle
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.lane import Lane

log = logging.getLogger("app_supervisor")

_SICK_STOP_SECONDS = 2
_LEAST_STOP_SECONDS = 0.3
_INCIDENT_DELAY_SECONDS = 0.015  # so that a dead worker's replacement has the CPU first


class KeptWorker(KeptProcess):
    """A started worker, with its process, lane, health check and verdict."""

    process: WorkerHandle

    def __init__(self, context: WorkerContext, process: WorkerHandle, start_seconds: float) -> None:
        super().__init__(context, process)
        queue, settings = context.queue, self.settings
        self.lane = Lane(
            process.pid, process.link, process.slate, queue.catalog_for(process.manifest, settings)
        )
        self.health = HealthChecker(queue.name, settings, self.lane) if settings.health else None
        self.inspector = Inspector(queue.name, process, self.lane, context.dependencies.logs)
        self.start_seconds = start_seconds
        self.stuck = Stuck()  # the calls that have stopped finishing here
        self._incident: Incident | None = None  # a worker has at most one

    async def look(self) -> Incident:
        return await self.inspector.look()

    def is_stuck(self, call: Call) -> bool:
        is_stalled = (
            call.endpoint and call.endpoint.record in self.stuck.records and call.fate is not Fate.SUCCEEDED
        )
        return bool(is_stalled) or call.number in self.stuck.calls

    def give_up_places(self) -> None:
        """Stop counting stuck calls towards max_calls, so that this worker's replacement can take calls."""
        for call in self.lane.calls.values():
            if call.has_place and (call.done or (self.is_stuck(call) and self.lane.has_started(call))):
                call.queue.free_place(call)

    def mark_for_replacement(self, verdict: Verdict) -> None:
        """Have the worker killed or replaced. The first verdict stands, unless a later one is to kill."""
        first = self.verdict is None
        if first or verdict.kill:
            self.verdict = verdict
        if verdict.kill:
            self._context.tell(worker_events.on_lost, self.number, verdict.reason)
        elif first:
            log.warning("worker %d: %s; it will drain", self.pid, verdict.summary, extra=self._for_log)
            if verdict.reason != "unresponsive":  # a silent worker's stacks are dumped only when it is killed
                self._report(verdict)
            self._context.tell(
                worker_events.on_unfit, self.number, verdict.reason, verdict.urgent, verdict.must_exit_soon
            )
        self.wake()

    async def run(self, must_be_healthy: bool) -> None:
        failure = ""
        try:
            async with anyio.create_task_group() as self._tasks:
                with anyio.CancelScope() as alive:
                    self.process.exited.add_done_callback(lambda _: alive.cancel())
                    if not (failure := await self._prove(must_be_healthy)):
                        await self._serve()
                        await self._drain()
                        await self._stop()
                        self.stage = WorkerStage.STOPPING
        finally:
            await self._clean_up()
        if self.stage is WorkerStage.PROVING:
            raise StartError(
                failure or f"the worker {describe_exit(self.process.exited.result())} as it started"
            )

    async def _prove(self, must_be_healthy: bool) -> str:
        """Admit the worker, after a deploy's checks if asked. Returns why it may not serve, or ""."""
        if problem := self._context.why_not_admit(self.settings, self.process.manifest):
            return problem
        if must_be_healthy:
            with anyio.CancelScope() as self._context.starting:
                if self.state.phase is WorkerPhase.STARTING and (error := await self._check_deploy()):
                    return f"the new worker started, but {error}"
        self.stage = WorkerStage.RUNNING
        self._context.tell(worker_events.on_started, self.number, self.process.code)
        return ""

    async def _check_deploy(self) -> str:
        if self.health and (error := await self.health.wait_to_pass()):
            return f"its health check, {self.settings.health}, {error}"
        if not self.process.manifest.background:
            return ""
        ignored = self._context.already_failing
        return await wait_until_steady(self.process, ignored, self.settings.start_timeout)

    async def _serve(self) -> None:
        while self.state.phase is WorkerPhase.STARTING:
            await self._wait()
        async with anyio.create_task_group() as checks:
            if self.health:
                checks.start_soon(self.health.keep_checking)
            while self.state.phase in (WorkerPhase.SERVING, WorkerPhase.TRIAL, WorkerPhase.CANARY):
                await self._wait()
            checks.cancel_scope.cancel()

    async def _drain(self) -> None:
        """Wait for running calls: until its deadline for a call that has one, and drain_timeout otherwise."""
        self.lane.on_fewer = self._changed.set
        patient_until = monotonic() + self.settings.drain_timeout
        while self.state.phase is WorkerPhase.DRAINING and (now := monotonic()) < self.state.cutoff:
            if not self._has_work(patient=now < patient_until):
                break
            await self._wait(min(self.state.cutoff, patient_until if now < patient_until else math.inf))

    def _has_work(self, patient: bool) -> bool:
        """Whether any call is worth waiting for. Work without a deadline counts only while `patient`."""
        # A call that waits behind strands is better off run again, if it may be.
        blocked = set(self.process.report.blocked_calls) if self.verdict else ()

        def is_worth_waiting_for(call: Call) -> bool:
            if not call.is_wanted or call.is_health_check:
                return False
            is_stalled = not call.done and self.is_stuck(call)
            if is_stalled and (call.client_disconnect or call.may_run_again or self.state.skip_stalled_calls):
                return False
            if call.done or (call.began_at and (call.client_disconnect or not call.deadline.at)):
                return patient
            return not (call.number in blocked and call.may_run_again)

        return any(map(is_worth_waiting_for, self.lane.calls.values()))

    async def _stop(self) -> None:
        """Ask the worker to exit, so that the app's lifespan ends.

        The worker's exit cancels this, so it returns only if the worker must be killed.
        """
        if verdict := self.verdict:
            if self.lane.is_late(monotonic()):
                self.verdict = verdict = verdict._replace(kill=True)
            self._report(verdict)
            await self._incident_filed.wait()
            if verdict.kill:
                return
        self.stage = WorkerStage.STOPPING
        began = monotonic()
        is_sick = self.verdict or self.stuck.records
        until = began + min(self.settings.drain_timeout, _SICK_STOP_SECONDS if is_sick else math.inf)

        def kill_at() -> float:
            return max(began + _LEAST_STOP_SECONDS, min(until, self.state.cutoff))

        if self.state.phase is WorkerPhase.DRAINING:
            self.process.link.send(0, wire.STOP, deadline=kill_at())
        while self.state.phase is WorkerPhase.DRAINING and monotonic() < kill_at():
            await self._wait(kill_at())

    async def _clean_up(self) -> None:
        """Kill the worker, requeue or fail its calls, and file its incident.

        This needs no shield: only the front's own exit cancels it, and the kill comes before the first await.
        """
        process, was_running = self.process, self.stage is WorkerStage.RUNNING
        has_crashed = was_running and process.exited.done() and not (self.verdict and self.verdict.kill)
        if was_running:
            self.stage = WorkerStage.STOPPING
        self.lane.retire()
        process.kill()
        if not process.exited.done():
            await asyncio.wait([process.exited])
        verdict = self.verdict
        how = f"was replaced ({verdict.reason})" if verdict else "was stopped"
        if has_crashed:
            how = describe_exit(process.exited.result())
            verdict = Verdict("crashed", f"the worker {how}", kill=True)
        incident = self.inspector.begin(verdict.reason) if verdict and self._incident is None else None
        if self.stage is not WorkerStage.PROVING:
            self._context.tell(worker_events.on_lost, self.number, "crashed")
        self.lane.requeue_unstarted()
        await asyncio.wait([process.gone])
        self.lane.fail_started(how)
        if verdict and incident:
            await asyncio.sleep(_INCIDENT_DELAY_SECONDS)
            await self._file(incident, verdict)
        process.close()

    def _report(self, verdict: Verdict) -> None:
        """Begin to file the worker's incident, unless it has one."""
        if self._incident is None:
            self._incident = self.inspector.begin(verdict.reason)
            self._tasks.start_soon(self._file, self._incident, verdict)

    async def _file(self, incident: Incident, verdict: Verdict) -> None:
        self._add_incident(await self.inspector.complete(incident, verdict))
