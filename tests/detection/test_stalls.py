"""A stall inside a worker is cured, and nothing else is taken for one."""

import pytest

from harness import alive, background, eventually
from stalled_apps import kept_its_worker, make_known_as_quick, pids, traffic


def test_calls_that_queue_behind_a_stall_are_saved_though_no_new_call_comes(stalling):
    s = stalling("threads = 2")
    make_known_as_quick(s, "plain")
    ran = len(s.notes("running"))
    old = s.call("one", "poison")
    for _ in range(2):
        background(s.call, "one", "plain")
    s.noted("running", ran + 2)
    queued = [background(s.call, "one", "plain") for _ in range(6)]
    assert {call.result() for call in queued} == {s.replaced("one", old)["pid"]}


@pytest.mark.long
def test_slow_calls_are_not_stalls(stalling):
    s = stalling()
    pid = s.app("one")["pid"]
    with traffic(s, "on_loop", 30) as quick, traffic(s, "plain", 30, every=0.5, seconds=2) as always_slow:
        assert s.call("one", "on_loop", 3) == pid
        eventually(lambda: len(always_slow) > 6)
    assert set(quick) == {pid}
    kept_its_worker(s, pid)


def test_a_hang_that_polls_is_cured_when_its_callers_give_up(stalling):
    s = stalling()
    make_known_as_quick(s, "/polling")
    old = s.call("one", "poison")
    with traffic(s, "/polling", 0.6):
        s.replaced("one", old)
    assert "polling, on a sleep" in s.incident("one")["summary"]


@pytest.mark.long
def test_an_exclusive_app_gets_no_trial_but_its_stall_is_shown(stalling):
    s = stalling("exclusive = true")
    pid = s.call("one", "poison")
    with traffic(s, "on_loop", 20):
        eventually(lambda: "calls to on_loop have stopped finishing" in s.app("one")["problem"])
    assert (pids(s), len(s.notes("imports"))) == ([pid], 1)


@pytest.mark.long
@pytest.mark.parametrize("settings", ["", "workers = 2", "exclusive = true"])
def test_a_worker_that_fails_its_health_check_is_replaced(stalling, settings):
    s = stalling('health = "/healthz"\nhealth_interval = 0.2\n' + settings)
    eventually(lambda: s.app("one")["uptime_seconds"] > 0.5)
    old = s.call("one", "poison")
    incident = s.incident("one")
    assert (incident["reason"], incident["pid"]) == ("unhealthy", old)
    assert "/healthz, answered 500" in incident["summary"]
    eventually(lambda: s.app("one")["restarts"] == 1 and not alive(old))
    assert s.app("one")["calls_total"] == 1


@pytest.mark.long
def test_health_must_name_something_that_the_app_has(stalling):
    assert "`health` names nope" in stalling('health = "nope"').app("one")["start_error"]
