"""What is found out about an app's routes. Times are on the wall clock, since people read them."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

_PLACES_KEPT = 8
_PLACE_SECONDS = 24 * 3600


class Symptom(StrEnum):
    FAILING = "failing"
    SLOW = "slow"


class RouteWarning(NamedTuple):
    """A route that fails, or is slow, clearly more often than it usually does."""

    route: str
    symptom: Symptom
    since: float
    bad: int  # the calls since then that failed, or took over `slow_seconds`
    calls: int  # all calls from then to the last bad one
    slow_seconds: float = 0
    usual_seconds: float = 0  # a slow route's usual median
    until: float = 0  # when its last bad call was seen; 0 while the warning stands


@dataclass(slots=True)
class SlowPlace:
    """Where some of a route's slow calls spent most of their time."""

    where: str  # it follows "mostly", as in "in search.py:31 query, on the database"
    cause: str  # such as "the database", or ""; it names none of the app's code
    calls: int = 0
    seconds: float = 0  # what those calls took, in all
    last_at: float = 0
    last_call_id: str = ""


def with_slow_call(
    places: list[SlowPlace], where: str, cause: str, seconds: float, call_id: str, now: float
) -> list[SlowPlace]:
    """Count a call at its place, and return the places that are worth keeping, the costliest first."""
    found = next((one for one in places if one.where == where), None) or SlowPlace(where, cause)
    found.calls, found.seconds, found.last_at = found.calls + 1, found.seconds + seconds, now
    found.last_call_id = call_id
    others = [one for one in places if one is not found and now - one.last_at < _PLACE_SECONDS]
    if len(others) == _PLACES_KEPT:
        others.remove(min(others, key=lambda one: one.last_at))
    return sorted([found, *others], key=lambda one: -one.seconds)
