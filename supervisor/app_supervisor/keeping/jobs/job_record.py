"""What is known of one job, and how time and runs change that. It does no I/O, and is given the clock.

Fronts of different releases share these records, so a field may be added, with a default, but not changed.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from app_supervisor.keeping.jobs.schedule import Schedule, next_time

# As in cron, a larger step of the clock is a correction: no run is made up for it, or held back by it.
LARGEST_STEP_SECONDS = 3 * 3600


@dataclass(frozen=True)
class JobRun:
    began: float
    ended: float = 0
    error: str = ""  # why it failed, such as "exited with code 3"

    @property
    def result(self) -> str:
        if not self.ended:
            return "running"
        return "failed" if self.error else "succeeded"


@dataclass(frozen=True)
class JobRecord:
    """Times are on the wall clock, and 0 if there is none."""

    schedule: Schedule | None = None  # None if the job is stopped or removed
    is_stopped: bool = False  # which tells an earlier front to end its run
    since: float = 0  # only the schedule's times after this are still to come
    last_due: float = 0  # when a time last came, whether it was run or skipped
    next_run: float = 0
    last_run: JobRun | None = None
    last_success: float = 0  # when that run ended
    failure: str = ""  # the latest run's error, until a run succeeds
    failing_since: float = 0

    @property
    def is_running(self) -> bool:
        return self.last_run is not None and not self.last_run.ended

    def begin_run(self, now: float) -> Self:
        return replace(self, last_run=JobRun(now))

    def end_run(self, now: float, error: str) -> Self:
        assert self.last_run
        run = JobRun(self.last_run.began, max(now, self.last_run.began), error)
        if error:
            return replace(self, last_run=run, failure=error, failing_since=self.failing_since or now)
        return replace(self, last_run=run, last_success=now, failure="", failing_since=0)


class Advance(NamedTuple):
    record: JobRecord
    is_due: bool = False
    missed: float = 0  # the first of the times that passed unseen and get no run of their own


def advance(record: JobRecord, schedule: Schedule | None, now: float) -> Advance:
    """Bring a record up to `now`, from when `schedule` is in force.

    Until now the record's own schedule was, so a change neither drops a time nor makes a past one due.
    Several times that passed unseen, as in a paused machine, get one run.
    """
    # If the clock was set back, the times that it passes again are not run again.
    last_due = record.last_due if record.last_due - now <= LARGEST_STEP_SECONDS else 0
    since = max(min(record.since, now), last_due)
    is_due, missed = False, 0.0
    if (before := record.schedule) and (first := next_time(before, since)) <= now:
        is_due = next_time(before, max(since, now - LARGEST_STEP_SECONDS)) <= now
        missed = first if not is_due or next_time(before, first) <= now else 0
        since = last_due = now
    if schedule != before:
        since = max(since, now)
    next_run = next_time(schedule, since) if schedule else 0
    record = replace(record, schedule=schedule, since=since, last_due=last_due, next_run=next_run)
    return Advance(record, is_due, missed)
