"""What goes into a keeper's inbox, and what its plan asks it to do in return."""

from dataclasses import dataclass

from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.plan.app_state import Release, Reply
from app_supervisor.processes.code import Code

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


@dataclass(frozen=True)
class Stop:
    reply: Reply
    why: str  # completes the refusal "APP ..."
    force: bool = False
    bounded: bool = False  # the whole stop takes at most drain_timeout


@dataclass(frozen=True)
class Wake:
    """Start an idle app. Unlike Start, this leaves a stopped app stopped."""

    reply: Reply | None = None


# Events in a worker's life.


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
class AllStarted:
    """Every call that was admitted before a stop has started."""


@dataclass(frozen=True)
class Timer:
    pass


Command = Start | Restart | Stop | Wake
Event = (
    Command | Started | StartFailed | Unfit | Lost | Gone | SetWorkerCount | IdleTimeout | AllStarted | Timer
)

# Actions. There is none to drain or kill a worker, since each worker's task follows its WorkerState.


@dataclass(frozen=True)
class Launch:
    worker: int
    release: Release
    fresh_after: float | None  # the template's libraries must be as new as this time; None takes any template
    must_be_healthy: bool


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
    error: str
    next_step: str
    repeated: bool


Action = Launch | AnswerCommand | CountRestart | ReportFailure
