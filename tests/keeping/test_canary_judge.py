"""A canary's verdict, on a given clock. `integration/keeping/test_canary_odds.py` plays many more seeds."""

import pytest

from app_supervisor.keeping.deploys.canary_judge import CanaryJudge, Ending
from app_supervisor.keeping.deploys.regressions import CallResult, Counts, Side
from canaries import BROKEN, BUSY, FAILS, GOOD, HANGS, on_the_new, play


@pytest.mark.parametrize("case", GOOD)
def test_a_release_that_is_no_worse_takes_over(case):
    played = play(1, seconds=20, **GOOD[case])
    assert not played.is_turned_down, played


@pytest.mark.parametrize("case", BROKEN)
def test_a_release_that_breaks_a_busy_route_costs_at_most_ten_calls(case):
    words, arguments = BROKEN[case]
    played = play(1, **arguments)
    assert played.is_turned_down and played.harmed <= 10 and played.seconds < 30
    assert played.verdict.describe().startswith(f"{BUSY}: ") and words in played.verdict.evidence


@pytest.mark.parametrize("seconds", [4, 120])
def test_a_release_that_is_several_times_slower_is_turned_down(seconds):
    played = play(1, on_the_new((CallResult.OK, 0.1)), seconds=seconds, routes=1)
    assert played.is_turned_down and played.seconds < 20
    assert "were slow on the new release (a median of 100 ms, up from" in played.verdict.evidence


@pytest.mark.parametrize(("old", "new"), [(0.1, 0.18), (0.001, 0.008)])
def test_a_slowdown_that_is_small_by_either_measure_passes(old, new):
    played = play(1, lambda sent: (CallResult.OK, new if sent.is_new else old), seconds=20)
    assert played.verdict.ending is Ending.PASSED


def test_a_broken_route_is_found_while_another_fails_on_both_sides():
    played = play(1, lambda sent: (sent.route == "GET /1" or (sent.is_new and sent.route == BUSY)) and FAILS)
    assert played.is_turned_down and played.verdict.routes == (BUSY,)


def test_failures_that_are_spread_over_many_routes_add_up():
    played = play(1, lambda sent: sent.is_new and sent.route != BUSY and FAILS, routes=200)
    assert played.is_turned_down and played.harmed <= 10 and " more: " in played.verdict.describe()


def test_a_short_canary_waits_to_see_whether_its_calls_hang():
    played = play(1, on_the_new(HANGS), seconds=3)
    assert played.is_turned_down and "hung" in played.verdict.evidence


@pytest.mark.parametrize("arguments", [{"rate": 0.5}, {"fault": lambda sent: FAILS}])
def test_too_few_successes_are_not_a_pass(arguments):
    verdict = play(1, seconds=20, **arguments).verdict
    assert verdict.ending is Ending.UNPROVEN
    assert "too few calls" in verdict.describe() and "pass" not in verdict.describe()


def test_calls_that_outlast_hang_timeout_on_both_sides_are_successes():
    verdict = play(1, lambda sent: (CallResult.OK, 15), rate=10, percent=30, seconds=60).verdict
    assert verdict.ending is Ending.PASSED and verdict.evidence.startswith("0 of ")


def answer(judge, side, route, result, count):
    for _ in range(count):
        judge.end(judge.begin(side, route, None, 1), result, "status 500", 1)


def test_a_few_calls_that_all_failed_are_enough_once_time_is_up():
    judge = CanaryJudge(ends_at=60, hang_timeout=10)
    answer(judge, Side.OLD, BUSY, CallResult.OK, 20)
    answer(judge, Side.NEW, BUSY, CallResult.FAILED, 3)
    assert judge.review(59) is None
    assert judge.review(60).describe() == (
        "GET /0: 3 of 3 calls failed on the new release (status 500), against 0 of 20 on the old"
    )


def test_a_pass_names_the_routes_that_it_did_not_see():
    judge = CanaryJudge(ends_at=60, hang_timeout=10)
    answer(judge, Side.OLD, "GET /rare", CallResult.OK, 2)
    for side in Side:
        answer(judge, side, BUSY, CallResult.OK, 20)
    verdict = judge.review(60)
    assert verdict.ending is Ending.PASSED and verdict.describe().endswith("it had no calls to GET /rare")


@pytest.mark.parametrize(
    ("old", "new", "at_once", "in_the_end"),
    [(0, 1, False, True), (0, 2, True, True), (1, 2, False, False), (9, 1, False, False), (1, 5, True, True)],
)
def test_crashes_count_only_if_the_new_release_has_clearly_more(old, new, at_once, in_the_end):
    judge = CanaryJudge(ends_at=60, hang_timeout=10)
    answer(judge, Side.OLD, BUSY, CallResult.OK, 100)
    answer(judge, Side.NEW, BUSY, CallResult.LOST, 30)
    for side in [Side.OLD] * old + [Side.NEW] * new:
        judge.note_loss(side, "crashed")
    assert bool(judge.review(2)) == at_once
    verdict = judge.review(60)
    assert verdict.describe().startswith("GET /0: the new release lost") == in_the_end


def test_the_chance_is_that_of_fishers_tea_tasting():
    cups = Counts(new_bad=4, new_calls=4, old_bad=0, old_calls=4)
    assert cups.is_worse(1 / 69) and not cups.is_worse(1 / 71)
