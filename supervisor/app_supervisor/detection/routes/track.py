"""Follow one share of bad calls, and say when it is clearly beyond its usual value.

A track is in one of three stages:

    usual ── bad calls pass the limit ──▶ suspicion ── too many to be chance ──▶ alarm
      ▲                                       │                                    │
      └────────── they fall below it ─────────┴──── good calls, silence or a deploy┘

Only calls that raised no alarm teach the track what is usual, so a long failure never becomes usual.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

LEAST_BAD = 3
# A track begins as if it had seen this many calls, of which one was bad.
_IMAGINED_CALLS = 20
_LEAST_USUAL = 0.005
# What is usual fades by half in this time, but never to fewer calls than this.
_HALF_LIFE_SECONDS, _CALLS_REMEMBERED = 3600, 200
_SUSPICION_SECONDS = 3600  # after its last bad call
_STEPS_KEPT = 32
# Evidence is in nats: 8 means odds of about 1 in 3,000.
_MOST_EVIDENCE_NEEDED, _EVIDENCE_TO_END = 16, 8
_CALM_SECONDS, _SILENT_SECONDS, _LONGEST_SILENCE_SECONDS = 30, 75, 3600
_DEPLOY_SECONDS = 3
# An alarm that returns this soon after its end is twice as slow to end again.
_RELAPSE_SECONDS, _MOST_PATIENCE = 600, 16


class Norms(NamedTuple):
    """What a track may take for usual. The first four are shares of calls."""

    least_limit: float
    most_limit: float
    most_usual: float
    young_margin: float  # added to the limit while little is known
    young_seconds: float = 0  # for how long little is known, however many calls there were
    least_seconds: float = 0  # from the first bad call to an alarm
    accepted_seconds: float = math.inf  # an alarm that lasts this long shows what is usual now


@dataclass(slots=True)
class Span:
    """The calls from some time on."""

    since: float
    bad: float = 0
    calls: float = 0

    @property
    def share(self) -> float:
        return min(1, self.bad / self.calls) if self.calls > 0 else 0

    def add(self, other: "Span") -> None:
        self.bad += other.bad
        self.calls += other.calls


@dataclass(slots=True)
class _Suspicion:
    steps: list[Span] = field(default_factory=list)  # each begins with a bad call, and may be the true start
    counts: Sequence[float] = ()


@dataclass(slots=True)
class Alarm:
    whole: Span  # up to `last_bad_at`
    recent: Span  # the same, weighted towards its end
    calm: Span  # the calls after that
    last_bad_at: float


class Track:
    """Calls are given as counts by class, such as (good, failed). Those from the class `cut` on are bad."""

    def __init__(self, norms: Norms, now: float) -> None:
        self.usual: Sequence[float] = ()
        self.cut = 1
        self.alarm: Alarm | None = None
        self.last_bad_at = -math.inf
        self.troubled_at = -math.inf  # the same, but for the usual few that follow an alarm's last
        self._norms = norms
        self._suspicion: _Suspicion | None = None
        self._began_at = self._learnt_at = self._called_at = now
        self._ended_at = -math.inf
        self._patience = 1

    @property
    def is_settled(self) -> bool:
        """Whether only a call can change it."""
        return not (self.alarm or self._suspicion)

    def add(self, counts: Sequence[float], now: float) -> None:
        step = Span(now, max(0, sum(counts[self.cut :])), sum(counts))
        self._called_at = now
        if self.alarm:
            self._add_to_alarm(self.alarm, step)
        else:
            self._add_to_suspicion(step, counts)
        if step.bad:
            self.last_bad_at = now
            self.troubled_at = self.alarm.last_bad_at if self.alarm else now

    def review(self, now: float, restarted_at: float, deployed_at: float) -> None:
        """Raise or end the alarm. Call this every second or so, unless the track is settled."""
        if alarm := self.alarm:
            if now - alarm.whole.since > self._norms.accepted_seconds:
                self.usual, self._began_at, self.alarm = (), now, None
            elif self._is_over(alarm, now, restarted_at, deployed_at):
                self.alarm, self._ended_at = None, now
        elif self._suspicion:
            if now - self.last_bad_at > _SUSPICION_SECONDS:
                self._suspicion = None
            elif span := self._clearest_span(self._suspicion, now):
                is_relapse = now - self._ended_at < _RELAPSE_SECONDS * self._patience
                self._patience = min(2 * self._patience, _MOST_PATIENCE) if is_relapse else 1
                recent = Span(span.since, span.bad, span.calls)
                self.alarm, self._suspicion = Alarm(span, recent, Span(now), self.last_bad_at), None

    # What is usual.

    def learn(self, counts: Sequence[float], now: float) -> None:
        faded = 0.5 ** ((now - self._learnt_at) / _HALF_LIFE_SECONDS)
        kept = max(faded, _CALLS_REMEMBERED / max(_CALLS_REMEMBERED, sum(self.usual)))
        self.usual = [old * kept + new for old, new in zip_longest(self.usual, counts, fillvalue=0)]
        self._learnt_at = now

    @property
    def _weight(self) -> float:
        return sum(self.usual) + _IMAGINED_CALLS

    @property
    def _usual_share(self) -> float:
        return self._estimate(caution=1)

    def _estimate(self, caution: float) -> float:
        """The usual share of bad calls. It errs on the high side, by more when it rests on few calls."""
        bad = max(0, sum(self.usual[self.cut :]))
        share = (bad + caution * (math.sqrt(bad) + 1)) / self._weight
        return min(max(share, _LEAST_USUAL), self._norms.most_usual)

    @property
    def _limit(self) -> float:
        """The share of bad calls that is clearly beyond the usual."""
        norms, usual = self._norms, self._usual_share
        youth = _IMAGINED_CALLS / self._weight
        if norms.young_seconds:
            youth = max(youth, 1 - (self._learnt_at - self._began_at) / norms.young_seconds)
        limit = max(norms.least_limit, min(2 * usual, usual + 0.2)) + youth * norms.young_margin
        return min(limit, norms.most_limit)

    # Raising the alarm.

    def _add_to_suspicion(self, step: Span, counts: Sequence[float]) -> None:
        suspicion, self._suspicion = self._suspicion or _Suspicion(), None
        steps = suspicion.steps
        suspicion.counts = [old + new for old, new in zip_longest(suspicion.counts, counts, fillvalue=0)]
        if step.bad or not steps:
            steps.append(step)
        else:
            steps[-1].add(step)
        if len(steps) > _STEPS_KEPT:
            steps[0].add(steps.pop(1))
        if sum(one.bad for one in steps) > self._limit * max(1, sum(one.calls for one in steps)):
            self._suspicion = suspicion
        else:
            self.learn(suspicion.counts, step.since)

    def _clearest_span(self, suspicion: _Suspicion, now: float) -> Span | None:
        """Of the spans that end now, the one that chance explains worst, if it deserves an alarm."""
        usual, limit = self._usual_share, self._limit
        spans = [Span(now)]
        for step in reversed(suspicion.steps):
            spans.append(Span(step.since, spans[-1].bad + step.bad, spans[-1].calls + step.calls))

        def weigh(span: Span) -> float:
            """A few bad calls in a row are enough. A mix could be what a lucky start has hidden."""
            expected = usual if span.share == 1 else self._estimate(caution=2.5)
            is_old_enough = now - span.since >= self._norms.least_seconds
            return _evidence(span, expected) if span.share > max(limit, expected) and is_old_enough else 0

        span = max(spans, key=weigh)
        # The more calls a route has, the more chances it has of a fluke.
        needed = min(math.log(300 * self._weight), _MOST_EVIDENCE_NEEDED)
        # On a busy route, a blip is over before it adds up to one second of nothing but bad calls.
        is_felt = span.share > 0.5 or (span.share - usual) * (now - span.since) >= 1
        return span if span.bad >= LEAST_BAD and weigh(span) >= needed and is_felt else None

    # Ending it.

    def _add_to_alarm(self, alarm: Alarm, step: Span) -> None:
        alarm.calm.add(step)
        if step.bad and alarm.calm.share > (self._usual_share + self._limit) / 2:
            fade = 10 / max(10, alarm.recent.bad)
            alarm.recent.bad *= fade
            alarm.recent.calls *= fade
            alarm.recent.add(alarm.calm)
            alarm.whole.add(alarm.calm)
            alarm.calm, alarm.last_bad_at = Span(step.since), step.since

    def _is_over(self, alarm: Alarm, now: float, restarted_at: float, deployed_at: float) -> bool:
        whole, calm = alarm.whole, alarm.calm
        gap = (alarm.last_bad_at - whole.since) / max(1, whole.calls - 1)  # between two calls
        silence = min(max(_SILENT_SECONDS * self._patience, 10 * gap), _LONGEST_SILENCE_SECONDS)
        if now - self._called_at > silence:
            return True
        if deployed_at >= alarm.last_bad_at and now - deployed_at > max(_DEPLOY_SECONDS, 4 * gap):
            return True
        if whole.share < 0.8 * self._limit and now - whole.since > _CALM_SECONDS:  # it was a fluke after all
            return True
        is_new_worker = restarted_at > alarm.last_bad_at - _DEPLOY_SECONDS
        if now - calm.since < _CALM_SECONDS * self._patience and not is_new_worker:
            return False
        bad_share = min(0.8, (alarm.recent.bad + 1) / (alarm.recent.calls + 4))
        return calm.share < bad_share and _evidence(calm, bad_share) >= _EVIDENCE_TO_END * self._patience**0.5


def _evidence(span: Span, expected: float) -> float:
    """The log of how much better the span's own share of bad calls explains it than `expected` does."""
    pairs = ((span.share, expected), (1 - span.share, 1 - expected))
    return span.calls * sum(seen * math.log(seen / due) for seen, due in pairs if seen > 0)
