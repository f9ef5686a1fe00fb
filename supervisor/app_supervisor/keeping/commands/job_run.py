"""One run of a job. It has started as soon as it runs, and its exit code is its result."""

import logging
import time
from typing import Self

from app_protos.report_pb2 import Incident
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.keeping.commands.kept_program import KeptProgram
from app_supervisor.keeping.plan import worker_events
from app_supervisor.keeping.workers.kept_process import WorkerContext, WorkerStage
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.code import Code
from app_supervisor.text.units import duration, timestamp

log = logging.getLogger("app_supervisor")

JOB_FAILED = "job_failed"


class JobRun(KeptProgram):
    failure: str | None = None  # once `run` has returned: "" on success; it quotes none of the job's output

    @classmethod
    async def start(cls, context: WorkerContext, code: Code) -> Self:
        """Start the program, or file an incident and raise StartError. Call `run` next."""
        name, dependencies = context.queue.name, context.dependencies
        settings = context.state.release.settings
        try:
            process = await dependencies.launcher.run_program(name, settings, settings.command, code)
        except StartError as error:
            summary = f"the job could not start: {error}"
            incident = Incident(time=timestamp(time.time()), app=name, reason=JOB_FAILED, summary=summary)
            dependencies.incidents.add(incident)
            dependencies.ledger.incident_ids[name] = incident.id
            raise
        return cls(context, process)

    async def _work(self) -> None:
        self.stage = WorkerStage.RUNNING
        self._context.tell(worker_events.on_started, self.number, self.process.code)
        await self._wait_until_unwanted(self.started_at + self.settings.timeout)
        if self._is_wanted:
            summary = f"the job ran past its timeout of {duration(self.settings.timeout)}"
            self.mark_for_replacement(Verdict(JOB_FAILED, summary))

    def _new_incident(self, reason: str, summary: str) -> Incident:
        return super()._new_incident(reason and JOB_FAILED, summary)

    def _file(self, incident: Incident) -> None:
        super()._file(incident)
        self._context.dependencies.ledger.incident_ids[self.name] = incident.id

    def _conclude(self) -> None:
        code = self.process.exited.result()
        if self.verdict:
            self.failure = self.verdict.summary
        elif self._was_told_to_stop:  # even with code 0, it may have left its work undone
            self.failure = "the job was stopped"
        elif code:
            self.failure = f"the job {describe_exit(code)}"
            self._file(self._new_incident(JOB_FAILED, self.failure))
        else:
            self.failure = ""
            if self.process.child.left_others:
                log.warning("the job left other processes running, which were killed", extra=self._for_log)
