"""What doors and reporting may know of one app. A keeper makes a new view after each change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.orders import Trouble
from app_supervisor.keeping.checks.trials import TrialRecord
from app_supervisor.keeping.plan.app_state import State, WorkerPhase
from app_supervisor.keeping.workers.kept_worker import KeptWorker, RestartSummary
from app_supervisor.processes.code import Code

FAILED_DEPLOY = "failed_deploy"


class HistoryEntry(NamedTuple):
    """A restart, or a deploy that failed."""

    time: float  # on the wall clock
    reason: str  # one of RESTART_REASONS, or FAILED_DEPLOY
    summary: RestartSummary


class WorkerView(NamedTuple):
    worker: KeptWorker  # for its figures, which change all the time
    phase: WorkerPhase
    sick: bool

    @property
    def state(self) -> str:
        if self.phase is WorkerPhase.SERVING and self.sick:
            return "sick"
        return WorkerPhase.DRAINING if self.phase is WorkerPhase.ENDING else self.phase


@dataclass(frozen=True)
class View:
    state: State
    settings: AppSettings  # in force
    newest_settings: AppSettings  # the settings of a deploy that is under way, or else those in force
    code: Code | None = None
    workers: tuple[WorkerView, ...] = ()  # oldest first, from when each is ready until it is gone
    closed: bool = True  # it is stopped, or stopping
    has_been_ready: bool = False
    starting_since: float = 0  # on the monotonic clock; 0 unless a worker is starting, trials apart
    start_error: str = ""  # why the last start failed, until one succeeds
    deploy_error: str = ""  # why the last deploy failed, if the earlier code is in force
    history: tuple[HistoryEntry, ...] = ()  # the last few, oldest first
    troubles: tuple[Trouble, ...] = ()
    trials: Sequence[TrialRecord] = ()  # the last few, oldest first; it changes in place

    @property
    def serving(self) -> list[KeptWorker]:
        return [one.worker for one in self.workers if one.phase is WorkerPhase.SERVING]

    @property
    def draining(self) -> list[KeptWorker]:
        return [one.worker for one in self.workers if one.phase in (WorkerPhase.DRAINING, WorkerPhase.ENDING)]

    @property
    def stranded(self) -> int:
        return sum(pool.stranded for one in self.workers for pool in one.worker.process.report.pools)

    @property
    def is_up(self) -> bool:
        return self.state in (State.READY, State.RESTARTING, State.IDLE) and not self.closed

    @property
    def last_restart(self) -> HistoryEntry | None:
        return next((one for one in reversed(self.history) if one.reason != FAILED_DEPLOY), None)
