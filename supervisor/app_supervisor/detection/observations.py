"""What the detector is told about an app. Times are on the monotonic clock, and 0 means never."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from app_supervisor.detection.track_record import TrackRecord


class Limits(NamedTuple):
    """What the app's settings allow."""

    hang_timeout: float
    # It may run one worker only, or keeps each client on one. A second process would then lack something.
    keeps_state: bool = True
    exclusive: bool = False


class Fate(Enum):
    """What has become of a call."""

    WAITING = auto()
    SUCCEEDED = auto()
    DECLINED = auto()  # it got some other reply, such as a 404 or a prompt 500
    WITHHELD = auto()  # a trial declined it, and since it could not be sent again its caller got an error
    DROPPED = auto()  # it ended in a way that shows nothing, as when its caller left at once
    # The rest are losses. Each came after an unusually long wait.
    LEFT = auto()  # its caller left
    EXPIRED = auto()  # its caller's own deadline passed
    FAILED = auto()
    TIMED_OUT = auto()  # the app's timeout passed


LOSSES = frozenset({Fate.LEFT, Fate.EXPIRED, Fate.FAILED, Fate.TIMED_OUT})


class SeenCall(NamedTuple):
    number: int
    record: TrackRecord
    arrived: float
    since: float  # when it last made progress
    fate: Fate = Fate.WAITING
    configured_timeout: float = 0  # the timeout that its handler or `timeouts` gives
    is_open_stream: bool = False  # a stream or WebSocket that has begun, and may rightly go quiet
    awaits_client: bool = False  # to send more of its request, or to read its reply


class Waits(Enum):
    """What a call, task or thread waits on."""

    OWN_LOCK = auto()  # a lock or semaphore that the app's own code takes and gives back
    POOL = auto()  # a pool, or any other lock inside the process
    SIGNAL = auto()  # an event, queue or future
    SLEEP = auto()
    OUTSIDE = auto()  # a socket, database or pipe, or a lock that another process may hold
    CLIENT = auto()
    OTHER = auto()  # it computes, waits for a child process, or is in code that we can't read


class Place(NamedTuple):
    """Where a call waits."""

    key: str  # calls with equal keys wait for the same thing
    waits: Waits
    words: str = ""  # such as "store.py:13 stock, on a lock"
    has_timer: bool = False  # a timer will end the wait before the call's deadline
    is_queued: bool = False  # it waits for a thread, and this is where that pool's threads stand
    hides_holder: bool = False  # the lock is taken in a generator, which is on no stack while it holds it


class Bystander(NamedTuple):
    """Something alive in the app's own code: a call, or else a task, thread or timer."""

    waits: Waits
    call: int = 0
    may_hold_lock: bool = False  # it is inside a `with` block, or has yet to release something
    may_hold_connection: bool = False
    is_job: bool = False  # it belongs to no call, and began after the worker's start-up


class Look(NamedTuple):
    """The result of asking a worker where calls wait."""

    at: float
    places: Mapping[int, Place]  # by call number
    bystanders: Sequence[Bystander] | None = None  # None unless the look covered the whole worker


class SeenHealth(NamedTuple):
    error: str  # how the last check failed, or "" if it passed
    failing_since: float
    failed_at: float  # when the last check that failed was sent
    passed_at: float
    is_crowded_out: bool = False  # healthy calls fill a thread pool, so a check may only be queueing


@dataclass
class SeenWorker:
    pid: int
    started_at: float = 0
    start_seconds: float = 0
    calls: Sequence[SeenCall] = ()  # those that run or queue in it, and have had no answer
    lost: Sequence[SeenCall] = ()  # those that it has lost since the last observation
    look: Look | None = None  # one that has finished since the last observation
    health: SeenHealth | None = None
    is_silent: bool = False  # its loop is blocked, which needs no trial to judge


class CaseKey(NamedTuple):
    pid: int
    place: str  # a Place's key, or HEALTH


HEALTH = "health"


class SeenDetour(NamedTuple):
    """What has become of the calls that one case had diverted."""

    is_holding: bool = False  # a call waits for a trial
    sent: Sequence[SeenCall] = ()  # to other workers; each is listed until it has been listed as over
    probe: SeenCall | None = None  # the last that was sent to the stalled worker, to test it


@dataclass
class SeenApp:
    limits: Limits
    serving: Sequence[SeenWorker]
    records: Collection[TrackRecord] = ()
    trial: SeenWorker | None = None  # once it is ready
    trial_is_granted: bool = False  # the keeper runs, or still means to start, the trial that was asked for
    refused_at: float = 0  # when a call was last refused for want of room
    detours: Mapping[CaseKey, SeenDetour] = field(default_factory=dict)
