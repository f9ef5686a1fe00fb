"""Whether the new release does something more often than the old one, by more than chance would explain."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

Client = Hashable  # whatever is kept on one side; None for a call that was placed by itself

_CLEARLY = 3  # times the odds
_LEAST_DIFFERENCE = 0.01  # of all calls
_CHANCE_WITHOUT_WORST_CLIENT = 0.003


class Side(IntEnum):
    OLD = 0
    NEW = 1


class CallResult(Enum):
    OK = auto()
    REFUSED = auto()  # as with a 4xx
    FAILED = auto()  # as with a 5xx
    HUNG = auto()
    LOST = auto()  # with its worker; one crash can lose many calls, so the crash is what counts
    LEFT = auto()  # its caller gave up


class RegressionKind(Enum):
    """Each value completes "5 of 6 calls ..."."""

    FAILED = "failed"
    HUNG = "hung"
    FAILED_OR_HUNG = "failed or hung"
    REFUSED = "were refused"
    SLOW = "were slow"


class Counts(NamedTuple):
    """How many calls each side had, and how many of them were bad."""

    new_bad: int = 0
    new_calls: int = 0
    old_bad: int = 0
    old_calls: int = 0

    def plus(self, side: Side, is_bad: bool) -> "Counts":
        if side is Side.NEW:
            return Counts(self.new_bad + is_bad, self.new_calls + 1, self.old_bad, self.old_calls)
        return Counts(self.new_bad, self.new_calls, self.old_bad + is_bad, self.old_calls + 1)

    def since(self, then: "Counts") -> "Counts":
        return Counts(*(now - before for now, before in zip(self, then, strict=True)))

    def is_worse(self, chance: float) -> bool:
        """Whether the new side is clearly worse, and equal releases would look so at most that often."""
        new_bad, new_calls, old_bad, old_calls = self
        if not (new_calls and old_calls) or new_bad / new_calls - old_bad / old_calls < _LEAST_DIFFERENCE:
            return False
        return self.has_higher_odds() and self._chance() <= chance

    def has_higher_odds(self) -> bool:
        new_bad, new_calls, old_bad, old_calls = self
        return new_bad * (old_calls - old_bad) >= _CLEARLY * old_bad * (new_calls - new_bad)

    def _chance(self) -> float:
        """Fisher's exact test: how often a random split gives the new side at least this many bad calls."""
        bad, calls, drawn = self.new_bad + self.old_bad, self.new_calls + self.old_calls, self.new_calls
        return sum(
            math.exp(_log_ways(bad, count) + _log_ways(calls - bad, drawn - count) - _log_ways(calls, drawn))
            for count in range(self.new_bad, min(bad, drawn) + 1)
        )


def _log_ways(among: int, chosen: int) -> float:
    return math.lgamma(among + 1) - math.lgamma(chosen + 1) - math.lgamma(among - chosen + 1)


@dataclass(frozen=True)
class Regression:
    """A way in which the new release is worse, if the clients are not the cause."""

    routes: tuple[str, ...]  # the worst first
    kind: RegressionKind
    counts: Counts
    clients: Counter[Client]  # whose the bad calls were
    detail: str = ""  # the commonest status of the bad calls, or how long they took
    too_long: float = math.inf  # for SLOW, the seconds that make a call bad

    def sole_client(self) -> Client:
        """Return the client without whose calls nothing would be wrong, or None."""
        counts = ((count, client) for client, count in self.clients.items() if client is not None)
        count, client = max(counts, key=lambda pair: pair[0], default=(0, None))
        rest = self.counts.since(Counts(count, count))
        stands = count < 2 or (rest.new_bad >= 2 and rest.is_worse(_CHANCE_WITHOUT_WORST_CLIENT))
        return None if stands else client

    def shows_in(self, result: CallResult, seconds: float) -> bool:
        if self.kind is RegressionKind.SLOW:
            return seconds > self.too_long
        return result is not CallResult.OK and (
            self.kind is RegressionKind.REFUSED or result is not CallResult.REFUSED
        )

    def __str__(self) -> str:
        new_bad, new_calls, old_bad, old_calls = self.counts
        detail = f" ({self.detail})" if self.detail else ""
        return (
            f"{new_bad} of {new_calls} calls {self.kind.value} on the new release{detail}, "
            f"against {old_bad} of {old_calls} on the old"
        )
