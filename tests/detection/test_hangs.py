"""The usual kinds of hang: the verdict, the evidence, and what becomes of the calls."""

import json
import os
import shutil
import signal

import pytest

from harness import ROOT, alive, background, eventually, failure

QUICK = "hang_timeout = 1\n"


@pytest.mark.parametrize(
    ("handler", "request_", "place"),
    [
        ("block", "never", "wait_at"),
        ("hold_gil", None, "hold_gil"),
        ("hold_gil_in_thread", None, "hold_gil_in_thread"),
        ("deadlock", None, "deadlock"),
        ("deadlock", 150, "deadlock"),
    ],
)
def test_a_silent_worker_is_replaced_and_says_where_it_hung(pair, handler, request_, place):
    s = pair(QUICK)
    old = s.app("one")["pid"]
    hung = background(s.call, "one", handler, request_)
    eventually(lambda: s.app("one")["silent_seconds"] or hung.done())
    assert s.call("one", "pid") != old
    error = hung.exception()
    assert (error.reason, error.code, error.retryable) == ("worker_lost", "ABORTED", False)
    incident = s.incident("one")
    assert (incident["reason"], incident["pid"]) == ("unresponsive", old)
    assert incident["summary"].endswith(place)
    assert [(call["handler"], call["state"]) for call in incident["calls"]] == [(handler, "running")]
    assert "tasks" in incident["missing"][0]
    assert s.metric("supervisor_restarts_total", app="one", reason="unresponsive") == 1
    assert not alive(old)


@pytest.mark.long
def test_calls_sent_to_a_stopped_worker_go_to_its_replacement(pair):
    s = pair(QUICK)
    old = s.app("one")["pid"]
    os.kill(old, signal.SIGSTOP)
    calls = [background(s.call, "one", "record", "ran") for _ in range(20)]
    (new,) = {call.result() for call in calls}
    assert new != old
    assert s.notes("ran") == [str(new)] * 20
    assert s.incident("one")["reason"] == "unresponsive"


def test_calls_behind_strands_are_saved_and_a_long_call_survives(pair):
    s = pair(QUICK)
    old = s.app("one")["pid"]
    long = background(s.call, "one", "wait", "gate")
    s.noted("gate")
    s.strand()
    awaiting = background(s.call, "one", "offload_record", "awaiting")
    eventually(lambda: s.metric("supervisor_offload_queued", app="one") or s.app("one")["restarts"])
    new = s.call("one", "plain_record", "queued")
    assert new != old
    assert s.incident("one")["calls"][1]["labels"] == {"tenant": "acme"}
    s.open_gate("gate")
    assert (long.result(), awaiting.result()) == (old, new)
    assert s.notes("queued") == s.notes("awaiting") == [str(new)]
    eventually(lambda: not alive(old))


@pytest.mark.parametrize(
    ("how", "summary"), [("exit", "exited with code 7"), ("segfault", "SIGSEGV in sample.py:")]
)
def test_a_crash(pair, how, summary):
    s = pair()
    old = s.app("one")["pid"]
    said = s.call("one", "say", "a long traceback " * 300 + "last words")
    assert s.http.post("/one/crash", json=how).status_code == 502
    assert s.call("one", "pid") != old
    incident = s.incident("one")
    assert (incident["reason"], summary in incident["summary"]) == ("crashed", True)
    assert any(said in line and "last words" in line for line in incident["log"])
    assert s.notes("crash") == [str(old)]
    eventually(lambda: f"incident (crashed): {incident['summary']}" in s.log())


@pytest.mark.long
def test_only_an_idempotent_call_runs_again_and_only_once(pair):
    s = pair()
    old = s.app("one")["pid"]
    plain, again = (background(s.call, "one", handler, handler) for handler in ("wait", "wait_again"))
    stream = s.stream("one", "one_then_wait", "stream")
    next(stream)
    for name in ("wait", "wait_again", "stream"):
        s.noted(name)
    os.kill(old, signal.SIGKILL)
    s.open_gate("wait_again")
    assert again.result() != old
    assert (plain.exception().reason, plain.exception().retryable) == ("worker_lost", False)
    assert failure(next, stream).reason == "worker_lost"
    assert (len(s.notes("wait")), len(s.notes("stream")), len(s.notes("wait_again"))) == (1, 1, 2)
    error = failure(s.call, "one", "crash_again")
    assert (error.reason, error.retryable, len(s.notes("crash"))) == ("worker_lost", True, 2)


@pytest.mark.long
def test_a_strand_keeps_its_key_until_it_returns(pair):
    s = pair()
    s.strand(1, key="k")
    retry = background(s.call, "one", "record", "retry", key="k")
    eventually(lambda: s.app("one")["calls_waiting"] == 1)
    s.open_gate("stuck")
    assert retry.result() == s.app("one")["pid"]
    assert s.app("one")["restarts"] == 0


def test_the_reports_of_releases_0_1_and_0_2_open_whole(serve):
    s = serve('[apps.one]\napp = "sample:app"', start=False)
    shutil.copytree(ROOT / "tests/stored/format-1", s.folder / ".supervisor/incidents")
    s.start()
    for app in ("geocoder", "store"):
        (stored,) = (ROOT / "tests/stored/format-1" / app).glob("*.json")
        (shown,) = s.json("incidents", app)
        assert shown.items() >= json.loads(stored.read_text()).items()
        assert shown["summary"] in s.cli("incidents", "--id", stored.stem).stdout
    assert "stranded in geocoder.py" in s.cli("incidents").stdout


@pytest.mark.long
def test_stacks_are_harmless(pair):
    s = pair()
    calls = [background(s.call, "one", handler, "gate") for handler in ("wait", "wait", "plain_wait")]
    s.noted("gate", 3)
    view = s.json("stacks", "one")
    waiting = {
        stack["kind"]: stack["count"] for stack in view["stacks"] if "wait_at" in json.dumps(stack["frames"])
    }
    assert waiting == {"task": 2, "thread": 1}
    calls.append(background(s.call, "one", "block", "gate"))
    s.noted("gate", 4)
    assert "not answering" in s.cli("stacks", "one").stdout
    s.open_gate("gate")
    assert {call.result() for call in calls} == {view["pid"]}
