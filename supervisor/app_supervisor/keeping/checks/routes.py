"""Tell the judge of routes what one app's calls have done, and put its warnings in the app's figures."""

import time
from collections import defaultdict
from operator import sub
from typing import NamedTuple

from app_supervisor.detection.clock import Clock
from app_supervisor.detection.routes.route_judge import RouteJudge, Seen
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.figures import BUCKETS, Tally

_REVIEW_SECONDS = 1
_POLL_MEMORY_SECONDS = 3600
_DEPLOYS = ("operator", "config")


class _Totals(NamedTuple):
    seconds: float = 0  # it changes with every call, and is the quickest to compare
    buckets: tuple[int, ...] = (0,) * (len(BUCKETS) + 1)
    failed: int = 0
    ok: int = 0


_NO_CALLS = _Totals()


class RouteChecks:
    def __init__(self, queue: AppQueue) -> None:
        self._queue = queue
        self._judge = RouteJudge(BUCKETS)
        self._totals: dict[str, _Totals] = {}  # at the last review
        self._restarts = self._deploys = 0
        self._next_at = 0.0

    def review(self, clock: Clock) -> None:
        figures, now = self._queue.figures, clock.now
        restarts = figures.restarts.total()
        if now < self._next_at and restarts == self._restarts:
            return
        self._next_at = now + _REVIEW_SECONDS
        running = self._running(clock)
        seen = {
            name: self._see(name, tally, running.get(name, []), now)
            for name, tally in figures.tallies.items()
            if name in running or tally.seconds != self._totals.get(name, _NO_CALLS).seconds
        }
        if restarts != self._restarts:
            deploys = sum(figures.restarts[reason] for reason in _DEPLOYS)
            self._judge.note_restart(now, is_deploy=deploys != self._deploys)
            self._restarts, self._deploys = restarts, deploys
        figures.ended_warnings += self._judge.review(seen, now, time.time() - (time.monotonic() - now))
        figures.warnings = tuple(self._judge.warnings.values())

    def _running(self, clock: Clock) -> dict[str, list[float]]:
        """The ages of each route's calls that have had no part of their answer."""
        ages = defaultdict(list)
        for call in self._queue.calls.values():
            if call.endpoint and not (call.began_at or call.more_body or call.is_health_check):
                ages[call.endpoint.name].append(clock.since(call.arrived))
        return ages

    def _see(self, name: str, tally: Tally, running: list[float], now: float) -> Seen:
        before, sample = self._totals.get(name, _NO_CALLS), tally.totals()
        # An app that is stopped, or can't start, has a problem of its own.
        failed = sample.faults - tally.codes.get("app_unavailable", 0)
        self._totals[name] = _Totals(tally.seconds, sample.buckets, failed, ok := tally.codes["ok"])
        first_error, tally.ok_at_first_error = tally.ok_at_first_error, None
        around = (0, 0) if first_error is None else (first_error - before.ok, ok - tally.ok_at_last_error)
        is_poll = tally.polled_at and now - tally.polled_at < _POLL_MEMORY_SECONDS
        has_own_speed = bool(self._queue.settings.slow_after) and not is_poll
        buckets = list(map(sub, sample.buckets, before.buckets))
        return Seen(buckets, failed - before.failed, *around, running, has_own_speed)
