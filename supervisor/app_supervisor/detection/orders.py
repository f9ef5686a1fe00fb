"""What the detector asks the keeper to do, and to show."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from app_supervisor.detection.observations import CaseKey
from app_supervisor.detection.track_record import TrackRecord


class Diversion(NamedTuple):
    """Where new calls to stuck handlers and routes go."""

    stuck: frozenset[TrackRecord]
    # If nearly all routes are stuck, those that are not. Calls to the untried rest are then diverted too.
    working: frozenset[TrackRecord] | None = None
    to: tuple[int, ...] = ()  # pids
    room: float = 0  # how many more calls those may be given
    holds: bool = False  # a call that they can't take waits, instead of going to the stalled worker
    probes: bool = False  # the next call goes to the stalled worker


class Stuck(NamedTuple):
    """The calls that a worker is not expected to finish."""

    records: frozenset[TrackRecord] = frozenset()  # all unanswered calls to these
    calls: frozenset[int] = frozenset()


class Replacement(NamedTuple):
    pid: int
    reason: str
    summary: str
    calls: tuple[int, ...] = ()  # the stalled calls, whose place the incident names
    must_exit_soon: bool = False  # it may hold a lock that its replacement needs


class TroubleKind(StrEnum):
    STALL = auto()  # calls have stopped finishing, and the cause is not yet known
    OUTAGE = auto()  # a fresh worker did no better
    UNHEALTHY = auto()
    BLOCKED_KEY = auto()


class Trouble(NamedTuple):
    """What is wrong with an app whose workers are up, in words."""

    kind: TroubleKind
    public: str  # for the open status page
    full: str  # for admins: it may name the app's own line, an error's text, or a call
    routes: tuple[str, ...] = ()
    since: float = 0  # on the monotonic clock; 0 if it is not known


@dataclass
class Orders:
    wants_trial: bool = False
    trial_began: str = ""  # why, if it is asked for just now
    trial_ended: str = ""  # how, if it ends just now
    diversions: dict[CaseKey, Diversion] = field(default_factory=dict)
    replacements: list[Replacement] = field(default_factory=list)
    troubles: list[Trouble] = field(default_factory=list)
    # These are by pid.
    stuck: dict[int, Stuck] = field(default_factory=dict)
    undecided: set[int] = field(default_factory=set)  # a trial has yet to show if a fresh worker does better
    whole_looks: set[int] = field(default_factory=set)  # the next look should cover the whole worker
    health_checks: set[int] = field(default_factory=set)  # should be checked again soon
