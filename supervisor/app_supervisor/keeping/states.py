"""Every state that an app can be in, and every way out of it. No I/O.

Each state is three facts: whether a worker serves, whether another is starting, and whether a timer
runs. The keeper makes those true after each event, so nothing else needs to be said here.

- A worker that serves is never given up for one that has not started.
- Calls wait for a worker only while there is reason to expect one: after a failed start they fail fast.
- An event that a row leaves out is a bug in the keeper, and raises.
"""

from enum import StrEnum, auto


class State(StrEnum):
    STOPPED = auto()  # by an operator; calls are refused
    IDLE = auto()  # by idle_timeout; a call starts it
    STARTING = auto()  # calls wait
    READY = auto()
    RESTARTING = auto()  # a healthy worker serves while its successor starts
    REPLACING = auto()  # so does a sick one
    DEGRADED = auto()  # a sick worker serves, since its successor failed to start
    FAILED = auto()  # no worker; waiting to try again
    RETRYING = auto()  # no worker; trying again


class Event(StrEnum):
    START = auto()  # an operator's start
    STOP = auto()
    RESTART = auto()  # an operator's, or a change of settings
    REST = auto()  # nobody has called for idle_timeout
    DEMAND = auto()  # a call is waiting
    SICK = auto()  # a verdict on the serving worker, which still runs
    LOST = auto()  # the serving worker is dead, or as good as
    STARTED = auto()
    START_FAILED = auto()
    TIMER = auto()  # the back-off has passed


S, E = State, Event

STARTS = {S.STARTING, S.RESTARTING, S.REPLACING, S.RETRYING}
SERVES = {S.READY, S.RESTARTING, S.REPLACING, S.DEGRADED}
BACKS_OFF = {S.DEGRADED, S.FAILED}

_MOVES: dict[State, dict[Event, State]] = {
    S.STOPPED: {E.START: S.STARTING, E.RESTART: S.STARTING, E.REST: S.IDLE},
    S.IDLE: {E.START: S.STARTING, E.RESTART: S.STARTING, E.DEMAND: S.STARTING},
    S.STARTING: {E.STARTED: S.READY, E.START_FAILED: S.FAILED},
    S.READY: {E.RESTART: S.RESTARTING, E.SICK: S.REPLACING, E.LOST: S.STARTING, E.REST: S.IDLE},
    S.RESTARTING: {E.STARTED: S.READY, E.START_FAILED: S.READY, E.SICK: S.REPLACING, E.LOST: S.STARTING},
    S.REPLACING: {E.STARTED: S.READY, E.START_FAILED: S.DEGRADED, E.LOST: S.STARTING},
    S.DEGRADED: {E.RESTART: S.REPLACING, E.TIMER: S.REPLACING, E.LOST: S.RETRYING},
    S.FAILED: {E.START: S.STARTING, E.RESTART: S.STARTING, E.TIMER: S.RETRYING},
    S.RETRYING: {E.START: S.STARTING, E.RESTART: S.STARTING, E.STARTED: S.READY, E.START_FAILED: S.FAILED},
}
# Anyone may ask for these at any time. Where a row leaves one out, what it asks is in hand already.
_REQUESTS = {E.START, E.RESTART, E.DEMAND}

TABLE = {
    state: dict.fromkeys(_REQUESTS, state) | {E.STOP: S.STOPPED} | moves for state, moves in _MOVES.items()
}


def after(state: State, event: Event) -> State:
    try:
        return TABLE[state][event]
    except KeyError:
        raise ValueError(f"an app that is {state} can't take the event {event}") from None


def backoff(failures: int, longest: float) -> float:
    """Seconds to wait after so many failures in a row."""
    return min(longest, 0.1 * 2.0 ** min(failures - 1, 32)) if failures > 0 else 0
