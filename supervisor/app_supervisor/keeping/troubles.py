"""What is wrong with an app whose workers are up, in words."""

from enum import StrEnum, auto
from typing import NamedTuple


class TroubleKind(StrEnum):
    STALL = auto()  # calls have stopped finishing, and the cause is being tested
    OUTAGE = auto()  # a fresh worker did no better
    UNHEALTHY = auto()
    BLOCKED_KEY = auto()


class Trouble(NamedTuple):
    kind: TroubleKind
    public: str  # for the open status page
    full: str  # for admins: it may name the app's own line, an error's text, or a call
