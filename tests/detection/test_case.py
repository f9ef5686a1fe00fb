"""The state machine, step by step, and then under random situations."""

import random

import pytest

from app_supervisor.detection.case import Case, Helper, HelperResult, Probe, Situation, Stage
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.rules import Evidence

GROUNDS = Situation(Evidence.GROUNDS)
CALLED = GROUNDS._replace(is_called=True)
ON_TRIAL = GROUNDS._replace(helper=Helper.TRIAL)
BETTER = ON_TRIAL._replace(result=HelperResult.BETTER, successes=1)
TO_TESTING = [(0, CALLED), (0, ON_TRIAL)]
TO_RESTING = [*TO_TESTING, (5, ON_TRIAL._replace(result=HelperResult.FAILED))]
TO_CONFIRMING = [*TO_TESTING, (0, BETTER)]


def play(steps):
    """Each step is the seconds that pass, and the situation that follows."""
    clock = Clock(1)
    case = Case(10, clock.now)
    for seconds, situation in steps:
        clock.advance(clock.now + seconds, expected=seconds)
        case.advance(situation, clock)
    return case


@pytest.mark.parametrize(
    ("steps", "stage"),
    [
        ([(100, CALLED._replace(evidence=Evidence.SUSPECT))], Stage.WATCHING),
        ([(0, GROUNDS), (100, GROUNDS)], Stage.READY),
        ([(0, Situation(Evidence.PROOF))], Stage.REPLACED),
        ([(0, GROUNDS._replace(helper=Helper.PEER))], Stage.TESTING),
        ([(0, CALLED), (1, GROUNDS)], Stage.RESTING),
        ([*TO_TESTING, (31, ON_TRIAL)], Stage.READY),
        ([*TO_TESTING, (5, ON_TRIAL._replace(result=HelperResult.LATE)), (9, BETTER)], Stage.CONFIRMING),
        ([*TO_RESTING, (9, CALLED)], Stage.RESTING),
        ([*TO_RESTING, (10, CALLED)], Stage.READY),
        ([*TO_RESTING, (10, GROUNDS), *TO_RESTING, (19, CALLED)], Stage.RESTING),
        ([*TO_RESTING, (0, GROUNDS._replace(may_replace_anyway=True))], Stage.REPLACED),
        ([*TO_CONFIRMING, (1, Situation(Evidence.NONE))], Stage.WATCHING),
        ([*TO_CONFIRMING, (2, BETTER._replace(probe=Probe.LOST))], Stage.REPLACED),
        ([*TO_CONFIRMING, (2, BETTER._replace(probe=Probe.LATE))], Stage.CONFIRMING),
        ([*TO_CONFIRMING, (2, BETTER._replace(probe=Probe.LATE, successes=3))], Stage.REPLACED),
        (
            [*TO_CONFIRMING, (2, BETTER._replace(probe=Probe.LOST, result=HelperResult.UNEVEN))],
            Stage.CONFIRMING,
        ),
        ([*TO_CONFIRMING, (31, BETTER), (100, GROUNDS._replace(probe=Probe.LOST))], Stage.REPLACED),
    ],
)
def test_where_readings_lead(steps, stage):
    assert play(steps).stage is stage


@pytest.mark.parametrize("seed", range(20))
def test_short_of_proof_a_worker_is_replaced_only_after_another_did_better_and_it_failed_again(seed):
    pick, clock = random.Random(seed), Clock(1)
    case, did_better = Case(10, clock.now), False
    for _ in range(500):
        seconds = pick.choice([0.1, 1, 12, 40])
        clock.advance(clock.now + seconds, expected=seconds)
        evidence = pick.choices([Evidence.NONE, Evidence.SUSPECT, Evidence.GROUNDS], [1, 1, 20])[0]
        helper, result, probe = (pick.choice(list(kind)) for kind in (Helper, HelperResult, Probe))
        situation = Situation(evidence, pick.random() < 0.5, helper, result, pick.randrange(4), probe)
        had_trial = case.needs_helper
        step = case.advance(situation, clock)
        if had_trial and not case.needs_helper:
            assert step.why
        if case.stage is Stage.STARTING and not had_trial:
            assert evidence is Evidence.GROUNDS and situation.is_called
        if case.stage is Stage.REPLACED:
            assert did_better and probe in (Probe.LATE, Probe.LOST)
            case = Case(10, clock.now)
        did_better = case.stage in (Stage.CONFIRMING, Stage.LAST_PROBE)
