"""The verdict on a canary. This is pure: it is told of each call, and given the time.

The two sides are compared for each route, and for all routes together. Clients keep to one side, so a
difference may be one client's doing. Such a client is moved to the old release, to see how it fares there.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from app_supervisor.keeping.deploys.comparison import (
    REPEATED_CHANCE,
    SINGLE_CHANCE,
    Comparison,
    EndedCall,
    Timing,
)
from app_supervisor.keeping.deploys.regressions import CallResult, Client, Counts, Regression, Side

ENOUGH_CALLS = 20  # successes on each side, without which nothing is proven

_FEWEST_FAILURES = 4
_NEVER_WORKED_CHANCE = 0.005  # for a route whose every call has failed, which few good releases come near
_LAST_NEVER_WORKED_CHANCE = 0.05
_FEWEST_LOSSES = 2
_FEWEST_EXCUSES = 3  # bad calls on the old release that show a client to be the cause
_MOST_MOVED_CLIENTS = 1000
_ROUTES_NAMED = 3
# A call is late once it has taken this long, and this many times its route's median on the old release.
_LATE_SECONDS, _LATE_TIMES = 0.25, 5
_HOLD_AFTER_HANG_SECONDS = 2
_KILL_SECONDS = 1  # past hang_timeout, by when a silent worker has been killed


class Ending(StrEnum):
    PASSED = auto()
    UNPROVEN = auto()  # too few calls to judge; it takes over all the same, as after a plain restart
    TURNED_DOWN = auto()


class CanaryVerdict(NamedTuple):
    ending: Ending
    evidence: str
    routes: tuple[str, ...] = ()  # what the evidence is about, the worst first

    def describe(self, show: Callable[[str], str] = str) -> str:
        names = list(dict.fromkeys(map(show, self.routes)))
        more = f" and {len(names) - _ROUTES_NAMED} more" if len(names) > _ROUTES_NAMED else ""
        listed = ", ".join(names[:_ROUTES_NAMED]) + more
        if not names:
            return self.evidence
        if self.ending is Ending.TURNED_DOWN:
            return f"{listed}: {self.evidence}"
        return f"{self.evidence}; it had no calls to {listed}"


@dataclass(eq=False, slots=True)
class Ticket:
    """A call that a worker has."""

    side: Side
    route: Comparison
    client: Client
    since: float  # when its wait began; set it again while the call waits for its own client
    before: tuple[Counts, Counts]  # the failures when it was sent: its route's, and those of all routes
    is_counted: bool = False  # as hung


@dataclass
class _Doubt:
    """A regression that rests on one client. `counts` has that client's calls on the old release."""

    regression: Regression
    counts: Counts


class CanaryJudge:
    def __init__(self, ends_at: float, hang_timeout: float) -> None:
        self.ends_at = ends_at
        self.verdict: CanaryVerdict | None = None
        self.moved: dict[Client, _Doubt] = {}  # the clients whose calls are to go to the old release
        self._excused: set[Client] = set()  # those of them that fare no better there
        self.total = Comparison("", self._excused)
        self.routes: dict[str, Comparison] = {}
        self._hang_timeout = hang_timeout
        self._open: dict[Ticket, None] = {}
        self._newly_timed: set[Comparison] = set()
        self._losses: tuple[list[str], list[str]] = [], []

    # Calls and workers.

    def begin(self, side: Side, route: str, client: Client, now: float) -> Ticket:
        if (comparison := self.routes.get(route)) is None:
            comparison = self.routes[route] = Comparison(route, self._excused)
        ticket = Ticket(side, comparison, client, now, (comparison.failures, self.total.failures))
        self._open[ticket] = None
        return ticket

    def drop(self, ticket: Ticket) -> None:
        """Forget a call that its worker never started."""
        del self._open[ticket]

    def end(self, ticket: Ticket, result: CallResult, status: str, now: float) -> None:
        self.drop(ticket)
        if result is CallResult.LEFT and self._is_late(ticket, now):
            result, status = CallResult.HUNG, "their callers gave up"
        if not ticket.is_counted:
            if result is not CallResult.LEFT:
                self._count(ticket, result, status, now)
        elif result is CallResult.OK and ticket.client not in self.moved:
            for comparison in (ticket.route, self.total):
                comparison.sides[ticket.side].add_late_success(Timing(now, now - ticket.since, ticket.client))

    def note_loss(self, side: Side, reason: str) -> None:
        """Count a worker that crashed, or was replaced for a fault."""
        self._losses[side].append(reason)

    def holds(self, route: str, now: float) -> bool:
        """Whether to keep further calls to a route from the new release, where earlier ones are piling up.

        Only time tells a hang from a slow start, and this bounds what finding out costs.
        """
        return now < max(self.total.held_until, self.routes.get(route, self.total).held_until)

    def _count(self, ticket: Ticket, result: CallResult, status: str, now: float) -> None:
        side, route, seconds = ticket.side, ticket.route, now - ticket.since
        if side is Side.OLD and (doubt := self.moved.get(ticket.client)):
            if route.name in doubt.regression.routes and result is not CallResult.LOST:
                doubt.counts = doubt.counts.plus(side, doubt.regression.shows_in(result, seconds))
                self._settle(ticket.client, doubt)
            return
        for comparison, before in zip((route, self.total), ticket.before, strict=True):
            comparison.add(side, EndedCall(route.name, ticket.client, result, status, before), seconds, now)
            if result is CallResult.HUNG and now < comparison.held_until:
                comparison.held_until = now + _HOLD_AFTER_HANG_SECONDS
        if side is Side.NEW and result is CallResult.OK:
            self._newly_timed.add(route)
        elif side is Side.NEW and result is CallResult.REFUSED:
            self._weigh(route.find_refusals(is_last_look=False))
        elif side is Side.NEW and result is not CallResult.LOST:
            self._look_at_failures(route, now)
            self._look_at_failures(self.total, now)
        elif side is Side.OLD and now < route.held_until and route.has_never_worked:
            self._look_at_first_calls(route, now)

    def _look_at_first_calls(self, comparison: Comparison, now: float) -> None:
        """Every call has failed. If the old side has had too few to compare, hold the rest until it has."""
        self._weigh(comparison.find_failures(_FEWEST_FAILURES, _NEVER_WORKED_CHANCE))
        counts = comparison.failures
        if counts.new_bad > _FEWEST_FAILURES and counts.old_calls < ENOUGH_CALLS and counts.has_higher_odds():
            comparison.held_until = max(comparison.held_until, now + _LATE_SECONDS)

    def _look_at_failures(self, comparison: Comparison, now: float) -> None:
        if comparison.has_never_worked:
            self._look_at_first_calls(comparison, now)
        # Each failure is one more look, and so one more chance of a false alarm.
        looks = max(1, self.total.failures.new_bad / _FEWEST_FAILURES)
        self._weigh(comparison.find_recent_failures(REPEATED_CHANCE / looks))

    # Regressions.

    def _weigh(self, regression: Regression | None) -> None:
        if regression is None:
            return
        if (client := regression.sole_client()) is None:
            self._turn_down(regression)
        elif client not in self.moved and len(self.moved) < _MOST_MOVED_CLIENTS:
            self.moved[client] = _Doubt(regression, regression.counts._replace(old_bad=0, old_calls=0))

    def _settle(self, client: Client, doubt: _Doubt) -> None:
        if client in self._excused:
            return
        if doubt.counts.is_worse(SINGLE_CHANCE):
            self._turn_down(doubt.regression)
        elif doubt.counts.old_bad >= _FEWEST_EXCUSES:
            self._excused.add(client)

    def _turn_down(self, regression: Regression) -> None:
        self.verdict = self.verdict or CanaryVerdict(Ending.TURNED_DOWN, str(regression), regression.routes)

    # Time.

    def review(self, now: float) -> CanaryVerdict | None:
        """Call this about ten times a second, until it returns the verdict."""
        late = [ticket for ticket in self._open if self._is_late(ticket, now)]
        is_waiting = self._hold_pile_ups(late, now)
        for ticket in late:
            if not ticket.is_counted and now >= ticket.since + self._hang_timeout:
                ticket.is_counted = True
                self._count(ticket, CallResult.HUNG, f"no answer in {self._hang_timeout:g} s", now)
        while self._newly_timed:
            self._weigh(self._newly_timed.pop().find_slowness(is_last_look=False))
        self._look_at_losses(_FEWEST_LOSSES)
        overtime = self._hang_timeout + _KILL_SECONDS if is_waiting else 0
        if now >= self.ends_at + overtime and not self.verdict:
            self._take_last_look()
            self.verdict = self.verdict or self._approve()
        return self.verdict

    def _is_late(self, ticket: Ticket, now: float) -> bool:
        waited = now - ticket.since
        return waited > _LATE_SECONDS and waited > _LATE_TIMES * ticket.route.sides[Side.OLD].median

    def _hold_pile_ups(self, late: list[Ticket], now: float) -> bool:
        """Hold the routes that pile up on the new side. Returns whether any is late on that side alone."""
        groups: defaultdict[Comparison, list[Ticket]] = defaultdict(list)
        for ticket in late:
            groups[ticket.route].append(ticket)
        is_waiting = any(all(ticket.side is Side.NEW for ticket in group) for group in groups.values())
        if len({ticket.route for ticket in late if ticket.side is Side.NEW}) > 1:
            groups[self.total] = late
        for comparison, group in groups.items():
            if self._is_piling_up(comparison, [ticket for ticket in group if not ticket.is_counted]):
                comparison.held_until = max(comparison.held_until, now + _LATE_SECONDS)
        return is_waiting

    def _is_piling_up(self, comparison: Comparison, late: list[Ticket]) -> bool:
        new = [ticket for ticket in late if ticket.side is Side.NEW]
        if len(new) < _FEWEST_FAILURES:
            return False

        def among(ended: Counts) -> Counts:
            old = len(late) - len(new)
            return Counts(len(new), len(new) + ended.new_calls, old, old + ended.old_calls)

        # A hold keeps the new side from recent successes, so it must also have more than its share overall.
        recent = comparison.failures.since(new[0].before[comparison is self.total])
        return among(recent).is_worse(SINGLE_CHANCE) and among(comparison.failures).has_higher_odds()

    def _look_at_losses(self, fewest: int) -> None:
        old, new = self._losses
        if len(new) >= fewest + 3 * len(old) and not self.verdict:
            results = {name: one.sides[Side.NEW].results for name, one in self.routes.items()}
            lost = {
                name: counts[CallResult.LOST] + counts[CallResult.HUNG] for name, counts in results.items()
            }
            routes = sorted(filter(lost.__getitem__, lost), key=lambda name: -lost[name])
            workers = "a worker" if len(new) == 1 else f"{len(new)} workers"
            reasons = ", ".join(dict.fromkeys(new))
            evidence = f"the new release lost {workers} ({reasons}), and the old one {len(old) or 'none'}"
            self.verdict = CanaryVerdict(Ending.TURNED_DOWN, evidence, tuple(routes))

    def _take_last_look(self) -> None:
        """No more evidence is coming, so act on less."""
        self._look_at_losses(1)
        failing = [one for one in (*self.routes.values(), self.total) if one.failures.new_bad > 1]
        for comparison in failing:
            chance = _LAST_NEVER_WORKED_CHANCE if comparison.has_never_worked else SINGLE_CHANCE
            self._weigh(comparison.find_failures(2, chance / len(failing)))
        for route in self.routes.values():
            self._weigh(route.find_refusals(is_last_look=True) or route.find_slowness(is_last_look=True))
        for client, doubt in self.moved.items():
            new_bad, new_calls, old_bad, _ = doubt.counts
            if client not in self._excused and not old_bad and 2 * new_bad > new_calls:
                self._turn_down(doubt.regression)

    def _approve(self) -> CanaryVerdict:
        old, new = self.total.sides
        good = new.results[CallResult.OK], old.results[CallResult.OK]
        if min(good) < ENOUGH_CALLS:
            return CanaryVerdict(
                Ending.UNPROVEN,
                f"too few calls to judge: {good[0]} succeeded on the new release and {good[1]} on the old, "
                f"and each needs {ENOUGH_CALLS}; it takes over unproven",
            )
        unseen = [
            name
            for name, route in self.routes.items()
            if route.sides[Side.OLD].results[CallResult.OK] and not route.sides[Side.NEW].calls
        ]
        evidence = (
            f"{new.errors} of {new.calls} calls failed on the new release, against {old.errors} of "
            f"{old.calls} on the old, and no route was clearly worse"
        )
        return CanaryVerdict(Ending.PASSED, evidence, tuple(unseen))
