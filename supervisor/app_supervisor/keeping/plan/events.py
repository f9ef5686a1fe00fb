"""What goes into a keeper's inbox, and what its plan asks it to do in return."""

from dataclasses import dataclass

from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.plan.app_state import Canary, Deploy, Release, Reply
from app_supervisor.processes.code import Code, Location

# Commands. Each carries its own reply, so that no caller gets another command's result.


@dataclass(frozen=True)
class Start:
    reply: Reply
    lazily: bool = False  # go idle, and leave the start to the first call


@dataclass(frozen=True)
class Restart:
    reply: Reply
    reason: str
    settings: AppSettings
    force: bool = False
    only_if_started: bool = False  # a stopped app, or one that awaits its first call, only takes the settings
    canary: Canary | None = None
    with_app: bool = False  # this is a part, whose app has been deployed


@dataclass(frozen=True)
class RollBack:
    reply: Reply
    with_app: bool = False  # this is a part, whose app has been rolled back
    is_gone: bool = False  # the earlier release's directory has been removed


@dataclass(frozen=True)
class CallOffCanary:
    reply: Reply


@dataclass(frozen=True)
class RunJob:
    """Run a job once. The reply comes when the run is over."""

    reply: Reply


@dataclass(frozen=True)
class Stop:
    reply: Reply
    why: str  # completes the refusal "APP ..."
    force: bool = False
    bounded: bool = False  # the whole stop takes at most drain_timeout
    patient: bool = False  # a job's run goes on to its end, and a command has as long as it needs to exit


@dataclass(frozen=True)
class Wake:
    """Start an idle app. Unlike Start, this leaves a stopped app stopped."""

    reply: Reply | None = None


# What a part is told of its app.


@dataclass(frozen=True)
class Follow:
    """The app's release is here, so the part's next deploy loads from here too."""

    location: Location | None
    error: str = ""  # why there is no such place yet


@dataclass(frozen=True)
class KeepForRollback:
    """The app has a new release. If it is rolled back, the part returns to the one that it has now."""


# The ends of a deploy's other steps.


@dataclass(frozen=True)
class Prepared:
    """The `before_deploy` commands are over. Each `Prepare` leads to one of these, even if cancelled."""

    location: Location
    succeeded: int  # how many of them, counting earlier tries
    error: str = ""


@dataclass(frozen=True)
class CanaryEnded:
    error: str = ""  # why it is turned down; with none, it takes over


# Events in a worker's life.


@dataclass(frozen=True)
class SameCode:
    """The worker is about to load from disk, which still has the code that its `Launch` compared with."""

    worker: int


@dataclass(frozen=True)
class Started:
    worker: int
    code: Code


@dataclass(frozen=True)
class StartFailed:
    worker: int
    error: str


@dataclass(frozen=True)
class Unfit:
    """A serving worker should be replaced, and then drained."""

    worker: int
    reason: str
    sick: bool = True  # False if the worker is only due for recycling
    urgent: bool = False
    skip_stalled_calls: bool = False  # its drain is not to wait for calls that are stalled


@dataclass(frozen=True)
class Lost:
    """The worker has exited, or must be killed."""

    worker: int
    reason: str


@dataclass(frozen=True)
class Gone:
    """The worker and its descendants are dead and cleaned up. This is every worker's last event."""

    worker: int
    failure: str = ""  # why a job's run failed


# What the keeper's checks find.


@dataclass(frozen=True)
class SetWorkerCount:
    """The app needs `count` serving workers, and a trial worker if `trial`."""

    count: int
    trial: bool


@dataclass(frozen=True)
class IdleTimeout:
    """Nobody has called for idle_timeout."""


@dataclass(frozen=True)
class AddressFreed:
    """An address that the app could not listen on is now its own."""


@dataclass(frozen=True)
class AllStarted:
    """Every call that was admitted before a stop has started."""


@dataclass(frozen=True)
class Timer:
    pass


Command = Start | Restart | RollBack | CallOffCanary | RunJob | Stop | Wake
Event = (
    Command
    | (Follow | KeepForRollback)
    | (Prepared | CanaryEnded)
    | (SameCode | Started | StartFailed | Unfit | Lost | Gone)
    | (SetWorkerCount | IdleTimeout | AddressFreed | AllStarted | Timer)
)

# Actions. There is none to drain or kill a worker, since each worker's task follows its WorkerState.


@dataclass(frozen=True)
class Launch:
    worker: int
    release: Release
    fresh_after: float | None  # the template's libraries must be as new as this time; None takes any template
    must_be_healthy: bool
    compare_with: Code | None  # what last served, if this start may turn out to change nothing


@dataclass(frozen=True)
class Prepare:
    """Run the release's `before_deploy`."""

    release: Release


@dataclass(frozen=True)
class CancelPreparing:
    pass


@dataclass(frozen=True)
class DeployBegan:
    deploy: Deploy


@dataclass(frozen=True)
class DeployEnded:
    """Each `DeployBegan` is followed by one of these, before the next."""

    deploy: Deploy
    error: str = ""


@dataclass(frozen=True)
class CanaryBegan:
    """Its first worker is ready. Compare the releases until `CanaryEnded` or `DeployEnded`."""

    deploy: Deploy


@dataclass(frozen=True)
class Loaded:
    """An app that had no code has started on what is on disk."""

    release: Release


@dataclass(frozen=True)
class AnswerCommand:
    reply: Reply
    error: str = ""


@dataclass(frozen=True)
class CountRestart:
    reason: str
    replaced: int | None  # the number of the worker, if it was replaced for a fault of its own


@dataclass(frozen=True)
class ReportFailure:
    what: str
    error: str
    next_step: str
    repeated: bool


DeployAction = Prepare | CancelPreparing | DeployBegan | CanaryBegan | DeployEnded | Loaded
Action = Launch | DeployAction | AnswerCommand | CountRestart | ReportFailure
