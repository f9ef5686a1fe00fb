"""Which routes are failing or slow: a table of traffic, played second by second with a seed."""

import random
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import pytest

from app_supervisor.detection.routes.findings import Symptom, with_slow_call
from app_supervisor.detection.routes.route_judge import RouteJudge, Seen
from app_supervisor.routing.figures import BUCKETS

FAILING, SLOW = Symptom.FAILING, Symptom.SLOW
WALL = 1e9  # how far the wall clock is ahead
RARE, BUSY = 3 / 60, 3000


class Phase(NamedTuple):
    seconds: int
    rate: float  # calls a second, over all routes
    failing: float = 0
    latency: float = 0.005
    slow: float = 1  # the share of calls that take `latency`; the rest take 5 ms
    routes: int = 1
    deploy: bool = False  # at its start


class Played(NamedTuple):
    route: str
    symptom: Symptom
    since: float
    raised: float
    until: float | None = None
    cleared: float | None = None


def draw(rng, count, share):
    if count < 30:
        return sum(rng.random() < share for _ in range(count))
    return min(count, max(0, round(rng.gauss(count * share, (count * share * (1 - share)) ** 0.5))))


def play(*phases, seed=0):
    """Return every warning that the traffic gets, in the order in which they were raised."""
    rng, judge, now, owed = random.Random(seed), RouteJudge(BUCKETS), 0, 0.0
    running, raised, ended = [], {}, []
    for phase in phases:
        if phase.deploy:
            judge.note_restart(now, is_deploy=True)
        for _ in range(phase.seconds):
            now += 1
            count, owed = divmod(owed + phase.rate, 1)
            for calls in [1] * int(count) if phase.routes > 1 else [int(count)]:
                route, slow = f"r{rng.randrange(phase.routes)}", draw(rng, calls, phase.slow)
                for some, latency in ((slow, phase.latency), (calls - slow, 0.005)):
                    running += [(route, now - 0.5, latency, some, draw(rng, some, phase.failing))] * bool(
                        some
                    )
            buckets, failed, ages = defaultdict(lambda: [0] * (len(BUCKETS) + 1)), defaultdict(int), {}
            for route, began, latency, calls, failures in running:
                is_over = began + latency <= now
                buckets[route][bisect_left(BUCKETS, latency)] += calls * is_over
                failed[route] += failures * is_over
                ages.setdefault(route, []).extend([] if is_over else [now - began] * calls)
            running = [one for one in running if one[1] + one[2] > now]
            seen = {route: Seen(buckets[route], failed[route], running=ages[route]) for route in buckets}
            for one in judge.review(seen, now, now + WALL):
                ended.append(raised.pop(one[:2])._replace(until=one.until - WALL, cleared=now))
            for key, one in judge.warnings.items():
                assert raised.setdefault(key, Played(*key, one.since - WALL, now)).since == one.since - WALL
    return sorted([*ended, *raised.values()], key=lambda one: one.raised)


WELL = {
    "one stray error, rare calls": [Phase(600, RARE), Phase(20, RARE, 1), Phase(600, RARE)],
    "the very first call fails": [Phase(20, RARE, 1), Phase(600, RARE)],
    "two errors in a row": [Phase(600, RARE), Phase(40, RARE, 1), Phase(600, RARE)],
    "a blip on a busy route": [Phase(60, BUSY), Phase(1, BUSY, 0.1), Phase(60, BUSY)],
    "always fails 2%, busy": [Phase(600, BUSY, 0.02)],
    "always fails 15%, busy": [Phase(600, BUSY, 0.15)],
    "always fails 5%, steady": [Phase(1800, 5, 0.05)],
    "always fails 5%, many routes": [Phase(300, 5, 0.05, routes=30)],
    "from 1% to 1.5%": [Phase(120, BUSY, 0.01), Phase(600, BUSY, 0.015)],
    "always slow, rare": [Phase(3600, RARE, latency=8)],
    "always slow, busy": [Phase(120, 100, latency=8)],
    "always slow for a third of its calls": [Phase(600, 100, latency=8, slow=0.33)],
    "one slow call": [Phase(600, RARE), Phase(20, RARE, latency=8), Phase(600, RARE)],
    "from 5 ms to 50 ms": [Phase(120, 100), Phase(120, 100, latency=0.05)],
    "from 2 s to 3 s": [Phase(120, 10, latency=2), Phase(120, 10, latency=3)],
    "more calls": [Phase(600, RARE), Phase(60, BUSY)],
}


@pytest.mark.parametrize("name", WELL)
def test_no_warning(name):
    assert play(*WELL[name]) == []


# The traffic before, the trouble, its symptom, and the seconds in which it must be seen.
TROUBLES = {
    "rare calls all fail": (Phase(600, RARE), Phase(1200, RARE, 1), FAILING, 61),
    "rare calls, 40% fail": (Phase(3600, RARE), Phase(3600, RARE, 0.4), FAILING, 600),
    "it fails from its first call": (Phase(0, 0), Phase(1200, RARE, 1), FAILING, 61),
    "40% fail from the first call": (Phase(0, 0), Phase(300, 20, 0.4), FAILING, 6),
    "busy, 40% fail": (Phase(60, BUSY), Phase(300, BUSY, 0.4), FAILING, 5),
    "busy, from 0.01% to 3%": (Phase(60, BUSY, 0.0001), Phase(300, BUSY, 0.03), FAILING, 45),
    "from 5% to 25%": (Phase(300, 20, 0.05), Phase(300, 20, 0.25), FAILING, 10),
    "a failure of hours": (Phase(60, 1), Phase(3 * 3600, 1, 0.5), FAILING, 20),
    "rare, from 5 ms to 8 s": (Phase(100, RARE), Phase(1200, RARE, latency=8), SLOW, 61),
    "busy, from 5 ms to 8 s": (Phase(5, 100), Phase(300, 100, latency=8), SLOW, 4),
    "calls that have yet to end": (Phase(60, 1), Phase(30, 1, latency=40), SLOW, 5),
    "from 2 s to 8 s": (Phase(120, 5, latency=2), Phase(300, 5, latency=8), SLOW, 12),
    "a third become slow": (Phase(120, 20), Phase(300, 20, latency=2, slow=0.33), SLOW, 8),
}


@pytest.mark.parametrize("name", TROUBLES)
def test_one_warning_with_its_start_and_end(name):
    before, trouble, symptom, within = TROUBLES[name]
    after = before._replace(seconds=int(60 + 60 / trouble.rate), rate=trouble.rate)
    (warning,) = play(before, trouble, after)
    began, ended = before.seconds, before.seconds + trouble.seconds
    assert warning.symptom is symptom and began <= warning.since <= warning.raised <= began + within
    assert abs(warning.until - ended) <= 10 + 10 / trouble.rate and warning.cleared > ended


@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_rate_there_is_one_warning_for_one_outage(seed):
    rng = random.Random(seed)
    rate, usual = RARE * 4.8**seed, rng.choice([0, 0.001, 0.02])
    well = Phase(int(60 + 60 / rate), rate, usual)
    (warning,) = play(well, well._replace(failing=rng.uniform(0.5, 1)), well, seed=seed)
    assert warning.raised > well.seconds and 2 * well.seconds < warning.cleared


def test_failures_spread_over_many_routes_name_them_all():
    warnings = play(Phase(120, 2, routes=100), Phase(30, 2, 0.4, routes=100), Phase(120, 2, routes=100))
    assert warnings[0].raised < 135 and len({one.route for one in warnings}) == len(warnings) > 15
    assert all(one.since > 120 and one.cleared for one in warnings)


def test_one_failing_route_does_not_make_anothers_stray_error_a_warning():
    judge, ten = RouteJudge(BUCKETS), [10] + [0] * len(BUCKETS)
    for now in range(100):
        seen = {"bad": Seen(ten, 10 * (now > 50)), "a": Seen(ten, now == 51), "b": Seen(ten, now == 60)}
        judge.review(seen, now, now)
        assert list(judge.warnings) == [("bad", FAILING)] * (now > 50)
    assert judge.warnings["bad", FAILING][2:5] == (51, 490, 490)


@pytest.mark.parametrize(("pause", "most"), [(20, 1), (45, 2), (100, 3)])
def test_trouble_that_comes_and_goes_does_not_flap(pause, most):
    assert 1 <= len(play(Phase(60, 10), *[Phase(10, 10, 1), Phase(pause, 10)] * 10)) <= most


def test_a_route_that_is_called_no_more_stops_being_a_problem():
    (warning,) = play(Phase(10, 10, 1), Phase(90, 0))
    assert (warning.since, warning.until) == (1, 10) and warning.cleared > 60


def test_a_route_that_is_called_every_ten_minutes_stays_a_problem():
    (warning,) = play(Phase(2 * 3600, 1 / 600, 1))
    assert not warning.cleared


@pytest.mark.parametrize("rate", [RARE, BUSY])
def test_a_deploy_ends_a_warning_only_if_it_helps(rate):
    broken = Phase(200, rate, 1)
    (kept,) = play(broken, broken._replace(deploy=True))
    (cured,) = play(broken, Phase(200, rate, deploy=True))
    assert not kept.cleared and cured.cleared <= 205 + 4 / rate


def test_a_deploy_that_slows_a_route_is_judged_against_the_old_code():
    (warning,) = play(Phase(60, 5), Phase(60, 5, latency=2, deploy=True))
    assert warning.symptom is SLOW and not warning.cleared


def test_quick_failures_do_not_make_the_work_look_slow_once_it_is_done():
    (warning,) = play(Phase(120, 5, 1), Phase(120, 5, latency=2))
    assert warning.symptom is FAILING


def test_trouble_that_begins_part_way_through_a_second_is_not_taken_for_usual():
    def quick(count):
        return [count] + [0] * len(BUCKETS)

    judge = RouteJudge(BUCKETS)
    judge.review({"slows": Seen(quick(5))}, 0, 0)
    for now in range(1, 6):
        calls = quick(50 * (now == 1))
        seen = {"slows": Seen(calls, running=[now] * 5), "fails": Seen(quick(400), 80, good_before=200)}
        judge.review(seen if now == 1 else {"slows": seen["slows"]}, now, now)
    assert set(judge.warnings) == {("slows", SLOW), ("fails", FAILING)}


def test_a_long_poll_is_never_slow():
    judge, quick, none = RouteJudge(BUCKETS), [10] + [0] * len(BUCKETS), [0] * (len(BUCKETS) + 1)
    for now in range(100):
        seen = Seen(quick) if now < 70 else Seen(none, running=[now - 69] * 50, has_own_speed=now < 72)
        judge.review({"poll": seen}, now, now)
        assert not judge.warnings


def test_slow_places_are_bounded_and_the_costliest_is_first():
    places = []
    for now in range(100):
        places = with_slow_call(places, f"rare {now}", "", 1, "id", now)
        places = with_slow_call(places, "usual", "", 2, f"id {now}", now)
    assert len(places) == 8 and (places[0].calls, places[0].last_call_id) == (100, "id 99")
    assert [one.where for one in with_slow_call(places, "new", "", 1, "id", 1e6)] == ["new"]
