"""How strong the evidence of a hang is, in one stall or one health check.

A second process is itself a change to an app: it runs the start-up again, and has none of the first one's
memory or locks. So an app that keeps state gets a trial only if it loses calls, or is plainly stuck.
docs/guarantees.md sums these rules up for users.
"""

from enum import IntEnum, auto
from typing import NamedTuple

from app_supervisor.detection.clock import Clock
from app_supervisor.detection.holders import possible_holders
from app_supervisor.detection.observations import LOSSES, Bystander, Fate, Limits, SeenCall, SeenHealth, Waits
from app_supervisor.detection.stalls import Stall, Waiter
from app_supervisor.detection.track_record import TrackRecord
from app_supervisor.text.units import duration

# These are multiples of hang_timeout.
_LONG_WAIT = 3  # on a quick route, this is grounds for a trial though no caller has given up
_QUICK = 0.2
_LONGEST_STREAM = 6
_UNHELD = 0.15  # how long a lock must have been seen to have no holder
_EXCLUSIVE_RETRY = 6  # how long an exclusive app's worker that has never passed its check is kept

_RECENT_SECONDS = 30  # an older loss is no reason to divert a call, unless calls are rare
_QUICK_SIGNALS = 3  # a long poll may be answered at once by chance, so it needs this many quick answers
_GIVEN_UP_SLEEPS = 3


class Evidence(IntEnum):
    NONE = auto()  # the calls are excused, or have not waited long
    SUSPECT = auto()  # worth showing to an operator, and no more
    GROUNDS = auto()  # for a trial
    PROOF = auto()  # of a hang that a fresh worker would not have


class Finding(NamedTuple):
    evidence: Evidence
    why: str = ""


_NOTHING = Finding(Evidence.NONE)


def judge_health(health: SeenHealth, age: float, limits: Limits) -> Finding:
    """`age` is how long the worker has served."""
    if not health.error:
        return _NOTHING
    evidence = Evidence.SUSPECT
    if health.failed_at > health.failing_since and not health.is_crowded_out:
        if not limits.exclusive:
            evidence = Evidence.GROUNDS
        elif health.passed_at or age > _EXCLUSIVE_RETRY * limits.hang_timeout:
            evidence = Evidence.PROOF  # it can have no trial, so its replacement is the test
    return Finding(evidence, health.error)


class StallRules:
    """Judges one place in one worker, again and again. It remembers since when a lock has had no holder."""

    def __init__(self) -> None:
        self._unheld_since = 0.0

    def judge(
        self, stall: Stall, limits: Limits, clock: Clock, refused_at: float, peer_works: bool
    ) -> Finding:
        """`peer_works` is whether another worker has answered the same calls meanwhile."""
        holders = possible_holders(stall)
        if holders != []:
            self._unheld_since = 0
        elif stall.present:
            self._unheld_since = self._unheld_since or stall.looked_at
        unheld_for = stall.looked_at - self._unheld_since if self._unheld_since else 0
        is_unheld = unheld_for >= _UNHELD * limits.hang_timeout
        return _Judgement(stall, limits, clock, holders, is_unheld).finding(refused_at, peer_works)


def needs_whole_look(stall: Stall, limits: Limits, clock: Clock) -> bool:
    """Whether the rules will soon ask what else is alive in the worker."""
    waited = clock.since(stall.waiters[0].since) / limits.hang_timeout
    if stall.place.waits in (Waits.OWN_LOCK, Waits.POOL):
        return waited >= 0.5 and bool(stall.present or not stall.looked_at)
    is_untimed = stall.place.waits is Waits.SIGNAL and not stall.place.has_timer
    return is_untimed and len(stall.stuck) > 1 and waited >= _LONG_WAIT - 0.5 and _is_quick(stall, limits)


class _Judgement:
    def __init__(
        self, stall: Stall, limits: Limits, clock: Clock, holders: list[Bystander] | None, is_unheld: bool
    ) -> None:
        self.stall, self.limits, self.clock = stall, limits, clock
        self.holders, self.is_unheld = holders, is_unheld
        self.waits = stall.place.waits
        self.stuck = [waiter for waiter in stall.stuck if self._is_overdue(waiter, limits.hang_timeout / 20)]
        self.lost = [waiter for waiter in self.stuck if waiter.call.fate in LOSSES]
        self.fates = {waiter.call.fate for waiter in self.lost}

    def finding(self, refused_at: float, peer_works: bool) -> Finding:
        waiters, hang_timeout = self.stall.waiters, self.limits.hang_timeout
        is_old = self.clock.since(waiters[0].since) >= hang_timeout
        if self.waits is Waits.OWN_LOCK and self.is_unheld and is_old and len(waiters) > 1:
            return Finding(Evidence.PROOF, "nothing alive could be holding their lock")
        if not any(
            self._is_overdue(one, max(hang_timeout, one.call.configured_timeout)) for one in self.stuck
        ):
            return self._partial_hang()
        if not self.fates & {Fate.FAILED, Fate.TIMED_OUT} and (excuse := self._excuse()):
            return excuse
        why = self._losses(refused_at) or self._stuck_for_good()
        if not why and not self.limits.keeps_state and (len(self.stuck) > 1 or peer_works):
            why = "the app may run several workers"
        return Finding(Evidence.GROUNDS if why else Evidence.SUSPECT, why)

    def _is_overdue(self, waiter: Waiter, least: float) -> bool:
        return self.clock.since(waiter.since) >= max(least, waiter.call.record.too_long)

    def _partial_hang(self) -> Finding:
        """Their routes work for other callers, so no trial could prove anything."""
        least = self.limits.hang_timeout
        overdue = [
            one
            for one in self.stall.present
            if self._is_overdue(one, max(least, one.call.configured_timeout))
        ]
        is_blocked = self.waits in (Waits.OWN_LOCK, Waits.POOL, Waits.OUTSIDE) and not self._calls_ahead()
        return Finding(Evidence.SUSPECT) if is_blocked and len(overdue) > 1 else _NOTHING

    # Excuses. Each holds until one of the calls times out or fails.

    def _excuse(self) -> Finding | None:
        """Return the most that may be said of calls that have an excuse, or None if they have none."""
        if self.waits is Waits.SIGNAL and any(waiter.place.has_timer for waiter in self.stall.waiters):
            return _NOTHING
        if self.waits is Waits.SLEEP:
            return self._excuse_sleep()
        if self.waits in (Waits.OWN_LOCK, Waits.POOL) and self.holders is None:
            return Finding(Evidence.SUSPECT)  # until a look shows what they queue behind
        if ahead := self._calls_ahead():
            # A call that computes may take any time. One that waits on a socket or a pool may itself hang.
            if any(one.waits not in (Waits.OUTSIDE, Waits.POOL) for one in ahead):
                return _NOTHING
            long_wait = (_LONG_WAIT if self.limits.keeps_state else 1) * self.limits.hang_timeout
            if not _is_quick(self.stall, self.limits) or self.clock.since(self.stuck[0].since) < long_wait:
                return Finding(Evidence.SUSPECT)
        return None

    def _excuse_sleep(self) -> Finding | None:
        """A sleep is a long poll's timer, but also how a driver waits for a lock that will never be free."""
        is_quick = _is_quick(self.stall, self.limits)
        most_give_up = len(self.lost) >= max(_GIVEN_UP_SLEEPS, len(self.stuck) / 2)
        if Fate.EXPIRED in self.fates or (is_quick and most_give_up):
            return None
        return Finding(Evidence.SUSPECT) if is_quick and len(self.stuck) > 1 else _NOTHING

    def _calls_ahead(self) -> list[Bystander]:
        """The older calls that may hold what these wait for, and whose callers still wait."""
        calls, hang_timeout = self.stall.calls, self.limits.hang_timeout

        def is_served(call: SeenCall | None) -> bool:
            if call is None or call.fate is not Fate.WAITING:
                return False
            # A stream has no timeout to end its excuse, so it counts only while it is young and flowing.
            is_flowing = self.clock.since(call.since) < hang_timeout
            is_young = self.clock.since(call.arrived) < _LONGEST_STREAM * hang_timeout
            return not call.is_open_stream or (is_flowing and is_young)

        return [holder for holder in self.holders or () if is_served(calls.get(holder.call))]

    # Grounds for a trial.

    def _losses(self, refused_at: float) -> str:
        lost = self.lost
        if any(one.call.fate is Fate.WAITING and not one.place.is_queued for one in self.stall.present):
            # Those that gave up while they queued for its thread are excused by an older call.
            lost = [one for one in lost if not one.place.is_queued or one.call.fate is not Fate.LEFT]
        if refused_at > self.stuck[0].since and len(self.stuck) > 1:
            return "calls were refused for want of room"
        if not lost:
            return ""
        recent = max(_RECENT_SECONDS + self.limits.hang_timeout, 2 * (lost[-1].since - lost[0].since))
        timed_out = Fate.TIMED_OUT in self.fates
        is_stale = self.clock.since(lost[-1].since) > recent and all(one.is_gone for one in self.stuck)
        if is_stale and not timed_out:
            return ""
        return f"{len(lost)} calls were lost" if len(lost) > 1 else "a call timed out" if timed_out else ""

    def _stuck_for_good(self) -> str:
        """Grounds that need no caller to give up."""
        waiting = [waiter for waiter in self.stuck if not waiter.is_gone]
        if len(waiting) < 2:
            return ""
        # Without a record, the "pool" may be a semaphore that a long poll uses as a signal.
        if self.is_unheld and any(waiter.call.record.samples for waiter in waiting):
            return "nothing alive could be holding what they wait for"
        waited = self.clock.since(waiting[0].since)
        if waited < _LONG_WAIT * self.limits.hang_timeout or not _is_quick(self.stall, self.limits):
            return ""
        if self.waits is Waits.SIGNAL:
            if self.clock.since(self.stall.looked_at) > self.limits.hang_timeout or not self.stall.looked_at:
                return ""
            awaited = [one for one in self.stall.bystanders if one.is_job]
        else:
            awaited = self.holders or []
        if any(one.waits in (Waits.SLEEP, Waits.OTHER) for one in awaited):
            return ""  # they may wait for work that is going on
        return f"they have waited {duration(waited)}, and used to be quick"


def _is_quick(stall: Stall, limits: Limits) -> bool:
    """Whether one of the stuck handlers or routes has a record of quick answers."""
    least = _QUICK_SIGNALS if stall.place.waits is Waits.SIGNAL else 1

    def is_quick(record: TrackRecord) -> bool:
        return len(record.samples) >= least and record.too_long < _QUICK * limits.hang_timeout

    return any(map(is_quick, {waiter.call.record for waiter in stall.stuck}))
