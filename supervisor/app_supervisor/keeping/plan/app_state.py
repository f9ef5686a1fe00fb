"""All that a keeper knows of its app, as plain values: what is wanted, and the phase of each worker."""

import asyncio
import math
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.code import Code

Reply = asyncio.Future[str]  # a command's result: why it failed, or "" for success


@dataclass(frozen=True, eq=False)
class Release:
    """What a worker runs. With no `code`, it loads what is on disk."""

    settings: AppSettings
    code: Code | None = None


@dataclass(frozen=True)
class Deploy:
    """A request to run what is on disk. Requests that come while one is starting are merged into the next."""

    settings: AppSettings
    reason: str
    force: bool
    asked_at: float
    replies: tuple[Reply, ...]


class WorkerPhase(StrEnum):
    STARTING = auto()
    SERVING = auto()
    TRIAL = auto()  # takes only the calls that test whether a fresh worker does better
    DRAINING = auto()
    ENDING = auto()  # dead or being killed, and not yet cleared up


@dataclass(frozen=True)
class WorkerState:
    number: int
    release: Release
    phase: WorkerPhase
    since: float  # when it entered that phase
    deploy: Deploy | None = None  # the deploy that this worker is starting for
    for_trial: bool = False
    code: Code | None = None  # what it loaded, which for a trial may be a fresh import of its release's
    unfit: str = ""  # why it is to be replaced
    sick_since: float = 0  # 0 if it is well, though it may be due for recycling
    urgent: bool = False  # its fault keeps other calls from being served
    forced: bool = False  # it is to be killed rather than drained
    cutoff: float = math.inf  # when its drain must end, whatever is running
    skip_stalled_calls: bool = False  # its drain no longer waits for calls that are stalled


class Mode(Enum):
    RUNNING = auto()
    IDLE = auto()  # by idle_timeout; a call wakes it
    STOPPING = auto()  # new calls are refused, and those admitted have yet to start
    STOPPED = auto()


class State(StrEnum):
    """The one word that `status` shows."""

    STOPPED = auto()  # by an operator; calls are refused
    IDLE = auto()  # a call starts it
    STARTING = auto()  # calls wait
    READY = auto()
    RESTARTING = auto()  # a healthy worker serves while its successor starts
    REPLACING = auto()  # a sick worker serves while its successor starts
    DEGRADED = auto()  # a sick worker serves, since its successor failed to start
    FAILED = auto()  # no worker; waiting to try again
    RETRYING = auto()  # no worker; trying again


@dataclass
class AppState:
    """All of a keeper's state. `decide` changes a copy, so other code may treat this as immutable."""

    # What is wanted.
    release: Release  # for every worker but a deploy's first
    mode: Mode = Mode.STOPPED
    count: int = 1  # within the range that `workers` gives
    wants_trial: bool = False
    next_deploy: Deploy | None = None

    # What exists. Workers are keyed by number, oldest first.
    workers: dict[int, WorkerState] = field(default_factory=dict)
    launched: int = 0
    unreplaced: tuple[tuple[int, str], ...] = ()  # each lost or unfit worker's number, and the reason
    has_been_ready: bool = False

    # Failed starts.
    failures: int = 0  # in a row
    short_lives: int = 0  # workers in a row that died within a second
    retry_at: float = 0
    start_error: str = ""
    deploy_error: str = ""  # of a deploy that left the earlier release in force

    # Commands that are in progress.
    awaiting_start: tuple[Reply, ...] = ()
    awaiting_stop: tuple[Reply, ...] = ()
    closed: str = "is stopped"  # why calls are refused while it is stopping or stopped
    stop_at: float = 0
    stop_cutoff: float = math.inf

    def in_phase(self, *phases: WorkerPhase) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.phase in phases]

    @property
    def deploying(self) -> WorkerState | None:
        return next((worker for worker in self.in_phase(WorkerPhase.STARTING) if worker.deploy), None)

    @property
    def newest_settings(self) -> AppSettings:
        """The settings of the latest deploy that has not failed, or else those in force."""
        return (self.next_deploy or (self.deploying or self).release).settings

    @property
    def fit(self) -> list[WorkerState]:
        """The serving workers that run the current release and are not due for replacement."""
        serving = self.in_phase(WorkerPhase.SERVING)
        return [worker for worker in serving if worker.release is self.release and not worker.unfit]

    @property
    def replacements(self) -> list[WorkerState]:
        """The workers that are starting on the current release, to serve."""
        starting = self.in_phase(WorkerPhase.STARTING)
        return [worker for worker in starting if worker.release is self.release and not worker.for_trial]

    @property
    def missing(self) -> int:
        """How many more workers must start. It is negative if there are too many."""
        return self.count - len(self.fit) - len(self.replacements)

    @property
    def trials(self) -> list[WorkerState]:
        return [one for one in self.in_phase(WorkerPhase.STARTING, WorkerPhase.TRIAL) if one.for_trial]

    @property
    def has_deploy(self) -> bool:
        return bool(self.deploying or (self.next_deploy and self.mode is Mode.RUNNING))

    @property
    def is_loading_from_disk(self) -> bool:
        return any(not worker.release.code for worker in self.in_phase(WorkerPhase.STARTING))

    @property
    def is_exclusive(self) -> bool:
        """Whether any release that runs, or is about to, allows only one worker at a time."""
        releases = [self.release, *(worker.release for worker in self.workers.values())]
        is_next = self.mode is Mode.RUNNING and self.newest_settings.exclusive
        return is_next or any(release.settings.exclusive for release in releases)

    @property
    def state(self) -> State:
        if self.mode in (Mode.STOPPED, Mode.IDLE):
            return State.STOPPED if self.mode is Mode.STOPPED else State.IDLE
        serving = self.in_phase(WorkerPhase.SERVING)
        deploying = self.deploying or self.next_deploy
        starting = any(not worker.for_trial for worker in self.in_phase(WorkerPhase.STARTING))
        if not serving:
            if deploying or not self.failures:
                return State.STARTING
            return State.RETRYING if starting else State.FAILED
        if all(worker.sick_since for worker in serving):
            return State.DEGRADED if self.failures and not starting else State.REPLACING
        outdated = any(worker.release is not self.release for worker in serving)
        return State.RESTARTING if deploying or outdated else State.READY


def backoff(failures: int, longest: float) -> float:
    """Seconds to wait after so many failures in a row."""
    return min(longest, 0.1 * 2.0 ** min(failures - 1, 32)) if failures > 0 else 0
