"""The front's task that starts each job when it is due, and records how the run ends.

A run is written to the shared ledger before it starts, so no front starts it again. Its front holds the job's
lock until the run's end is written too. A run that has neither an end nor a lock was lost with its front.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import anyio

from app_protos.errors import CallError
from app_protos.report_pb2 import Incident
from app_supervisor.keeping.history import EntryKind, Histories, HistoryEntry
from app_supervisor.keeping.jobs.job_ledger import JobLedger, LedgerBusyError
from app_supervisor.keeping.jobs.job_record import LARGEST_STEP_SECONDS, JobRecord, advance
from app_supervisor.keeping.jobs.schedule import Schedule
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.routing.admission.locks import POLL_SECONDS
from app_supervisor.text.units import duration, timestamp

log = logging.getLogger("app_supervisor")

_TICK_SECONDS = 1  # how soon a step of the clock, or another front's change, is seen
_LOST = "the job was killed when the supervisor's front was lost, and is not run again"


class Scheduler:
    def __init__(
        self,
        ledger: JobLedger,
        keepers: Callable[[], Mapping[str, Keeper]],
        add_incident: Callable[[Incident], None],
        histories: Histories,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._ledger = ledger
        self._keepers = keepers
        self._add_incident = add_incident
        self._histories = histories
        self._clock = clock
        self._runs: dict[str, asyncio.Future[str]] = {}  # this front's, until their ends are recorded
        self._stopped: set[str] = set()  # those of them that were stopped for a later front
        self._has_begun = self._is_closed = False

    async def run(self) -> None:
        self._has_begun = True
        while True:
            pause = POLL_SECONDS
            if self.tick():
                now, times = self._clock(), (record.next_run for record in self._ledger.records.values())
                pause = min([_TICK_SECONDS, *(max(pause, one - now) for one in times if one > now)])
            await anyio.sleep(pause)

    def close(self) -> None:
        """Start no more runs, and leave the schedules to the next front. Call this before the apps stop."""
        self._is_closed = True

    async def flush(self) -> None:
        with anyio.move_on_after(1):
            while self._runs and not self.tick():
                await anyio.sleep(POLL_SECONDS)
        await self._ledger.flush()

    def on_change(self, name: str) -> None:
        """Put an app's new schedule in force at once."""
        if self._has_begun and not self._is_closed and self._wanted(name) != self._ledger.job(name).schedule:
            self.tick()

    async def run_now(self, name: str) -> asyncio.Future[str]:
        """Ask for a run outside the schedule, and return its result to come. Raises CallError."""
        while True:
            if self._is_closed or not self._wanted(name):
                raise CallError("app_unavailable", f"{name} is being stopped")
            with contextlib.suppress(LedgerBusyError), self._ledger.edit() as records:
                record = self._note_end(name, records.get(name, JobRecord()))
                records[name] = self._begin(name, record) if not record.is_running else record
                break
            await anyio.sleep(POLL_SECONDS)
        if record.last_run and record.is_running:
            message = (
                f"{name} has been running since {timestamp(record.last_run.began)}, and runs never overlap"
            )
            raise CallError("app_unavailable", message, code="FAILED_PRECONDITION")
        return self._runs[name]

    def tick(self) -> bool:
        """Record the runs that have ended, and start those that are due. False if the ledger was busy."""
        with contextlib.suppress(LedgerBusyError), self._ledger.edit() as records:
            if self._is_closed:
                for name in list(self._runs):
                    records[name] = self._note_end(name, records.get(name, JobRecord()))
                    self._follow_later_front(name, records[name])
                return True
            for name in {*records, *filter(self._wanted, self._keepers())}:
                record = records[name] = self._advance(name, records.get(name, JobRecord()))
                # A removed job's record stays for a while, in case the removal is undone.
                is_old = self._clock() - record.since > LARGEST_STEP_SECONDS
                if is_old and name not in self._keepers() and not record.is_running:
                    del records[name]
            return True
        return False

    def _wanted(self, name: str) -> Schedule | None:
        keeper = self._keepers().get(name)
        if not keeper or keeper.view.closed or not keeper.view.settings.schedule:
            return None
        return Schedule(keeper.view.settings.schedule, keeper.view.settings.timezone)

    def _advance(self, name: str, record: JobRecord) -> JobRecord:
        record, is_due, missed = advance(self._note_end(name, record), self._wanted(name), self._clock())
        record = replace(record, is_stopped=name in self._keepers() and self._keepers()[name].view.closed)
        if missed:
            self._skip(name, missed, "the clock jumped, or the supervisor was held up")
        if not is_due or not record.schedule:
            return record
        if record.last_run and record.is_running:
            why = f"the one that began at {timestamp(record.last_run.began)} is still running"
            self._skip(name, record.last_due, why)
            return record
        return self._begin(name, record)

    def _skip(self, name: str, when: float, why: str) -> None:
        log.warning("skipped a run at %s, since %s", timestamp(when), why, extra={"app": name})
        self._histories.of(name).record(HistoryEntry(EntryKind.JOB, why, time=when, result="skipped"))

    def _begin(self, name: str, record: JobRecord) -> JobRecord:
        self._ledger.take_run(name)  # which is free, since the record has no run under way
        # It starts later, when the record has been written.
        self._runs[name] = self._keepers()[name].run_job()
        self._runs[name].add_done_callback(lambda _: self.tick())
        return record.begin_run(self._clock())

    def _note_end(self, name: str, record: JobRecord) -> JobRecord:
        """Return the record with the end of its run, if that has ended here or was lost."""
        if not (record.last_run and record.is_running):
            return record
        now, began = self._clock(), record.last_run.began
        if reply := self._runs.get(name):
            if not reply.done():
                return record
            self._stopped.discard(name)
            incident_id = self._ledger.incident_ids.pop(name, "")
            if not (error := self._runs.pop(name).result()):
                log.info("the run succeeded in %s", duration(now - began), extra={"app": name})
        elif self._ledger.take_run(name):
            error, summary = _LOST, f"{_LOST}; it had run since {timestamp(began)}"
            incident = Incident(app=name, time=timestamp(now), reason="job_failed", summary=summary)
            self._add_incident(incident)
            incident_id = incident.id
        else:
            return record
        self._ledger.release_run(name)
        summary, result = error or "the job exited with code 0", "failed" if error else "succeeded"
        entry = HistoryEntry(
            EntryKind.JOB, summary, time=began, ended=now, result=result, incident=incident_id
        )
        self._histories.of(name).record(entry)
        return record.end_run(now, error)

    def _follow_later_front(self, name: str, record: JobRecord) -> None:
        """Stop our run of a job that was stopped after an upgrade."""
        if record.is_running and record.is_stopped and name not in self._stopped:
            self._stopped.add(name)
            if keeper := self._keepers().get(name):
                keeper.stop()
