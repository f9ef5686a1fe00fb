"""Seeded traffic against the detector: no healthy pattern is disturbed, and each hang is cured in time."""

import math

import pytest

from app_supervisor.detection.observations import Bystander, Fate, Place, Waits
from simulation import FIRST_PID, START_SECONDS, TROUBLE_AT, Pattern, Simulation

SEEDS = range(2)
LOCK = Place("lock", Waits.OWN_LOCK, "app.py:1 work, on a lock")
POOL = Place("pool", Waits.POOL, "app.py:2 work, on a pool")
SOCKET = Place("socket", Waits.OUTSIDE, "app.py:3 work, on a socket")
EVENT = Place("event", Waits.SIGNAL, "app.py:4 work, on an event")
TIMED_EVENT = EVENT._replace(has_timer=True)
SLEEP = Place("sleep", Waits.SLEEP, "app.py:5 work, on a sleep")
COMPUTING = Place("computing", Waits.OTHER, "app.py:6 work")


class Waiting(Pattern):
    """Calls are quick at first. Then they wait at `place`, for `seconds` each, or until `until`."""

    def __init__(self, place, seconds=math.inf, until=math.inf, share=1, alive=(), **traits):
        self.place, self.seconds, self.until = place, seconds, TROUBLE_AT + until
        self.share, self.alive = share, list(alive)
        vars(self).update(traits)

    def serve(self, call, worker, now):
        is_hit = call.sent_at >= TROUBLE_AT and call.luck < self.share
        return self.place if is_hit and now < min(self.until, call.sent_at + self.seconds) else Fate.SUCCEEDED

    def others(self, worker, now):
        return self.alive


class Hang(Waiting):
    """Only the first worker's calls wait."""

    def serve(self, call, worker, now):
        return super().serve(call, worker, now) if worker.pid == FIRST_PID else Fate.SUCCEEDED


class PoolTimeouts(Hang):
    def serve(self, call, worker, now):
        result = super().serve(call, worker, now)
        return Fate.FAILED if result is self.place and now - call.sent_at > 5 else result


class OneAtATime(Pattern):
    """A lock lets one call through at a time, and one of them takes `seconds`."""

    rate = 0.5

    def __init__(self, work, seconds):
        self.work, self.seconds, self.slow = work, seconds, None

    def serve(self, call, worker, now):
        if now < TROUBLE_AT or worker.pid != FIRST_PID:
            return Fate.SUCCEEDED
        if self.slow is None:
            self.slow, call.patience = call, math.inf
        if now > self.slow.sent_at + self.seconds:
            return Fate.SUCCEEDED
        return self.work if call is self.slow else LOCK

    def holds_lock(self, call):
        return call is self.slow


class OutageWithSessions(Waiting):
    """A fresh worker knows none of the sessions, and turns every call away."""

    def serve(self, call, worker, now):
        return super().serve(call, worker, now) if worker.pid == FIRST_PID else Fate.DECLINED


class ForgottenTransaction(Pattern):
    """Every worker's calls wait for a lock that the first holds, until it is replaced."""

    simulation: Simulation

    def serve(self, call, worker, now):
        is_held = now >= TROUBLE_AT and any(one.pid == FIRST_PID for one in self.simulation.serving)
        return SOCKET if is_held else Fate.SUCCEEDED


JOB = Bystander(Waits.SLEEP, is_job=True)
HOLDER = Bystander(Waits.SLEEP, may_hold_lock=True)
SCHEDULER = Bystander(Waits.SLEEP)
SOME_LEAVE = {"patience": 4, "leaving": 0.2}
HEALTHY = {
    "long polls": (lambda: Waiting(TIMED_EVENT, 50), {}),
    "long polls that are all given up": (lambda: Waiting(TIMED_EVENT, 25), {"patience": 4}),
    "long polls that sleep": (lambda: Waiting(SLEEP, 45), SOME_LEAVE),
    "long polls on a socket": (lambda: Waiting(SOCKET, 25), {}),
    "waits for a job that runs": (lambda: Waiting(EVENT, until=50, alive=[JOB]), {}),
    "quiet subscribers": (lambda: Waiting(EVENT, streams=True, cancels=True), {"patience": 20}),
    "subscribers on a socket": (lambda: Waiting(SOCKET, streams=True, cancels=True), {"patience": 20}),
    "slow reports among quick ones": (lambda: Waiting(SOCKET, 45, share=0.2), SOME_LEAVE),
    "a queue behind one slow call": (lambda: OneAtATime(COMPUTING, 50), {}),
    "a queue whose callers leave": (lambda: OneAtATime(SLEEP, 50), {"patience": 4}),
    "a queue behind a slow service": (lambda: OneAtATime(SOCKET, 25), {"patience": 4}),
    "a lock that a task or timer holds": (lambda: Waiting(LOCK, until=50, alive=[HOLDER]), {}),
    "a tenant's lock that a task holds": (
        lambda: Waiting(LOCK, until=50, share=0.3, alive=[HOLDER]),
        SOME_LEAVE,
    ),
    "a pool that a job has emptied": (lambda: Waiting(POOL, until=50, alive=[JOB]), {}),
    "an outage": (lambda: OutageWithSessions(SOCKET, until=25), {}),
    "users who leave many routes": (
        lambda: Waiting(SOCKET, 5, share=0.02, routes=90, rate=4, cancels=True),
        {"patience": 2},
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_app_is_never_disturbed(name, seed):
    pattern, callers = HEALTHY[name]
    done = Simulation(pattern(), seed, **callers).run(70)
    assert done.stuck_at < math.inf
    assert (done.trials, done.replaced, done.diverted) == ([], [], 0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("pattern", [Waiting, OutageWithSessions])
@pytest.mark.parametrize("place", [SOCKET, POOL])
def test_an_outage_that_loses_calls_gets_trials_but_costs_no_worker(place, pattern, cancels, seed):
    done = Simulation(pattern(place, until=60 + 3 * seed, cancels=cancels), seed, patience=3).run(90)
    assert 1 <= len(done.trials) <= 3
    assert all("calls were lost" in why and ending for why, ending in done.trials)
    assert (done.replaced, done.refusals_seen, done.orders.troubles, done.trial) == ([], 0, [], None)


GIVE_UP = {"patience": 3}
SEVERAL = {"keeps_state": False}
HANGS = {
    **{
        f"callers give up on {place.key}{', which cancels' * cancels}": (
            lambda place=place, cancels=cancels: Hang(place, cancels=cancels),
            GIVE_UP,
            12,
        )
        for place in (LOCK, POOL, SOCKET, EVENT, SLEEP, COMPUTING)
        for cancels in (False, True)
    },
    "a pool's timeouts fail the calls": (lambda: PoolTimeouts(POOL), {}, 12),
    "ninety routes on one pool": (lambda: Hang(POOL, routes=90, cancels=True), GIVE_UP, 12),
    "ninety routes on one pool, and callers wait": (lambda: Hang(POOL, routes=90, rate=30), {}, 13),
    "a leaked lock": (lambda: Hang(LOCK, alive=[SCHEDULER]), {}, 13),
    "a leaked pool": (lambda: Hang(POOL, alive=[SCHEDULER]), {}, 13),
    "one tenant's lock": (lambda: Hang(LOCK, share=0.3), {}, 13),
    "one tenant's lock, and calls are cancelled": (lambda: Hang(LOCK, share=0.5, cancels=True), GIVE_UP, 13),
    "a lock in a stream": (lambda: Hang(LOCK, streams=True), {}, 13),
    "an exclusive app's lock": (lambda: Hang(LOCK), {"exclusive": True}, 13),
    "a dead socket": (lambda: Hang(SOCKET), {}, 32),
    "a dead consumer": (lambda: Hang(EVENT, alive=[SCHEDULER]), {}, 32),
    "a dead socket behind a lock": (lambda: OneAtATime(SOCKET, math.inf), {}, 35),
    "a dead socket, with several workers allowed": (lambda: Hang(SOCKET), SEVERAL, 12),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_shown_and_cured_in_its_time(name, seed):
    pattern, callers, seconds = HANGS[name]
    done = Simulation(pattern(), seed, **callers).run(seconds + 25)
    assert done.cured_at - done.stuck_at <= seconds + START_SECONDS
    assert min(done.shown_at, done.cured_at) - done.stuck_at <= 12 + 2 * isinstance(done.pattern, OneAtATime)
    assert [one.pid for _, one in done.replaced] == [FIRST_PID]
    assert len(done.trials) <= 1 and all("took over" in ending for _, ending in done.trials)
    assert (done.orders.troubles, done.refusals_seen) == ([], 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hang_of_rare_calls_is_cured(seed):
    done = Simulation(Hang(SOCKET, rate=1 / 18, cancels=True), seed, patience=3).run(120)
    assert [one.pid for _, one in done.replaced] == [FIRST_PID]


@pytest.mark.parametrize("seed", SEEDS)
def test_with_two_workers_the_other_is_the_trial(seed):
    done = Simulation(Hang(SOCKET), seed, workers=2, **SEVERAL).run(20)
    assert ([one.pid for _, one in done.replaced], done.trials) == ([FIRST_PID], [])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("callers", [{}, GIVE_UP])
def test_with_several_workers_allowed_a_forgotten_transaction_is_freed(callers, seed):
    pattern = ForgottenTransaction()
    pattern.simulation = done = Simulation(pattern, seed, **callers, **SEVERAL)
    done.run(40)
    assert done.cured_at - done.stuck_at <= 30
    assert [(one.pid, one.must_exit_soon) for _, one in done.replaced] == [(FIRST_PID, True)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("seconds", "replaced"), [(20, 0), (200, 1)])
def test_with_several_workers_allowed_an_outage_costs_one_worker_at_most(seconds, replaced, seed):
    done = Simulation(Waiting(SOCKET, until=seconds, cancels=True), seed, **GIVE_UP, **SEVERAL)
    assert len(done.run(seconds + 20).replaced) == replaced


def test_an_exclusive_app_gets_no_trial_but_its_stall_is_shown():
    done = Simulation(Hang(SOCKET), 0, exclusive=True, **GIVE_UP).run(70)
    assert (done.trials, done.replaced) == ([], [])
    assert SOCKET.words in done.orders.troubles[0].full
    assert SOCKET.words not in done.orders.troubles[0].public
