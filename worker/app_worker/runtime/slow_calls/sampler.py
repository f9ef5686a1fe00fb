"""Count where each call that lasts spends its time, until the front asks. A quick call is never seen."""

import heapq
import time
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from app_protos.link_pb2 import Assignment, Explanation, Explanations, SlowCalls
from app_worker.runtime.diagnostics import waits
from app_worker.runtime.diagnostics.own_code import OwnCode
from app_worker.runtime.diagnostics.positions import read
from app_worker.runtime.link_call import CallHost, LinkCall
from app_worker.runtime.slow_calls.loop_runs import LoopRuns
from app_worker.runtime.slow_calls.spots import Spot, spots_of_calls

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.05, 0.2
_LOOP_SHARE = 0.01  # the most of its time that a worker spends on samples
_LONGEST_PAUSE = 1  # so that one costly sample, as the first is, hides no slow call
_CALLS_PER_SAMPLE = 64
_LOOP = "the event loop"
_ENDED_CALLS_KEPT, _SPOTS_KEPT, _BLOCKS_KEPT = 1024, 32, 256


class _Block(NamedTuple):
    """A span of time in which the loop was held up, and the spot that this gives the calls that waited."""

    began: float
    ended: float
    spot: Spot


@dataclass(slots=True)
class _Account:
    """Where one call's time went, from `began` until `sampled_at`."""

    began: float
    sampled_at: float
    spot: Spot | None = None  # at its last sample
    ran: float = 0  # the seconds since that sample that are already counted, since its task ran in them
    seconds: defaultdict[Spot, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def due_at(self) -> float:
        """A long poll is sampled ever more rarely, since a worker may have thousands."""
        is_poll = self.spot and self.spot.is_poll
        return self.sampled_at + (self.sampled_at - self.began) / 2 if is_poll else self.sampled_at

    def add(self, spot: Spot, seconds: float) -> None:
        if spot not in self.seconds and len(self.seconds) >= _SPOTS_KEPT:
            del self.seconds[min(self.seconds, key=self.seconds.__getitem__)]
        self.seconds[spot] += max(0, seconds)


class Sampler:
    def __init__(self, host: CallHost, assignment: Assignment) -> None:
        self._interval = min(max(assignment.slow_after / 10, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self.loop_runs = LoopRuns(host, self._interval, self._read_runs)
        self._host = host
        self._own_code = OwnCode(assignment.directory, assignment.app)
        self._accounts: dict[int, _Account] = {}  # by call number
        self._closed: OrderedDict[int, _Account] = OrderedDict()
        self._blocks: deque[_Block] = deque(maxlen=_BLOCKS_KEPT)
        self._seen: set[int] = set()  # the calls that were there at the last sample
        self._seen_at = self._next_at = 0.0

    def sample(self) -> None:
        """Call this with each beat of a busy worker."""
        now, cpu = time.monotonic(), time.thread_time()
        if now < self._next_at:
            return
        self._read_runs()
        calls = self._open_accounts(now)
        # Just after a block, a call seems to wait for what has long since come.
        was_blocked = now < self.loop_runs.unblocked_at + _SHORTEST_INTERVAL
        if due := [] if was_blocked else [call for call in calls if self._accounts[call.number].due_at < now]:
            self._sample_some(due, now)
        cost = min(time.thread_time() - cpu, time.monotonic() - now)  # some kernels count CPU time coarsely
        self._next_at = now + max(0.9 * self._interval, min(cost / _LOOP_SHARE, _LONGEST_PAUSE))

    def _sample_some(self, due: list[LinkCall], now: float) -> None:
        """A call that misses its turn, with no known wait, is taken for a poll if its route's others are."""
        spots = spots_of_calls(self._host.stacks.parts_and_holders(self._choose(due)), self._own_code)
        for number, spot in spots.items():
            self._count(self._accounts[number], spot, now)
        polls = {self._host.calls[number].name: spot for number, spot in spots.items() if spot.is_poll}
        for call in due:
            account = self._accounts[call.number]
            if call.name in polls and call.number not in spots and not (account.spot and account.spot.cause):
                account.spot = polls[call.name]

    def _choose(self, due: list[LinkCall]) -> list[LinkCall]:
        """Routes take turns, so that one's many calls can't hide another's few. Within each, oldest first."""
        taken, turns = Counter[str](), {}
        for call in sorted(due, key=lambda one: self._accounts[one.number].due_at):
            taken[call.name] += 1
            turns[call] = taken[call.name]
        return heapq.nsmallest(_CALLS_PER_SAMPLE, turns, key=turns.__getitem__)

    def explain(self, request: SlowCalls) -> Explanations:
        self._read_runs()
        answer = Explanations()
        for call in request.calls:
            account = self._accounts.get(call.number) or self._closed.get(call.number)
            account = account or _Account(call.ended, call.ended)
            seconds = defaultdict(float, account.seconds)
            for began, ended in ((call.began, account.began), (account.sampled_at + account.ran, call.ended)):
                for spot, blocked in self._blocked(began, ended):
                    seconds[spot] += blocked
            if account.spot and account.spot.is_poll:  # its last sample may be long ago
                seconds[account.spot] += max(0, call.ended - account.began - sum(seconds.values()))
            if total := sum(seconds.values()):
                is_poll = sum(spent for spot, spent in seconds.items() if spot.is_poll) > total / 2
                most = max((one for one in seconds if one.is_poll == is_poll), key=seconds.__getitem__)
                is_poll |= call.streams and most.cause == waits.SLEEP
                found = Explanation(
                    where=most.where, cause=most.cause, seconds=seconds[most], is_poll=is_poll
                )
                answer.calls[call.number].CopyFrom(found)
        return answer

    def _open_accounts(self, now: float) -> list[LinkCall]:
        """Return the calls that have lasted, and keep an account open for each of them and no other."""
        waiting = {number: call for number, call in self._host.calls.items() if call.keeps_caller_waiting}
        for number in self._accounts.keys() - waiting.keys():
            self._closed[number] = self._accounts.pop(number)
        while len(self._closed) > _ENDED_CALLS_KEPT:
            self._closed.popitem(last=False)
        for number in waiting.keys() - self._accounts.keys():
            began = min(waiting[number].progressed_at or now, self._seen_at if number in self._seen else now)
            if now - began > self._interval:
                self._accounts[number] = _Account(began, began)
        self._seen, self._seen_at = set(waiting), now
        self.loop_runs.has_slow_calls = bool(self._accounts)
        return [waiting[number] for number in self._accounts]

    def _count(self, account: _Account, spot: Spot, now: float) -> None:
        """Give a spot the time since the call's last sample."""
        seconds = now - account.sampled_at - account.ran
        if spot != account.spot and not account.ran:  # it may have moved on sooner, but for a blocked loop
            for block, blocked in self._blocked(account.sampled_at, now):
                account.add(block, blocked)
                seconds -= blocked
        # A poll is seldom sampled, so what it does once its wait is over must not get all that time.
        if account.spot and account.spot.is_poll and seconds > self._interval:
            account.add(account.spot, seconds - self._interval)
            seconds = self._interval
        account.add(spot, seconds)
        account.spot, account.sampled_at, account.ran = spot, now, 0

    def _blocked(self, began: float, ended: float) -> list[tuple[Spot, float]]:
        overlaps = ((one.spot, min(ended, one.ended) - max(began, one.began)) for one in self._blocks)
        return [(spot, seconds) for spot, seconds in overlaps if seconds > 0]

    def _read_runs(self) -> None:
        """Count what the loop was seen to run."""
        for run in self.loop_runs.read():
            reading = read(run.position, self._own_code.directory)
            if run.call:
                account = self._accounts.get(run.call) or self._closed.pop(run.call, None)
                account = self._accounts[run.call] = account or _Account(run.began, run.began)
                account.add(
                    Spot(f"in {reading}, holding the event loop", reading.cause), run.ended - run.began
                )
                account.ran += run.ended - run.began
            if run.blocks:
                spot, began = Spot(f"waiting for the event loop, which was in {reading}", _LOOP), run.began
                if self._blocks and self._blocks[-1][1:] == (began, spot):
                    began = self._blocks.pop().began
                self._blocks.append(_Block(began, run.ended, spot))
