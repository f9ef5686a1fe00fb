"""Take evidence from one worker: its calls, pools, stacks and last lines."""

import time
from time import monotonic

from app_protos.formats import headers
from app_protos.link_pb2 import INSPECT, LookRequest, Snapshot
from app_protos.report_pb2 import CallInFlight, Incident
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.keeping.workers import evidence
from app_supervisor.keeping.workers.dependencies import AppLogs
from app_supervisor.processes.workers.worker_handle import WorkerHandle
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.lane import Lane
from app_supervisor.text.units import timestamp

_BEFORE_A_KILL_SECONDS = 0.1  # a kill waits this long for a snapshot, and as long again for a dump
_HARMLESS_SECONDS = 1  # the wait for a snapshot when no kill is pending
_CALLS_SHOWN = 200
_NO_ANSWER = "the loop did not answer"


class Inspector:
    def __init__(self, app: str, process: WorkerHandle, lane: Lane, logs: AppLogs) -> None:
        self._app = app
        self._process = process
        self._lane = lane
        self._logs = logs

    def describe_call(self, call: Call) -> CallInFlight:
        if call.done:
            state = "abandoned" if call.error else "answered"
        else:
            state = "running" if self._lane.has_started(call) else "sent"
        labels = headers.unpack(self._lane.labels(call))
        return CallInFlight(
            call_id=call.call_id,
            handler=call.name,
            age_seconds=monotonic() - call.arrived,
            state=state,
            labels={name.decode(errors="replace"): value.decode(errors="replace") for name, value in labels},
            progress=call.progress.decode(errors="replace"),
        )

    def begin(self, reason: str) -> Incident:
        """Note the calls in flight, before they are failed or passed on."""
        oldest = sorted(self._lane.calls.values(), key=lambda call: call.arrived)
        incident = Incident(time=timestamp(time.time()), app=self._app, pid=self._process.pid, reason=reason)
        incident.calls.extend(map(self.describe_call, oldest[:_CALLS_SHOWN]))
        if len(oldest) > _CALLS_SHOWN:
            incident.missing.append(f"the newest {len(oldest) - _CALLS_SHOWN} calls")
        return incident

    async def complete(self, incident: Incident, verdict: Verdict) -> Incident:
        """Add stacks, pools, log lines and a summary. The worker is signalled only if it is to be killed."""
        process, lead, snapshot = self._process, verdict.summary, None
        directory = process.code.directory
        if not (verdict.kill and self._lane.is_late(monotonic())):
            snapshot = await self._snapshot(verdict)
        if snapshot is None:
            self._add_dump(
                incident, await process.dump_stacks(_BEFORE_A_KILL_SECONDS) if verdict.kill else ""
            )
        else:
            incident.stacks.extend(sorted(snapshot.stacks, key=lambda stack: evidence.rank(stack, directory)))
            incident.pools.extend(snapshot.report.pools)
            if snapshot.place:
                lead += f"; they wait in {snapshot.place}"
        process.catch_up()
        incident.log.extend(self._logs.last_lines(self._app, process.pid))
        incident.summary = evidence.summarise(incident, lead, directory)
        return incident

    async def look(self) -> Incident:
        """What an incident would show now, for `supervisor stacks`."""
        incident = await self.complete(self.begin(""), Verdict("", "nothing is stranded"))
        if not incident.stacks and any(_NO_ANSWER in what for what in incident.missing):
            incident.summary = (
                "the loop is not answering; if that lasts for hang_timeout, its incident will say where"
            )
        return incident

    async def _snapshot(self, verdict: Verdict) -> Snapshot | None:
        seconds = _BEFORE_A_KILL_SECONDS if verdict.kill else _HARMLESS_SECONDS
        request = LookRequest(calls=verdict.calls).SerializeToString()
        answer = None if self._process.exited.done() else await self._process.ask(INSPECT, seconds, request)
        return None if answer is None else Snapshot.FromString(answer)

    def _add_dump(self, incident: Incident, dump: str) -> None:
        report, crashed = self._process.report, incident.reason == "crashed"
        incident.stacks.extend(evidence.parse_dump(dump, report.thread_names, fatal=crashed))
        incident.pools.extend(report.pools)
        why = "the worker had exited" if crashed else _NO_ANSWER
        lost = "tasks" if incident.stacks else "all stacks"
        incident.missing.append(f"{lost}, and pool figures since the last beat: {why}")
        if dump.count("hread 0x") >= 100:
            incident.missing.append("threads past the first 100")
