"""Judging by progress: stalls, trials, outages, health checks, and the caps that stuck calls fill."""

import itertools
from collections import Counter

import pytest
from websockets.sync.client import connect

from harness import alive, background, eventually, failure
from stalled_apps import ask, kept_its_worker, pids, traffic

MANY_ROUTES = 'env = { ROUTES = "150" }\n'
SEVERAL_ALLOWED = 'workers = "1-2"\n'


@pytest.mark.parametrize("wait", [0.6, 20], ids=["callers give up", "callers wait"])
@pytest.mark.parametrize(
    ("how", "place"), [("on_loop", "on_loop"), ("plain", "query"), ("route", "query"), ("download", "query")]
)
def test_a_stall_inside_the_process_is_cured_and_its_line_named(stalling, how, place, wait):
    s = stalling("threads = 40")
    healthy = background(s.call, "one", "unaffected", 4)
    with traffic(s, how, wait) as answers:
        eventually(lambda: len(answers) > 3)
        old = s.call("one", "poison")
        new = s.replaced("one", old)
        eventually(lambda: answers[-3:] == [new["pid"]] * 3)
    incident = s.incident("one")
    assert (incident["reason"], incident["pid"], new["restarts"]) == ("stalled", old, 1)
    assert {"route": "GET /orders/{number}", "download": "GET /export"}.get(how, how) in incident["summary"]
    assert "stalling.py:" in incident["summary"] and place in incident["summary"]
    assert healthy.result() == old
    assert len(s.notes("imports")) == 2  # the trial became the replacement
    if wait < 1:
        eventually(lambda: not alive(old))


def stall_with_two_calls(s):
    """Returns the stalled worker's pid."""
    s.call("one", "on_loop")
    old = s.call("one", "poison")
    assert [ask(s, "on_loop", 0.6) for _ in range(2)] == ["deadline_exceeded"] * 2
    eventually(lambda: "stopped finishing" in s.log())
    return old


def test_rare_calls_lose_no_more_than_three(stalling):
    s = stalling()
    old = stall_with_two_calls(s)
    answers = [ask(s, "on_loop", 20)]
    while s.app("one")["pid"] == old:
        answers.append(ask(s, "on_loop", 1))
        eventually(lambda: not s.app("one")["calls_in_flight"])
    assert answers[0] == s.app("one")["pid"]
    assert answers.count("deadline_exceeded") == 1


@pytest.mark.parametrize("wait", [0.6, 30], ids=["callers give up", "callers wait"])
@pytest.mark.parametrize("how", ["on_loop", "plain", "route"])
def test_an_outage_and_its_return_cost_no_worker(stalling, how, wait):
    s = stalling("max_calls = 12")
    pid = s.app("one")["pid"]
    with traffic(s, how, wait) as answers:
        eventually(lambda: len(answers) > 3)
        (s.folder / "outage").touch()
        before = len(s.notes("running"))
        problem = eventually(lambda: "no better" in (text := s.app("one")["problem"]) and text)
        assert "stalling.py:" in problem
        until = s.app("one")["uptime_seconds"] + 2
        eventually(lambda: len(pids(s)) > 3 or s.app("one")["uptime_seconds"] > until)
        assert len(pids(s)) <= 3
        assert len(s.notes("running")) - before <= 12 + 2 * len(s.notes("imports"))
        (s.folder / "outage").unlink()
        eventually(lambda: answers[-5:] == [pid] * 5)
        kept_its_worker(s, pid)


def test_a_stop_ends_the_record_of_a_trial(stalling):
    s = stalling()
    old = stall_with_two_calls(s)
    assert ask(s, "on_loop", 20) != old
    assert s.cli("stop", "one", "--force").returncode == 0
    eventually(lambda: s.app("one")["trials"][-1]["ending"])


def test_a_trial_that_is_too_rarely_called_is_let_go_and_one_last_probe_decides(stalling):
    s = stalling()
    old = stall_with_two_calls(s)
    trial = ask(s, "on_loop", 20)
    assert trial != old
    eventually(lambda: not alive(trial) and pids(s) == [old])
    assert ask(s, "on_loop", 0.6) == "deadline_exceeded"
    assert s.replaced("one", old)["last_restart"]["reason"] == "stalled"


@pytest.mark.parametrize("wait", [0.6, 20], ids=["callers give up", "callers wait"])
def test_a_stall_is_cured_though_no_route_gets_two_calls(stalling, wait):
    s = stalling(MANY_ROUTES + SEVERAL_ALLOWED * (wait > 1))
    old = s.call("one", "poison")
    with traffic(s, (f"/thin{number % 150}" for number in itertools.count()), wait) as answers:
        trial = eventually(lambda: next((one for one in answers if isinstance(one, int)), None))
        eventually(lambda: answers.count(trial) > 10)
        assert (s.app("one")["pid"], s.incidents()) == (old, [])  # those answers prove nothing
        with traffic(s, (f"/thin{number % 5}" for number in itertools.count()), wait):
            assert s.replaced("one", old)["pid"] == trial
    summary = s.incident("one")["summary"]
    assert "a group of" in summary and "stalling.py:" in summary and "on_loop" in summary


@pytest.mark.parametrize("wait", [0.6, 30], ids=["callers give up", "callers wait"])
def test_an_outage_of_some_among_many_routes_costs_no_worker(stalling, wait):
    s = stalling(MANY_ROUTES)
    pid = s.app("one")["pid"]
    (s.folder / "outage").touch()
    paths = (f"/{'free' if number % 2 else 'thin'}{number % 80}" for number in itertools.count())
    with traffic(s, paths, wait) as answers:
        said = "no better" if wait < 1 else "nothing yet shows"
        eventually(lambda: "routes (the first was" in (text := s.app("one")["problem"]) and said in text)
        assert len(s.noted("imports", 3)) >= 3 if wait < 1 else len(s.notes("imports")) == 1
        assert {ask(s, f"/free{number}", 30) for number in range(100, 150)} == {pid}
        (s.folder / "outage").unlink()
        eventually(lambda: answers[-20:] == [pid] * 20)
        kept_its_worker(s, pid)


def test_a_pool_filled_by_calls_with_a_declared_timeout_is_not_a_stall(stalling):
    s = stalling("threads = 2")
    pid = s.call("one", "plain_unaffected")
    (s.folder / "outage").touch()
    long = [background(s.call, "one", "declared") for _ in range(2)]
    eventually(lambda: s.metric("supervisor_offload_busy_threads", app="one", pool="default") == 2)
    with traffic(s, "plain_unaffected", 30) as answers:
        eventually(lambda: len(answers) > 25)
        (s.folder / "outage").unlink()
        assert [call.result() for call in long] == [pid, pid]
    kept_its_worker(s, pid)


def test_calls_that_queue_behind_another_routes_outage_cost_no_worker_while_it_is_called(stalling):
    s = stalling("threads = 2")
    old = s.call("one", "plain_unaffected")
    (s.folder / "outage").touch()
    with traffic(s, "plain_unaffected", 0.5) as answers:
        with traffic(s, "plain", 0.5):
            eventually(lambda: sum(bool(trial["ending"]) for trial in s.app("one")["trials"]) > 1)
            assert s.app("one")["pid"] == old
        new = s.replaced("one", old)["pid"]
        eventually(lambda: answers[-1] == new)


def test_a_route_that_no_framework_declares_is_not_hidden_by_one_that_works(serve):
    s = serve('[apps.one]\napp = "stalling:bare"\nhang_timeout = 1\nthreads = 100')
    old = ask(s, "/poison", 10)
    with traffic(s, "/free", 10), traffic(s, (f"/orders/{number}" for number in itertools.count()), 0.6):
        s.replaced("one", old)
    assert s.incident("one")["reason"] == "stalled"


def test_overload_with_callers_who_give_up_is_not_a_stall(stalling):
    s = stalling("threads = 2")
    pid = s.app("one")["pid"]
    with traffic(s, "plain", 0.5, every=0.05, seconds=0.3) as answers:
        eventually(lambda: len(answers) > 80)
    assert Counter(answers)["deadline_exceeded"] > 40
    assert [s.call("one", "plain") for _ in range(5)] == [pid] * 5
    kept_its_worker(s, pid)


def test_stuck_calls_fill_max_calls_but_keep_none_from_the_trial(stalling):
    s = stalling("max_calls = 3")
    ask(s, "route", 10)
    old = s.call("one", "poison")
    with traffic(s, "route", 0.3) as answers:
        new = s.replaced("one", old)["pid"]
        eventually(lambda: answers[-1] == new)
    assert "overloaded" in answers
    assert s.notes("running").count(str(old)) <= 1 + 3 + 2  # the first, the cap, and the probes


def test_strands_that_fill_max_calls_lose_their_worker_when_another_route_is_refused(stalling):
    s = stalling("max_calls = 2")
    old = s.call("one", "poison")
    assert [ask(s, "plain", 0.5) for _ in range(2)] == ["deadline_exceeded"] * 2
    assert failure(s.call, "one", "unaffected").reason == "overloaded"
    assert s.replaced("one", old)["last_restart"]["reason"] == "stranded"


def test_with_several_workers_the_others_are_the_trial(stalling):
    s = stalling("workers = 2")
    both = eventually(lambda: len(found := pids(s)) == 2 and found)
    old = s.call("one", "poison")
    with traffic(s, "plain", 20):  # a kept HTTP connection would stay with the healthy worker
        incident = s.incident("one")
        eventually(lambda: s.app("one")["restarts"])
    assert (incident["reason"], incident["pid"]) == ("stalled", old)
    assert set(both) - {old} < set(pids(s))
    assert len(s.notes("imports")) == 3


def test_background_tasks_take_no_room_from_requests(stalling):
    s = stalling("max_calls = 2")
    assert {s.http.post("/one/signup").status_code for _ in range(1100)} == {200}


def test_a_websocket_whose_client_has_gone_is_cancelled_after_the_timeout(stalling):
    s = stalling("timeout = 0.5")
    with connect(f"ws://{s.listeners['http']}/one/events", proxy=None):
        until = s.app("one")["uptime_seconds"] + 1
        eventually(lambda: s.app("one")["uptime_seconds"] > until)
        assert s.app("one")["calls_in_flight"] == 1
    eventually(lambda: s.metric("supervisor_calls_total", app="one", code="cancelled") == 1)


HEALTH = 'health = "/healthz"\nhealth_interval = 0.2\n'


def test_a_health_check_that_fails_everywhere_costs_no_worker(stalling):
    s = stalling(HEALTH)
    pid = s.app("one")["pid"]
    (s.folder / "outage").touch()
    eventually(lambda: "no better" in s.app("one")["problem"])
    s.noted("imports", 3)
    (s.folder / "outage").unlink()
    kept_its_worker(s, pid)


def test_a_release_that_fails_its_health_check_is_not_switched_to(stalling):
    s = stalling(HEALTH)
    s.write(f'[apps.one]\napp = "stalling:app"\nhang_timeout = 1\n{HEALTH}env = {{ BROKEN = "yes" }}')
    with s.load("one", "unaffected", 0):
        result = s.cli("restart", "one")
    assert (result.returncode, "/healthz, answered 500" in result.stderr) == (1, True)
