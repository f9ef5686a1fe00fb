"""One worker's time in service: watching it, taking evidence from it, draining it and ending it."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from time import monotonic

from app_protos import headers
from app_protos import link_pb2 as wire
from app_protos.link_pb2 import Snapshot
from app_protos.report_pb2 import CallInFlight, Incident
from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping import evidence
from app_supervisor.keeping.verdicts import Clock, Facts, Verdict
from app_supervisor.processes.worker import Worker, describe_exit
from app_supervisor.reporting.incidents import Incidents
from app_supervisor.reporting.logs import Logs
from app_supervisor.reporting.text import format_line
from app_supervisor.routing.call import Call
from app_supervisor.routing.lane import Lane
from app_supervisor.routing.route import Route
from app_supervisor.tasks import spawn
from app_supervisor.units import timestamp

_GATHER_SECONDS = 0.2  # before a kill, which waits for it
_INSPECT_SECONDS = 1  # of a worker that goes on
_SICK_STOP_SECONDS = 2
_LEAST_STOP_SECONDS = 0.3
_CALLS_SHOWN = 200


class Generation:
    def __init__(
        self,
        route: Route,
        worker: Worker,
        settings: AppSettings,
        logs: Logs,
        incidents: Incidents,
        on_exit: Callable[["Generation"], None],
    ) -> None:
        self.worker = worker
        self.settings = settings
        self.lane = Lane(worker.pid, worker.link, worker.slate, route.catalog_for(worker.manifest, settings))
        self.started_at = monotonic()
        self.verdict: Verdict | None = None
        self.summary = ""  # of its incident
        self.ending = False  # it has been told to stop, is being killed, or is dead
        self.cutoff = math.inf  # when its drain must end, whatever is running
        self.gone = spawn(self._outlive())
        self._route = route
        self._logs = logs
        self._incidents = incidents
        self._on_exit = on_exit
        self._reporting: asyncio.Task[None] | None = None
        self._cpu: deque[tuple[float, float]] = deque()
        self._over_memory_at = 0.0

    # Watching.

    def facts(self, clock: Clock) -> Facts:
        report, calls, limit = self.worker.report, self.lane.calls.values(), self.settings.max_memory
        facts = Facts(memory=self.worker.memory, silent=clock.since(self.worker.slate.beat_due()))
        self._over_memory_at = (self._over_memory_at or clock.now) if limit and facts.memory > limit else 0
        if not (calls or facts.silent or report.oldest_strand or self._over_memory_at):
            return facts
        facts.over_memory = clock.since(self._over_memory_at)
        facts.using_cpu = self._is_using_cpu(clock.now, facts.silent)
        if facts.silent >= self.settings.hang_timeout or self._over_memory_at:
            facts.has_wanted_call = any(call.is_wanted and self.lane.has_started(call) for call in calls)
        facts.wedged = clock.since(report.wedged_since)
        stuck = [call.stranded_at for call in calls if call.stranded_at]
        facts.oldest_strand = clock.since(min(filter(None, [report.oldest_strand, *stuck]), default=0))
        for holder in self._route.keys.holders_in_the_way():
            if holder.lane is self.lane and holder.stranded_at:
                holder.blocking_since = holder.blocking_since or clock.now
                facts.key_blocked = max(facts.key_blocked, clock.since(holder.blocking_since))
        return facts

    def _is_using_cpu(self, now: float, silent: float) -> bool:
        window = min(1, self.settings.hang_timeout / 2)
        if silent < self.settings.hang_timeout - 2 * window or not silent:
            self._cpu.clear()
            return False
        self._cpu.append((now, self.worker.cpu_seconds()))
        while len(self._cpu) > 2 and self._cpu[1][0] < now - window:
            self._cpu.popleft()
        (then, used_then), (_, used_now) = self._cpu[0], self._cpu[-1]
        return used_now - used_then > 0.05 * (now - then)

    # Evidence.

    def describe_call(self, call: Call) -> CallInFlight:
        if call.done:
            state = "abandoned" if call.error else "answered"
        else:
            state = "running" if self.lane.has_started(call) else "sent"
        labels = headers.unpack(self.lane.labels(call))
        return CallInFlight(
            call_id=call.call_id,
            handler=call.name,
            age_seconds=monotonic() - call.arrived,
            state=state,
            labels={name.decode(errors="replace"): value.decode(errors="replace") for name, value in labels},
            progress=call.progress.decode(),
        )

    def _open_incident(self, reason: str) -> Incident:
        oldest = sorted(self.lane.calls.values(), key=lambda call: call.arrived)
        incident = Incident(
            time=timestamp(time.time()), app=self._route.name, pid=self.worker.pid, reason=reason
        )
        incident.calls.extend(map(self.describe_call, oldest[:_CALLS_SHOWN]))
        if len(oldest) > _CALLS_SHOWN:
            incident.missing.append(f"the newest {len(oldest) - _CALLS_SHOWN} calls")
        return incident

    async def inspect(self, verdict: Verdict) -> Incident:
        """Harmless, unless the verdict is to kill it."""
        incident, worker = self._open_incident(verdict.reason), self.worker
        answer = None
        if not worker.exited.done() and not (verdict.kill and self.lane.is_late(monotonic())):
            answer = await worker.ask(wire.INSPECT, _GATHER_SECONDS / 2 if verdict.kill else _INSPECT_SECONDS)
        if answer is not None:
            snapshot = Snapshot.FromString(answer)
            incident.stacks.extend(sorted(snapshot.stacks, key=evidence.rank))
            incident.pools.extend(snapshot.report.pools)
        else:
            dump = await worker.dump_stacks(_GATHER_SECONDS / 2) if verdict.kill else ""
            self._add_dump(incident, dump)
        return self._close_incident(incident, verdict.summary)

    def _add_dump(self, incident: Incident, dump: str) -> None:
        crashed = incident.reason == "crashed"
        incident.stacks.extend(evidence.parse_dump(dump, self.worker.report.thread_names, fatal=crashed))
        incident.pools.extend(self.worker.report.pools)
        why = "the worker had exited" if crashed else "the loop did not answer"
        lost = "tasks" if incident.stacks else "all stacks"
        incident.missing.append(f"{lost}, and pool figures since the last beat: {why}")
        if dump.count("hread 0x") >= 100:
            incident.missing.append("threads past the first 100")

    def _close_incident(self, incident: Incident, lead: str) -> Incident:
        self.worker.catch_up()
        lines = [line for line in self._logs.recent(incident.app) if line.pid == incident.pid]
        incident.log.extend(format_line(line)[:4000] for line in lines[-50:])
        incident.summary = evidence.summarise(incident, lead, self.settings.directory)
        return incident

    def report(self, verdict: Verdict) -> asyncio.Task[None]:
        """A worker has one incident, whatever else befalls it."""
        if self._reporting is None:
            self._reporting = spawn(self._report(verdict))
        return self._reporting

    async def _report(self, verdict: Verdict) -> None:
        self._file(await self.inspect(verdict))

    def _file(self, incident: Incident) -> None:
        self.summary = incident.summary
        self._incidents.add(incident)

    # Ending.

    def bar(self) -> None:
        """From now on it starts no call, and hands back those that wait."""
        if not self.worker.exited.done():
            self.lane.retire()

    def kill(self, verdict: Verdict | None = None) -> None:
        """With a verdict, the evidence is taken first."""
        self.bar()
        self.ending = True
        if verdict is None:
            self.worker.kill()
        else:
            self.report(verdict).add_done_callback(lambda _: self.worker.kill())

    async def drain(self) -> None:
        """Calls with a deadline have until then, and all other work has drain_timeout."""
        exited, patient_until = self.worker.exited, monotonic() + self.settings.drain_timeout
        pause = 0.002
        while not self.ending and (now := monotonic()) < self.cutoff:
            if not self._has_work(patient=now < patient_until):
                break
            await asyncio.wait([exited], timeout=min(pause, self.cutoff - now))
            pause = min(0.1, pause * 2)
        if self.verdict and not self.ending:
            if self.lane.is_late(monotonic()):
                self.kill(self.verdict._replace(kill=True))
            await asyncio.wait([self.report(self.verdict)])
        if not self.ending:
            await self._stop()

    def _has_work(self, patient: bool) -> bool:
        """A call that waits behind strands is better off run again, if it may be."""
        blocked = set(self.worker.report.blocked_calls) if self.verdict else ()
        return any(
            call.is_wanted
            and (patient or (call.deadline and not call.done))
            and not (call.number in blocked and call.may_run_again)
            for call in self.lane.calls.values()
        )

    async def _stop(self) -> None:
        self.ending = True
        began = monotonic()
        grace = min(self.settings.drain_timeout, _SICK_STOP_SECONDS if self.verdict else math.inf)
        self.worker.link.send(0, wire.STOP, deadline=min(began + grace, self.cutoff))
        while not self.worker.exited.done():
            if monotonic() > max(began + _LEAST_STOP_SECONDS, min(began + grace, self.cutoff)):
                self.worker.kill()
            await asyncio.wait([self.worker.exited], timeout=0.05)

    async def _outlive(self) -> None:
        how = describe_exit(await asyncio.shield(self.worker.exited))
        incident = None
        if self.ending:
            how = f"was replaced ({self.verdict.reason})" if self.verdict else "was stopped"
        else:
            self.ending = True
            self.verdict = self.verdict or Verdict("crashed", f"the worker {how}", True)
            incident = None if self._reporting else self._open_incident("crashed")
        self._on_exit(self)
        self.lane.save_calls()
        await asyncio.shield(self.worker.gone)
        self.lane.settle(how)
        if incident:
            self._add_dump(incident, await self.worker.dump_stacks(0))
            self._file(self._close_incident(incident, f"the worker {how}"))
        elif self._reporting:
            await asyncio.wait([self._reporting])
        self.worker.slate.close()
