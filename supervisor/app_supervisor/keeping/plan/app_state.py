"""All that a keeper knows of its app, as plain values: what is wanted, and the phase of each worker."""

import asyncio
import math
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from app_supervisor.config.kinds import AppKind
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.code import Code, Location

Reply = asyncio.Future[str]  # a command's result: why it failed, or "" for success
# The results that code acts on. Any other is only text for the operator.
CALLED_OFF = "the canary was called off"
COULD_NOT_START = "the job could not start; its incident says why"
PART_FAILED = "the app itself succeeded, but its part"  # the rest of the result says which, and why

RECYCLED = "recycled"  # the one reason to replace a worker that is no fault


@dataclass
class Origin:
    """Where a release came from. It is mutable because git is asked while the release starts."""

    commit: str = ""


@dataclass(frozen=True, eq=False)
class Release:
    """What a worker runs. With no `code`, it loads what is on disk."""

    settings: AppSettings
    code: Code | None = None
    location: Location | None = None  # where to find it on disk, if that was settled before it was loaded
    prepared: int = 0  # how many of its `before_deploy` commands have succeeded
    origin: Origin = field(default_factory=Origin)

    @property
    def is_job(self) -> bool:
        return self.settings.kind is AppKind.JOB

    @property
    def is_settled(self) -> bool:
        """Whether it has been deployed, and so is there to fall back on. A job has no start to pass."""
        return bool(self.code) or self.is_job

    @property
    def needs_preparing(self) -> bool:
        return not self.code and self.prepared < len(self.settings.before_deploy)


class Past(NamedTuple):
    """What a rollback needs to know. It outlives a stop, a recovery and an upgrade."""

    served: Release | None = None  # the last release to have served, which is usually the one in force
    previous: Release | None = None  # the one that a rollback returns to
    undone: AppSettings | None = None  # after a rollback, and until the next deploy: the settings it undid


class Canary(NamedTuple):
    percent: float
    seconds: float


@dataclass(frozen=True)
class Deploy:
    """A request to change the release. Requests that come while one is under way are merged into the next."""

    release: Release
    reason: str
    force: bool = False
    canary: Canary | None = None
    is_rollback: bool = False
    with_app: bool = False  # a part is following its app
    asked_at: float = 0
    replies: tuple[Reply, ...] = ()
    is_same_code: bool = False  # as that of the release in force; known once a canary has started


class WorkerPhase(StrEnum):
    STARTING = auto()
    SERVING = auto()
    TRIAL = auto()  # takes only the calls that test whether a fresh worker does better
    CANARY = auto()  # runs a new release, on a share of the calls
    DRAINING = auto()
    ENDING = auto()  # dead or being killed, and not yet cleared up


@dataclass(frozen=True)
class WorkerState:
    """An app's worker, one process of a command, or a job's run."""

    number: int
    release: Release
    phase: WorkerPhase
    since: float  # when it entered that phase
    deploy: Deploy | None = None  # the deploy that this worker is starting for
    run: Reply | None = None  # for a job's run: answered once it is gone
    for_trial: bool = False
    code: Code | None = None  # what it loaded, which for a trial may be a fresh import of its release's
    is_same_code: bool = False  # what it found on disk is what last served
    unfit: str = ""  # why it is to be replaced
    sick_since: float = 0  # 0 if it is well, though it may be due for recycling
    urgent: bool = False  # its fault keeps other calls from being served
    forced: bool = False  # it is to be killed rather than drained
    cutoff: float = math.inf  # when its drain must end, whatever is running
    skip_stalled_calls: bool = False  # its drain no longer waits for calls that are stalled

    @property
    def is_program(self) -> bool:
        return self.release.settings.kind is not AppKind.APP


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
    SCHEDULED = auto()  # a job, between runs
    RUNNING = auto()  # a job, in a run


@dataclass
class AppState:
    """All of a keeper's state. `decide` changes a copy, so other code may treat this as immutable."""

    # What is wanted.
    release: Release  # for every worker but a deploy's first
    mode: Mode = Mode.STOPPED
    count: int = 1  # within the range that `workers` gives
    wants_trial: bool = False
    next_deploy: Deploy | None = None
    next_run: Reply | None = None
    followed: Location | None = None  # for a part: where its app's release is, once that is known
    cannot_follow: str = ""  # why it is not known, if that may last

    # What exists. Workers are keyed by number, oldest first.
    workers: dict[int, WorkerState] = field(default_factory=dict)
    launched: int = 0
    unreplaced: tuple[tuple[int, str], ...] = ()  # each lost or unfit worker's number, and the reason
    has_been_ready: bool = False
    past: Past = field(default_factory=Past)

    # Failed starts.
    failures: int = 0  # in a row
    short_lives: int = 0  # workers in a row that died within a second
    retry_at: float = 0
    start_error: str = ""
    deploy_error: str = ""  # of a deploy that left the earlier release in force

    # Commands that are in progress.
    preparing: Release | None = None  # the release whose `before_deploy` is running
    begun_deploy: Deploy | None = None  # under way, but not waiting for its first worker to start
    awaiting_start: tuple[Reply, ...] = ()
    awaiting_stop: tuple[Reply, ...] = ()
    closed: str = "is stopped"  # why calls are refused while it is stopping or stopped
    stop_at: float = 0
    stop_cutoff: float = math.inf
    stop_is_patient: bool = False

    def in_phase(self, *phases: WorkerPhase) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.phase in phases]

    @property
    def deploying(self) -> WorkerState | None:
        return next((worker for worker in self.workers.values() if worker.deploy), None)

    @property
    def deploy(self) -> Deploy | None:
        """The deploy that is under way. There is never more than one."""
        return worker.deploy if (worker := self.deploying) else self.begun_deploy

    @property
    def canary(self) -> Deploy | None:
        """The deploy whose release is being compared with the one in force."""
        deploy = self.begun_deploy
        return deploy if deploy and deploy.canary and deploy.release.code else None

    @property
    def canary_workers(self) -> list[WorkerState]:
        workers = self.in_phase(WorkerPhase.STARTING, WorkerPhase.CANARY)
        return [worker for worker in workers if self.canary and worker.release is self.canary.release]

    @property
    def newest_settings(self) -> AppSettings:
        """The settings of the latest deploy that has not failed, or else those in force."""
        return (self.next_deploy or self.deploy or self).release.settings

    @property
    def fit(self) -> list[WorkerState]:
        """The serving workers that run the current release and are not due for replacement."""
        serving = self.in_phase(WorkerPhase.SERVING)
        return [worker for worker in serving if worker.release is self.release and not worker.unfit]

    @property
    def replacements(self) -> list[WorkerState]:
        """The workers that are starting on the current release, to serve."""
        starting = self.in_phase(WorkerPhase.STARTING)
        return [one for one in starting if one.release is self.release and not (one.for_trial or one.deploy)]

    @property
    def missing(self) -> int:
        """How many more workers must start. It is negative if there are too many."""
        return self.count - len(self.fit) - len(self.replacements)

    @property
    def trials(self) -> list[WorkerState]:
        return [one for one in self.in_phase(WorkerPhase.STARTING, WorkerPhase.TRIAL) if one.for_trial]

    @property
    def has_deploy(self) -> bool:
        return bool(self.deploy or (self.next_deploy and self.mode is Mode.RUNNING))

    @property
    def closed_why(self) -> str:
        return self.closed if self.mode in (Mode.STOPPING, Mode.STOPPED) else ""

    @property
    def is_loading_from_disk(self) -> bool:
        return any(not worker.release.code for worker in self.in_phase(WorkerPhase.STARTING))

    @property
    def is_exclusive(self) -> bool:
        """Whether a worker may start only once all others are gone, as it may for a change of kind."""
        releases = [self.release, *(worker.release for worker in self.workers.values())]
        if self.mode is Mode.RUNNING and not self.preparing and (deploy := self.deploy or self.next_deploy):
            releases += [deploy.release] * (not deploy.release.needs_preparing)
        kinds = {release.settings.kind for release in releases}
        return len(kinds) > 1 or any(release.settings.exclusive for release in releases)

    @property
    def state(self) -> State:
        if self.mode in (Mode.STOPPED, Mode.IDLE):
            return State.STOPPED if self.mode is Mode.STOPPED else State.IDLE
        if self.release.is_job:
            return State.RUNNING if any(worker.run for worker in self.workers.values()) else State.SCHEDULED
        serving = self.in_phase(WorkerPhase.SERVING)
        deploying = self.deploy or self.next_deploy
        starting = self.preparing or any(not one.for_trial for one in self.in_phase(WorkerPhase.STARTING))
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
