"""Decide whether one stalled handler or route would do better in a fresh worker.

A restart helps only if the cause is inside the process. So new calls go round the stalled worker, to the
app's other workers or to a trial. Once those answer, one call probes the stalled worker again. It is sick
only if that goes unanswered too, while the others keep up. No call is ever sent twice.
"""

import math

from app_supervisor.keeping.clock import Clock
from app_supervisor.keeping.kept_worker import KeptWorker
from app_supervisor.keeping.stalls import Stall, queues_behind_healthy_work, unanswered
from app_supervisor.keeping.troubles import Trouble, TroubleKind
from app_supervisor.keeping.verdicts import Verdict
from app_supervisor.routing.call import Call
from app_supervisor.routing.dispatch import Detour
from app_supervisor.routing.progress import Pace, Progress
from app_supervisor.units import duration

_TRIAL_CALLS = 2  # the most unanswered calls in a trial, so that it adds little load in an outage
_CONVINCING = 3  # this many answers elsewhere, with as many calls unanswered here, rule out chance
_LEAST_PROBE_SECONDS = 0.3
_START_MARGIN_SECONDS = 2
# These two are multiples of hang_timeout.
_UNCALLED_TRIAL = 3  # how long a trial is kept without getting a call
_THIN_EVIDENCE = 5  # after this long, fewer than _CONVINCING answers elsewhere are enough


class StallCase:
    def __init__(self, name: str, stalls: dict[KeptWorker, Stall], now: float) -> None:
        self.name = name
        self.stalls = stalls
        self.detour = Detour()
        self.place = ""  # where its calls wait
        self.wants_trial = False
        self.no_better = False  # a trial has failed to answer
        self._hang_timeout = next(iter(stalls)).settings.hang_timeout
        # How long the stalled worker has to answer too, once another has.
        self._least_patience = max(_LEAST_PROBE_SECONDS, self._hang_timeout / 10)
        self._round_began = now
        self._trial_ready_at = self._first_call_at = self._cured_at = 0.0
        self._awaits_last_probe = False
        self._answers_before: dict[KeptWorker, int] = {}
        if any(stall.calls for stall in stalls.values()):
            self.wants_trial = True  # with no call stuck in the worker, the trial waits for the next call

    def advance(
        self, clock: Clock, peers: list[KeptWorker], trial: KeptWorker | None, may_try: bool
    ) -> dict[KeptWorker, Verdict]:
        """Update the detour, and return a verdict for each worker that is proven sick.

        `peers` are the serving workers in which this handler or route is not stalled.
        """
        now, detour = clock.now, self.detour
        detour.stalled_calls = sum(call.has_place for stall in self.stalls.values() for call in stall.calls)
        if peers:
            self.wants_trial = False
        elif self._awaits_last_probe:
            return self._judge_last_probe(clock)
        elif not self.wants_trial:
            self._await_call(now, may_try)
        helpers = peers or ([trial] if trial and self.wants_trial else [])
        detour.to = [helper.lane for helper in helpers]
        for helper in helpers:
            self._answers_before.setdefault(helper, self._progress_in(helper).answers)
        is_cured = any(self._does_better(helper, clock) for helper in helpers)
        self._cured_at = (self._cured_at or now) if is_cured else 0
        if is_cured or peers:
            detour.budget, detour.hold_until = math.inf, now + self._hang_timeout
        elif helpers:
            self._await_answer(helpers[0], clock)
        elif self.wants_trial:
            detour.hold_until = self._round_began + self._start_allowance
            # A trial that is slow to start counts as no better: its lifespan may be waiting for the same
            # dependency as the calls.
            self.no_better = self.no_better or clock.since(detour.hold_until) > self._hang_timeout / 2
        if not is_cured:
            detour.probes.clear()
            detour.probed.clear()
            return {}
        sick = [worker for worker in self.stalls if self._is_sick(worker, helpers, clock)]
        uncalled_for = now - max(self._cured_at, self._pace.called_at)
        if not peers and not sick and uncalled_for > (_THIN_EVIDENCE + 1) * self._hang_timeout:
            self._let_go_of_cured_trial()
        return {worker: self._verdict(worker, clock) for worker in sick}

    def end_round(self, failed: bool) -> None:
        """Stop wanting a trial until a later call asks for one.

        `failed` means that this one did no better.
        """
        self.no_better = self.no_better or failed
        self.wants_trial = False
        self._trial_ready_at = self._first_call_at = 0
        self._answers_before.clear()

    def is_live(self, now: float) -> bool:
        """Whether calls are still arriving, without which a trial can prove nothing."""
        quiet_for = now - self._pace.called_at
        is_testing = self._first_call_at and not self._cured_at
        return bool(is_testing) or quiet_for < self._hang_timeout * (6 if self.no_better else 0.5)

    def has_cure(self, now: float) -> bool:
        """Whether another worker has been answering for a while.

        By then, calls that were only waiting for a dependency to come back would have finished too.
        """
        return bool(self._cured_at) and now - self._cured_at > self._least_patience

    def trouble(self, now: float) -> Trouble | None:
        if not self.is_live(now) and not any(stall.calls for stall in self.stalls.values()):
            return None
        where = f" in {self.place}" if self.place else ""
        if self.no_better and not self._cured_at:
            kind, rest = TroubleKind.OUTAGE, "a fresh worker did no better, so look to what they depend on"
        else:
            kind, rest = TroubleKind.STALL, "new calls will show whether a fresh worker does better"
        lead = f"calls to {self.subject} have stopped finishing"
        return Trouble(kind, f"{lead}; {rest}", f"{lead}{where and ', and wait' + where}; {rest}")

    @property
    def subject(self) -> str:
        return self.name

    @property
    def _pace(self) -> Pace:
        return next(iter(self.stalls.values())).pace

    def _progress_in(self, helper: KeptWorker) -> Progress:
        return helper.lane.progress[self.name]

    def _unanswered_in(self, helper: KeptWorker) -> list[Call]:
        return unanswered(helper)[self.name]

    # Before any other worker has answered.

    @property
    def _start_allowance(self) -> float:
        return _START_MARGIN_SECONDS + 1.5 * max(worker.start_seconds for worker in self.stalls)

    def _await_call(self, now: float, may_try: bool) -> None:
        """If another trial is allowed, ask for one when the next call comes, and hold that call for it."""
        self.detour.hold_until = now + self._start_allowance if may_try else 0
        if may_try and self.detour.held:
            self.wants_trial, self._round_began = True, now

    def _await_answer(self, trial: KeptWorker, clock: Clock) -> None:
        """Send the trial a few calls, and declare an outage if it answers none in time."""
        detour, now = self.detour, clock.now
        calls, pace = self._unanswered_in(trial), self._pace
        if self._trial_ready_at and (calls or detour.budget < _TRIAL_CALLS):
            self._first_call_at = self._first_call_at or now
        self._trial_ready_at = self._trial_ready_at or now
        patience = max(self._hang_timeout / 2, pace.too_long) if pace.is_known else self._hang_timeout
        if clock.since(self._first_call_at) < patience:
            stuck = self._progress_in(trial).misses + sum(not call.done for call in calls)
            detour.budget, detour.hold_until = max(0, _TRIAL_CALLS - stuck), now + patience
            if not self._first_call_at and now - self._trial_ready_at > _UNCALLED_TRIAL * self._hang_timeout:
                self.end_round(failed=False)
            return
        detour.budget = detour.hold_until = 0
        self.no_better = True
        trial.stalled.update([self.name, *(call.name for call in calls)])
        # Keep the trial while a caller waits for it, since a late answer would still count.
        if not any(call.is_wanted and not call.left for call in calls):
            self.end_round(failed=True)

    def _does_better(self, helper: KeptWorker, clock: Clock) -> bool:
        """Whether `helper` has answered a call in this round, and has not stalled since."""
        progress = self._progress_in(helper)
        oldest = min((call.sent_at for call in self._unanswered_in(helper)), default=0)
        last_answer = progress.answered_at
        # A refusal, such as a 404, counts only if the stalled worker does not give those either.
        if all(stall.progress.declined_at < stall.since for stall in self.stalls.values()):
            last_answer = max(last_answer, progress.declined_at)
        stuck_since = max(last_answer, min(filter(None, [oldest, progress.missing_since]), default=clock.now))
        return last_answer > self._round_began and clock.since(stuck_since) < self._hang_timeout

    # After another worker has answered.

    def _is_sick(self, worker: KeptWorker, helpers: list[KeptWorker], clock: Clock) -> bool:
        """Whether the stall is proven to be this worker's own fault. If not yet, this may ask for a probe."""
        stall, detour, now = self.stalls[worker], self.detour, clock.now
        patience = max(self._least_patience, 2 * stall.pace.too_long)
        probe = detour.probed.get(worker.lane)
        probed_at = probe.sent_at if probe and probe.sent_at > stall.progress.declined_at else 0
        probe_failed = clock.since(probed_at) > patience
        keeping_up = all(
            self._keeps_up(helper, now, max(patience / 2, stall.pace.too_long)) for helper in helpers
        )
        if queues_behind_healthy_work(worker, now, set(stall.numbers)):
            return False  # the worker is only overloaded, and the trial takes the overflow

        cured_for = clock.since(self._cured_at)
        given_up = sum(bool(call.done or call.left) for call in stall.calls)
        answers = sum(self._progress_in(one).answers - self._answers_before[one] for one in helpers)
        if keeping_up and probe_failed and min(answers, stall.count) >= _CONVINCING:
            return True
        if keeping_up and probe and probe_failed and (probe.done or probe.left) and stall.count > 1:
            return True
        # With rare calls, threads that are still stuck are proof enough, and cost no further call.
        if keeping_up and not probe and given_up > 1 and cured_for > 2 * patience:
            return True
        if cured_for > _THIN_EVIDENCE * self._hang_timeout and (probe_failed or len(stall.calls) > 1):
            return True

        is_settled = probe and (probe.done or probe.left or stall.count < _CONVINCING)
        needs_probe = not probed_at or (probe_failed and is_settled)
        if needs_probe and worker.lane not in detour.probes:
            detour.probes.append(worker.lane)
        return False

    def _let_go_of_cured_trial(self) -> None:
        """Give up a trial that answered but gets too few calls.

        The next call probes the stalled worker, and its result alone decides.
        """
        self.wants_trial, self._awaits_last_probe = False, True
        self.detour.to, self.detour.hold_until = [], 0
        self.detour.probes = [worker.lane for worker in self.stalls]
        self.detour.probed.clear()

    def _judge_last_probe(self, clock: Clock) -> dict[KeptWorker, Verdict]:
        sick = {}
        for worker, stall in self.stalls.items():
            probe = self.detour.probed.get(worker.lane)
            if probe and clock.since(probe.sent_at) > max(self._hang_timeout, probe.declared):
                if stall.progress.declined_at < probe.sent_at:
                    sick[worker] = self._verdict(worker, clock)
                self._awaits_last_probe = False
                self.end_round(failed=False)
        return sick

    def _keeps_up(self, helper: KeptWorker, now: float, seconds: float) -> bool:
        """Whether `helper` answers promptly.

        Under overload or with long polls, calls wait in every worker.
        """
        waits = (now - call.sent_at for call in self._unanswered_in(helper) if call.is_wanted)
        return not self._progress_in(helper).misses and all(wait < seconds for wait in waits)

    def _verdict(self, worker: KeptWorker, clock: Clock) -> Verdict:
        stall = self.stalls[worker]
        waited = duration(clock.since(stall.since))
        lead = f"{self.subject} has answered none of {stall.count} calls in {waited}"
        summary = f"{lead}, but does in another worker"
        return Verdict("stalled", summary, urgent=True, calls=stall.numbers)
