"""Play seeded traffic through a canary's sides and judge, on a given clock."""

import heapq
import itertools
import math
import random
from typing import NamedTuple

from app_supervisor.keeping.deploys.canary_judge import CanaryJudge, CanaryVerdict, Ending
from app_supervisor.keeping.deploys.regressions import CallResult, Side
from app_supervisor.keeping.deploys.sides import ClientAddress, Sides

BUSY = "GET /0"
FAILS, REFUSES, HANGS = (CallResult.FAILED, 0.005), (CallResult.REFUSED, 0.002), (CallResult.OK, math.inf)


class Sent(NamedTuple):
    """What a case's `fault` is given. It returns a result and the seconds that it takes, or a false value."""

    is_new: bool
    route: str
    client: int
    now: float
    dice: random.Random


class Played(NamedTuple):
    verdict: CanaryVerdict
    seconds: float
    harmed: int  # calls that `fault` spoiled on the new release

    @property
    def is_turned_down(self):
        return self.verdict.ending is Ending.TURNED_DOWN


def play(
    seed,
    fault=lambda sent: None,
    rate=50,
    seconds=120,
    percent=10,
    clients=200,
    routes=3,
    burst=1,
    errors=0.01,
):
    """Half of the calls are for the BUSY route. A client sends `burst` calls at once."""
    dice, order = random.Random(seed), itertools.count()
    judge, sides = CanaryJudge(seconds, hang_timeout=10), Sides(percent / 100, whole_addresses=False)
    running, harmed, arrives = [], 0, 0
    for tick in itertools.count(1):
        now = tick / 10
        while (at := min(arrives, running[0][0] if running else math.inf)) <= now:
            if at != arrives:
                _, _, ticket, result = heapq.heappop(running)
                judge.end(ticket, result, "", at)
                continue
            arrives += dice.expovariate(rate / burst)
            client = dice.randrange(clients)
            for _ in range(burst):
                route = BUSY if routes == 1 or dice.random() < 0.5 else f"GET /{dice.randrange(1, routes)}"
                side, who = sides.place(
                    ClientAddress(client, 0, is_forwarded=True)
                )  # a number's hash is repeatable
                if who in judge.moved or judge.holds(route, at) or judge.verdict:
                    side = Side.OLD
                spoiled = fault(Sent(side is Side.NEW, route, client, at, dice))
                harmed += bool(spoiled) and side is Side.NEW
                usual = FAILS if dice.random() < errors else (CallResult.OK, dice.lognormvariate(-4, 0.8))
                result, takes = spoiled or usual
                heapq.heappush(running, (at + takes, next(order), judge.begin(side, route, who, at), result))
        if verdict := judge.review(now):
            return Played(verdict, now, harmed)


def on_the_new(outcome, share=1, after=0):
    def fault(sent):
        is_hit = sent.is_new and sent.route == BUSY and sent.now >= after
        return is_hit and sent.dice.random() < share and outcome

    return fault


def _between(start, end, outcome, share=1):
    return lambda sent: start < sent.now < end and sent.dice.random() < share and outcome


def _long_polls(sent):
    return sent.route == "GET /1" and (CallResult.OK, min(25, sent.dice.expovariate(0.1)))


def _hit_or_miss(sent):
    return CallResult.OK, sent.dice.choice([0.001, 0.3])


# Releases that are as good as the old one, as arguments for `play`.
GOOD = {
    "steady": {},
    "half the calls": {"percent": 50},
    "many routes": {"routes": 80},
    "bursts": {"burst": 12},
    "few clients": {"clients": 10},
    "low traffic": {"rate": 1},
    "a fifth of all calls fail": {"errors": 0.2},
    "an outage": {"fault": _between(8, 14, FAILS)},
    "an outage from the start": {"fault": _between(-1, 6, FAILS), "percent": 50},
    "a partial outage": {"fault": _between(8, 14, FAILS, share=0.4)},
    "a blip among bursts": {"fault": _between(8, 8.3, FAILS), "burst": 12},
    "an outage that hangs": {"fault": _between(4, 9, (CallResult.FAILED, 12))},
    "an outage that slows": {"fault": _between(4, math.inf, (CallResult.OK, 1))},
    "a client that always errs": {"fault": lambda sent: sent.client == 0 and FAILS, "clients": 10},
    "a client that often errs": {
        "fault": lambda sent: sent.client == 0 and sent.dice.random() < 0.3 and FAILS,
        "clients": 10,
    },
    "a client that is always refused": {"fault": lambda sent: sent.client == 0 and REFUSES, "clients": 10},
    "a client with slow queries": {
        "fault": lambda sent: sent.client == 0 and (CallResult.OK, 1),
        "clients": 10,
    },
    "a route that fails on both": {"fault": lambda sent: sent.route == "GET /1" and FAILS},
    "a route that only the new has": {
        "fault": lambda sent: not sent.is_new and sent.route == BUSY and REFUSES
    },
    "a slow start": {"fault": lambda sent: sent.is_new and sent.now < 4 and (CallResult.OK, 4.1 - sent.now)},
    "cold caches": {"fault": lambda sent: sent.is_new and sent.now < 6 and (CallResult.OK, 0.2)},
    "long polls": {"fault": _long_polls},
    "cache hits and misses": {"fault": _hit_or_miss},
}

# Releases that break the BUSY route, each with the words that its evidence must have.
BROKEN = {
    "fails": ("failed", {"fault": on_the_new(FAILS)}),
    "fails, and is the only route": ("failed", {"fault": on_the_new(FAILS), "routes": 1}),
    "fails among many routes": ("failed", {"fault": on_the_new(FAILS), "routes": 80}),
    "fails for half the calls": ("failed", {"fault": on_the_new(FAILS), "percent": 50}),
    "fails for one client": ("failed", {"fault": on_the_new(FAILS), "clients": 10}),
    "fails for two clients": ("failed", {"fault": on_the_new(FAILS), "clients": 16}),
    "fails after a while": ("failed", {"fault": on_the_new(FAILS, after=20)}),
    "is gone": ("refused", {"fault": on_the_new(REFUSES)}),
    "hangs": ("hung", {"fault": on_the_new(HANGS)}),
    "hangs, and is the only route": ("hung", {"fault": on_the_new(HANGS), "routes": 1}),
    "hangs until callers give up": ("hung", {"fault": on_the_new((CallResult.LEFT, 2)), "routes": 1}),
}
