"""The one judge of which of an app's routes are failing or slow. It is given counts and the time."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from app_supervisor.detection.routes.findings import RouteWarning, Symptom
from app_supervisor.detection.routes.track import Norms, Span, Track

_NORMS = {
    # A route that fails 30% of its calls is failing, even if it always has.
    Symptom.FAILING: Norms(least_limit=0.01, most_limit=0.3, most_usual=0.2, young_margin=0.15),
    # A busy route's first slow calls end after its first quick ones. A long poll takes a moment to recognise.
    Symptom.SLOW: Norms(0.1, 0.9, 0.9, 0.8, young_seconds=60, least_seconds=2, accepted_seconds=24 * 3600),
}
# A call is slow once it takes this many times its route's usual median, and at least this long.
_TIMES_USUAL, _LEAST_SLOW_SECONDS = 2.5, 0.25
_CALLS_TO_KNOW_SPEED = 3
_LEAST_ROUTES = 3  # for trouble that shows only when routes are taken together
_SHARED_SECONDS = 600  # for how long after its last bad call a route is part of such trouble


class Seen(NamedTuple):
    """One route's calls since the last review."""

    buckets: Sequence[int]  # those that ended, by how long they took
    failed: int = 0
    good_before: int = 0  # those that succeeded before the first failure
    good_after: int = 0  # and after the last
    running: Sequence[float] = ()  # the ages of those that have not
    has_own_speed: bool = True  # false for a long poll, which takes as long as its news does


class _Route:
    def __init__(self, now: float) -> None:
        self.tracks = {symptom: Track(norms, now) for symptom, norms in _NORMS.items()}
        self.overdue = 0  # running calls that have already been counted as slow


class RouteJudge:
    def __init__(self, edges: Sequence[float]) -> None:
        """`edges` are the buckets' upper ends, in seconds. The last bucket has none."""
        self.warnings: dict[tuple[str, Symptom], RouteWarning] = {}  # oldest first
        self._edges = edges
        self._routes: dict[str, _Route] = {}
        self._unsettled: set[str] = set()
        # For each symptom, the routes that have no alarm of their own, taken together.
        self._rest: dict[Symptom, Track] = {}
        self._shared: dict[tuple[str, Symptom], Span] = {}  # routes with bad calls that those may hold
        self._restarted_at = self._deployed_at = float("-inf")

    def note_restart(self, now: float, is_deploy: bool) -> None:
        self._restarted_at = now
        if is_deploy:
            self._deployed_at = now

    def review(self, seen: Mapping[str, Seen], now: float, wall: float) -> list[RouteWarning]:
        """Renew `warnings`, and return those that have ended. Call this about once a second.

        `seen` need not list routes with no calls. `now` is on the monotonic clock, `wall` on the wall clock.
        """
        steps: dict[tuple[str, Symptom], Span] = {}
        for name, calls in seen.items():
            route = self._routes.get(name) or self._routes.setdefault(name, _Route(now))
            steps[name, Symptom.FAILING] = _count_failures(route.tracks[Symptom.FAILING], calls, now)
            steps[name, Symptom.SLOW] = self._count_slow(route, calls, now)
        alarms = {}
        for name in self._unsettled.union(seen):
            route = self._routes[name]
            route.overdue *= name in seen
            for symptom, track in route.tracks.items():
                track.review(now, self._restarted_at, self._deployed_at)
                if track.alarm:
                    alarms[name, symptom] = track.alarm.whole
            is_settled = not route.overdue and all(track.is_settled for track in route.tracks.values())
            (self._unsettled.discard if is_settled else self._unsettled.add)(name)
        rest = {key: step for key, step in steps.items() if step.calls > 0 and key not in alarms}
        for symptom in Symptom:
            alarms = self._review_rest(symptom, rest, alarms, now) | alarms
        return self._publish(alarms, wall - now)

    def _count_slow(self, route: _Route, calls: Seen, now: float) -> Span:
        if not calls.has_own_speed:
            route.tracks[Symptom.SLOW], route.overdue = Track(_NORMS[Symptom.SLOW], now), 0
            return Span(now)
        track = route.tracks[Symptom.SLOW]
        if sum(track.usual) < _CALLS_TO_KNOW_SPEED:
            if not calls.failed:  # a failure is often far quicker than the work
                track.learn(calls.buckets, now)
            return Span(now)
        if track.is_settled and not route.overdue:
            slow_seconds = max(_LEAST_SLOW_SECONDS, _TIMES_USUAL * self._median(track.usual))
            track.cut = min(bisect_left(self._edges, slow_seconds) + 1, len(self._edges))
        counts = list(calls.buckets)
        if calls.failed:
            _leave_out_quick(counts, track.cut, calls.failed)
        # A call counts as slow as soon as it is, and not again when it ends.
        overdue = sum(age > self._edges[track.cut - 1] for age in calls.running)
        counts[track.cut] += max(overdue - route.overdue, -sum(counts[track.cut :]))
        route.overdue = overdue
        step = Span(now, sum(counts[track.cut :]), sum(counts))
        if step.bad and track.is_settled:  # the quick calls may all have come before the trouble began
            track.add(counts[: track.cut], now)
            counts[: track.cut] = [0] * track.cut
        if any(counts) or overdue:
            track.add(counts, now)
        return step

    def _median(self, counts: Sequence[float]) -> float:
        rank, low = sum(counts) / 2, 0.0
        for high, count in zip(self._edges, counts, strict=False):
            if 0 < rank <= count:
                return low + (high - low) * rank / count
            rank, low = rank - count, high
        return low

    def _review_rest(
        self,
        symptom: Symptom,
        steps: Mapping[tuple[str, Symptom], Span],
        alarms: Mapping[tuple[str, Symptom], Span],
        now: float,
    ) -> dict[tuple[str, Symptom], Span]:
        """Find trouble that is spread over routes which each have too few calls to show it."""
        track = self._rest.get(symptom) or self._rest.setdefault(symptom, Track(_NORMS[symptom], now))
        total = Span(now)
        for key, step in steps.items():
            if key[1] is symptom:
                total.add(step)
                if step.bad or key in self._shared:
                    self._shared.setdefault(key, Span(now)).add(step)
        if total.calls:
            track.add((total.calls - total.bad, total.bad), now)
        track.review(now, self._restarted_at, self._deployed_at)
        found = {}
        for key in [key for key in self._shared if key[1] is symptom]:
            own = self._routes[key[0]].tracks[symptom]
            is_concerned = key in self.warnings or not own.is_settled
            if track.is_settled or key in alarms or now - own.last_bad_at > _SHARED_SECONDS:
                del self._shared[key]
            elif track.alarm and own.last_bad_at >= track.alarm.whole.since and is_concerned:
                found[key] = self._shared[key]
        is_spread = len(found) >= _LEAST_ROUTES
        return {key: span for key, span in found.items() if is_spread or key in self.warnings}

    def _publish(self, alarms: Mapping[tuple[str, Symptom], Span], to_wall: float) -> list[RouteWarning]:
        before, self.warnings = self.warnings, {}
        for key, span in sorted(alarms.items(), key=lambda item: (item[1].since, item[0])):
            name, symptom = key
            since = before[key].since if key in before else span.since + to_wall
            warning = RouteWarning(name, symptom, since, int(span.bad), int(max(span.bad, span.calls)))
            if symptom is Symptom.SLOW:
                track = self._routes[name].tracks[symptom]
                slow_seconds, usual = self._edges[track.cut - 1], self._median(track.usual)
                warning = warning._replace(slow_seconds=slow_seconds, usual_seconds=usual)
            self.warnings[key] = warning
        return [
            one._replace(until=max(one.since, self._routes[name].tracks[symptom].troubled_at + to_wall))
            for (name, symptom), one in before.items()
            if (name, symptom) not in self.warnings
        ]


def _count_failures(track: Track, calls: Seen, now: float) -> Span:
    ended = sum(calls.buckets)
    # Trouble may begin or end part-way through these calls, and the good ones beside it must not hide that.
    before, after = calls.good_before, calls.good_after if track.alarm else 0
    for counts in ((before, 0), (ended - calls.failed - before - after, calls.failed), (after, 0)):
        if any(counts):
            track.add(counts, now)
    return Span(now, calls.failed, ended)


def _leave_out_quick(counts: list[int], cut: int, failed: int) -> None:
    """Take the quickest calls for the failed ones, which say nothing of how long the route's work takes."""
    for at in range(cut):
        taken = min(failed, counts[at])
        counts[at] -= taken
        failed -= taken
