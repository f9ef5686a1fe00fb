"""The corpus, with a short hang_timeout. The selected cases run side by side, and each test reads one."""

import asyncio
import math
import re

import pytest

from benchmarks.corpus.hangs import servers
from benchmarks.corpus.hangs.case import Row
from benchmarks.corpus.hangs.cases import CASES
from benchmarks.corpus.hangs.playing import plays_of
from benchmarks.corpus.healthy import playing
from benchmarks.corpus.healthy.cases import HEALTHY

HANG_TIMEOUT = 3
WINDOW = 30  # under the default `timeout`, so that patient callers lose no call
PLAYS = plays_of(CASES.values())


def each_play(condition):
    return pytest.mark.parametrize("play", list(filter(condition, PLAYS)), ids=lambda play: play.name)


def selected(request, parameter):
    """The parameter's values in the tests that will run, so that `-k` plays only those."""
    specs = [getattr(item, "callspec", None) for item in request.session.items if item.path == request.path]
    return {spec.params.get(parameter) for spec in specs if spec}


@pytest.fixture(scope="module")
def run(request):
    plays = [play for play in PLAYS if play in selected(request, "play")]
    return asyncio.run(servers.under_supervisor(plays, HANG_TIMEOUT, WINDOW, gap=0.7, await_incidents=True))


@pytest.fixture(scope="module")
def records(request):
    cases = [case for name, case in HEALTHY.items() if name in selected(request, "name")]
    sides = playing.usual_servers, playing.supervisor(HANG_TIMEOUT)
    return asyncio.run(playing.play(cases, HANG_TIMEOUT, *sides))


def replacements(run, play):
    reasons = ("stalled", "stranded", "unresponsive", "crashed")
    return [one for one in run.incidents if one["app"] == play.name and one["reason"] in reasons]


def names_the_line(sentences, case):
    place = rf"\w+\.py:\d+ {case.stands_in}" + f", on {case.waits_on}" * bool(case.waits_on)
    return any(re.search(place, sentence) for sentence in sentences)


def test_the_corpus_is_broad():
    assert {play.row for play in PLAYS} == {*Row, None}
    assert len(HEALTHY) >= 15


@each_play(lambda play: play.is_curable)
def test_a_hang_gets_a_fresh_worker_and_one_incident_with_the_apps_line(run, play):
    outcome = run.outcomes[play]
    assert outcome.recovery < math.inf, outcome.problems
    (incident,) = replacements(run, play)
    assert incident["pid"] == outcome.first_pid
    assert names_the_line([incident["summary"]], play.case), incident["summary"]
    assert all(outcome.bystanders)
    if outcome.recovery > 3 * HANG_TIMEOUT and play.row is Row.OTHER and incident["reason"] == "stalled":
        assert names_the_line(outcome.problems, play.case), outcome.problems


@each_play(lambda play: play.row is Row.NO_CURE)
def test_an_outside_lock_that_the_only_worker_holds_is_reported(run, play):
    assert names_the_line(run.outcomes[play].problems, play.case), run.outcomes[play].problems


@each_play(lambda play: not play.row)
def test_what_only_looks_like_a_hang_keeps_its_worker(run, play):
    outcome = run.outcomes[play]
    assert (outcome.last_pid, replacements(run, play)) == (outcome.first_pid, [])
    if play.case.outside:
        assert names_the_line(outcome.problems, play.case), outcome.problems
    elif play.patient:
        assert {reply.pid for reply in outcome.replies} == {outcome.first_pid}
        assert len(outcome.start_ups) == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_app_behaves_as_under_its_usual_server(records, name):
    usual, ours = records[name]
    assert playing.flaws(HEALTHY[name], usual) == []
    assert playing.differences(HEALTHY[name], usual, ours) == []
