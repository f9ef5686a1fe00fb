"""A stall that is spread thinly over many handlers or routes, as when they all use one leaked pool.

Each may have had only one call, which proves nothing alone. So their calls are pooled and judged as one
route's would be. Calls to routes that have had none go to the trial too, since they would probably hang, but
an answer to one of those proves nothing: its route may not depend on what is stuck.
"""

import copy
from bisect import bisect
from collections.abc import Set
from dataclasses import dataclass

from app_supervisor.keeping.clock import Clock
from app_supervisor.keeping.kept_worker import KeptWorker
from app_supervisor.keeping.stall_case import StallCase
from app_supervisor.keeping.stalls import Stall, unanswered
from app_supervisor.keeping.verdicts import Verdict
from app_supervisor.routing.call import Call, Kind
from app_supervisor.routing.progress import Pace, Progress

_FEWEST_ROUTES = 3
_MOST_WORKING = 2  # routes that still answer, for each one that is stuck
_SLOW = 0.25  # of hang_timeout; a route that may take longer than this is judged only alone


@dataclass
class Spread(Stall):
    names: list[str]  # the stuck routes, oldest first
    exempt: set[str]  # routes that still answer, are slow, or are judged alone


def find_spread(worker: KeptWorker, clock: Clock, judged_alone: Set[str]) -> Spread | None:
    lane, hang_timeout = worker.lane, worker.settings.hang_timeout
    paces, calls = lane.catalog.paces, unanswered(worker)
    suspects = {name for name, progress in lane.progress.items() if progress.missing_since}.union(calls)
    overdue = {
        name: _overdue(worker, name, calls[name], clock.now)
        for name in suspects - judged_alone
        if not _is_slow(paces[name], hang_timeout)
    }
    names = sorted(filter(overdue.__getitem__, overdue), key=overdue.__getitem__)
    if len(names) < _FEWEST_ROUTES:
        return None
    heard = {name: max(one.answered_at, one.declined_at) for name, one in lane.progress.items()}
    times = sorted(heard.values())
    while names and len(times) - bisect(times, overdue[names[0]][0]) > _MOST_WORKING * len(names):
        del names[0]  # too much has worked since then, so it is no part of this stall
    if len(names) < _FEWEST_ROUTES or clock.since(since := overdue[names[0]][0]) < hang_timeout:
        return None
    exempt = {name for name, at in heard.items() if at > since}.difference(names)
    exempt.update(judged_alone, (name for name, pace in paces.items() if _is_slow(pace, hang_timeout)))
    pace = copy.copy(max((paces[name] for name in names), key=lambda pace: (pace.too_long, pace.is_known)))
    pace.called_at = max(one.called_at for name, one in paces.items() if name not in exempt)
    count = sum(len(overdue[name]) for name in names)
    stuck = [call for name in names for call in calls[name]]
    progress = Progress.of_all([lane.progress[name] for name in names])
    return Spread(since, count, stuck, progress, pace, False, names, exempt)


def _is_slow(pace: Pace, hang_timeout: float) -> bool:
    return pace.too_long > _SLOW * hang_timeout


def _overdue(worker: KeptWorker, name: str, calls: list[Call], now: float) -> list[float]:
    """When the route's overdue calls were sent, oldest first. Only its first and last misses are known."""
    progress, pace = worker.lane.progress[name], worker.lane.catalog.paces[name]
    sent_before = now - max(pace.too_long, worker.settings.hang_timeout / 20)
    times = {call.sent_at for call in calls if call.sent_at < sent_before and not call.declared}
    if progress.missing_since and not progress.declared:
        times |= {progress.missing_since, progress.last_miss_sent_at}
    return sorted(time for time in times if time > max(progress.answered_at, worker.recovered_at))


class SpreadCase(StallCase):
    """Its `stalls` are all `Spread`s."""

    def __init__(self, name: str, stalls: dict[KeptWorker, Stall], now: float) -> None:
        super().__init__(name, stalls, now)
        self._takes_untried = True  # whether calls to routes that are not known to be stuck are detoured
        self.detour.covers = lambda call: (
            self._concerns(call) if self._takes_untried else self._is_stuck(call)
        )
        self.detour.can_probe = self._is_stuck

    def advance(
        self, clock: Clock, peers: list[KeptWorker], trial: KeptWorker | None, may_try: bool
    ) -> dict[KeptWorker, Verdict]:
        """In an outage an untried route may work, so its calls must not wait for a trial that is stuck."""
        verdicts = super().advance(clock, peers, trial, may_try)
        is_prompt = not trial or self._keeps_up(trial, clock.now, self._least_patience)
        self._takes_untried = bool(self._cured_at) or (is_prompt and not self.no_better)
        return verdicts

    @property
    def _spreads(self) -> dict[KeptWorker, Spread]:
        return {worker: stall for worker, stall in self.stalls.items() if isinstance(stall, Spread)}

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for spread in self._spreads.values() for name in spread.names))

    @property
    def subject(self) -> str:
        names = self._names
        return f"a group of {len(names)} routes (the first was {names[0]})"

    def note_recoveries(self, now: float) -> None:
        """Call this before `find_spread`. Once a stuck route answers, the others' misses are stale."""
        for worker, spread in self._spreads.items():
            if any(
                worker.lane.progress[name].answered_at > spread.progress.answered_at for name in spread.names
            ):
                worker.recovered_at = now

    def _is_exempt(self, name: str) -> bool:
        return any(name in spread.exempt for spread in self._spreads.values())

    def _is_stuck(self, call: Call) -> bool:
        return call.name in self._names

    def _concerns(self, call: Call) -> bool:
        """Calls that may rightly last long stay where they are, since a trial may soon be stopped."""
        if call.target is None or call.target.streams or call.declared or call.kind is Kind.WEBSOCKET:
            return self._is_stuck(call)
        return not self._is_exempt(call.name)

    def _unanswered_in(self, helper: KeptWorker) -> list[Call]:
        return [call for calls in unanswered(helper).values() for call in calls if self._concerns(call)]

    def _progress_in(self, helper: KeptWorker) -> Progress:
        """Only a stuck route's answer counts for the helper, but a miss on any route counts against it."""
        whole = Progress.of_all([helper.lane.progress[name] for name in self._names])
        whole.misses = sum(
            progress.misses
            for name, progress in helper.lane.progress.items()
            if progress.missing_since > self._round_began and not self._is_exempt(name)
        )
        return whole

    def _await_answer(self, trial: KeptWorker, clock: Clock) -> None:
        """A trial that has answered all of its calls is not late, though none may have proved anything."""
        answered_at = max((progress.answered_at for progress in trial.lane.progress.values()), default=0)
        is_clear = not self._unanswered_in(trial) and not self._progress_in(trial).misses
        if is_clear and answered_at > self._trial_ready_at:
            self._trial_ready_at = self._first_call_at = 0
        super()._await_answer(trial, clock)
