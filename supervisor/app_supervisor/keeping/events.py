"""What goes into a keeper's inbox, and what its plan asks it to do in return."""

from dataclasses import dataclass

from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.states import Release, Reply
from app_supervisor.processes.code import Code

# Commands. Each has its own reply, so that nothing of one leaks into the next.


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
    bounded: bool = False  # all of it takes at most drain_timeout


@dataclass(frozen=True)
class Wake:
    """An idle app is wanted. Unlike Start, this leaves a stopped one stopped."""

    reply: Reply | None = None


# What befalls a worker.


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
    worker: int
    reason: str
    sick: bool = True  # if not, it is only due for recycling
    urgent: bool = False


@dataclass(frozen=True)
class Lost:
    """It has exited, or must be killed."""

    worker: int
    reason: str


@dataclass(frozen=True)
class Gone:
    """Nothing of it is left. This is the last event of every worker."""

    worker: int


# What the keeper's checks find.


@dataclass(frozen=True)
class Need:
    count: int
    trial: bool


@dataclass(frozen=True)
class Rest:
    """Nobody has called for idle_timeout."""


@dataclass(frozen=True)
class AllStarted:
    """Every call that was admitted before a stop has started."""


@dataclass(frozen=True)
class Timer:
    pass


Command = Start | Restart | Stop | Wake
Event = Command | Started | StartFailed | Unfit | Lost | Gone | Need | Rest | AllStarted | Timer

# Actions. To drain or kill a worker is no action, since each worker follows its own state.


@dataclass(frozen=True)
class Launch:
    worker: int
    release: Release
    as_of: float | None  # its libraries must be no older than this; None for a start that can't wait
    must_be_healthy: bool


@dataclass(frozen=True)
class Answer:
    reply: Reply
    error: str = ""


@dataclass(frozen=True)
class CountRestart:
    reason: str
    replaced: int | None  # the worker, if it was for a fault of its own


@dataclass(frozen=True)
class ReportFailure:
    error: str
    next_step: str
    repeated: bool


Action = Launch | Answer | CountRestart | ReportFailure
