"""One app's open cases, of stalls and of failing health, and the one trial worker that they share."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial

from app_supervisor.keeping.clock import Clock
from app_supervisor.keeping.health_case import HealthCase
from app_supervisor.keeping.kept_worker import KeptWorker
from app_supervisor.keeping.spread import SpreadCase, find_spread
from app_supervisor.keeping.stall_case import StallCase
from app_supervisor.keeping.stalls import Stall, find_stalls
from app_supervisor.keeping.troubles import Trouble, TroubleKind
from app_supervisor.routing.dispatch import MANY_ROUTES
from app_supervisor.routing.route import Route

log = logging.getLogger("app_supervisor")

_LONGEST_BACKOFF_SECONDS = 60
_REPORT_SECONDS = 1  # a worker reports its pools at least this often, when they change


class Trials:
    def __init__(
        self, route: Route, start_task: Callable[[Callable[[], Coroutine[None, None, None]]], None]
    ) -> None:
        self._route = route
        self._start_task = start_task
        self._stalls: dict[str, StallCase] = {}
        self._stalled_at: dict[KeptWorker, float] = {}  # when each last had a stall
        self._untestable: list[str] = []  # an exclusive app's stalled routes, since it can have no trial
        self._health = HealthCase()
        self._asked = False  # whether the last review asked for a trial
        self._failures = 0  # trials in a row that did no better
        self._next_trial_at = 0.0

    @property
    def _cases(self) -> list[StallCase | HealthCase]:
        return [*self._stalls.values(), self._health]

    def review(
        self, clock: Clock, serving: list[KeptWorker], trial: KeptWorker | None, granted: bool
    ) -> bool:
        """Condemn the workers that are proven sick, and return whether a trial is wanted.

        `granted` is whether the keeper still means to run the trial that was last asked for.
        """
        self._open_and_close_cases(clock, serving)
        if self._asked and not granted:  # the trial failed to start, died, or was promoted
            for case in self._cases:
                case.end_round(failed=case.wants_trial)
        is_due = clock.now >= self._next_trial_at and not trial and not self._asked
        verdicts = self._health.advance(clock.now, serving, trial, is_due or not self._health.no_better)
        for stall in self._stalls.values():
            peers = [worker for worker in serving if worker not in stall.stalls]
            was_outage = stall.no_better
            verdicts |= stall.advance(clock, peers, trial, is_due or not stall.no_better)
            if stall.no_better and not was_outage:
                self._start_task(partial(self._locate, stall))
        for worker, verdict in verdicts.items():
            worker.condemn(verdict)

        wanted = any(case.wants_trial for case in self._cases)
        if not any(case.no_better for case in self._cases):
            self._failures = 0
        elif self._asked and not wanted:
            delay = self._route.settings.hang_timeout / 2 * 2 ** min(self._failures, 20)
            self._failures += 1
            self._next_trial_at = clock.now + min(_LONGEST_BACKOFF_SECONDS, delay)
        self._asked = wanted
        return wanted

    def forget(self, worker: KeptWorker) -> None:
        self._stalled_at.pop(worker, None)

    def is_testing(self, worker: KeptWorker, now: float) -> bool:
        """Whether a trial has yet to show if a fresh worker would do better than this one."""
        cases = [case for case in self._stalls.values() if worker in case.stalls]
        if not cases:  # just after an outage, the worker's last report may still list finished strands
            return now - self._stalled_at.get(worker, -math.inf) < _REPORT_SECONDS
        return any(case.is_live(now) for case in cases) and not any(case.has_cure(now) for case in cases)

    def troubles(self, now: float) -> list[Trouble]:
        found = [*(case.trouble(now) for case in self._stalls.values()), self._health.trouble()]
        for name in self._untestable:
            text = f"calls to {name} have stopped finishing, and only a restart can show whether that helps"
            found.append(Trouble(TroubleKind.STALL, text, text))
        return [trouble for trouble in found if trouble]

    def _open_and_close_cases(self, clock: Clock, serving: list[KeptWorker]) -> None:
        found: defaultdict[str, dict[KeptWorker, Stall]] = defaultdict(dict)
        self._untestable = []
        if isinstance(case := self._stalls.get(MANY_ROUTES), SpreadCase):
            case.note_recoveries(clock.now)
        for worker in serving:
            # A silent loop is judged in verdicts.py instead.
            is_silent = clock.since(worker.process.slate.beat_due()) > worker.settings.hang_timeout / 2
            overdue = {} if is_silent else find_stalls(worker, clock, self.is_testing(worker, clock.now))
            stalls = {name: stall for name, stall in overdue.items() if _is_suspect(name, stall, serving)}
            if worker.settings.exclusive:
                self._untestable = sorted(name for name, stall in stalls.items() if stall.calls)
                continue
            worker.stalled = set(stalls)
            if len(overdue) > len(stalls) and (spread := find_spread(worker, clock, stalls.keys())):
                worker.stalled.update(spread.names)
                found[MANY_ROUTES][worker] = spread
            for name, stall in stalls.items():
                found[name][worker] = stall
        self._stalled_at = {
            worker: clock.now if worker.stalled else self._stalled_at.get(worker, -math.inf)
            for worker in serving
        }
        for name in self._stalls.keys() - found.keys():
            del self._stalls[name]
            self._route.dispatcher.end_detour(name)
        for name, by_worker in found.items():
            if name in self._stalls:
                self._stalls[name].stalls = by_worker
            else:
                self._open((SpreadCase if name == MANY_ROUTES else StallCase)(name, by_worker, clock.now))

    def _open(self, case: StallCase) -> None:
        self._stalls[case.name] = case
        self._route.dispatcher.detours[case.name] = case.detour
        self._start_task(partial(self._locate_and_rescue, case))

    async def _locate_and_rescue(self, case: StallCase) -> None:
        await self._locate(case)  # first, while the queued calls still show what they queue for
        for worker, stall in case.stalls.items():
            # A target that has never answered may just be slow, so its queued calls stay where they are.
            for call in stall.calls if stall.pace.is_known or stall.is_blocked else ():
                worker.lane.rescue(call)

    async def _locate(self, case: StallCase) -> None:
        worker, stall = next(iter(case.stalls.items()))
        case.place = await worker.inspector.locate(stall.numbers) or case.place
        if trouble := case.trouble(stall.pace.called_at):
            log.warning("worker %d: %s", worker.pid, trouble.full, extra={"app": self._route.name})


def _is_suspect(name: str, stall: Stall, serving: list[KeptWorker]) -> bool:
    """One slow call is no stall, unless it used all of its timeout, or other workers answer meanwhile."""
    others_answer = any(worker.lane.progress[name].answered_at > stall.since for worker in serving)
    return stall.count > 1 or stall.progress.timed_out or stall.is_blocked or others_answer
