"""Several workers for one app, ranges of them, and recycling."""

import contextlib
import os
import signal

from harness import alive, background, eventually, failure

NAMED = 'env = { NAME = "one" }\n'


def serving(s):
    return [worker["pid"] for worker in s.app("one")["workers"] if worker["state"] == "serving"]


def all_serving(s, count):
    return eventually(lambda: len(found := serving(s)) == count and found)


def test_each_call_goes_to_the_least_loaded_worker(pair):
    s = pair("workers = 3")
    pids = all_serving(s, 3)
    assert s.app("one")["pid"] == pids[0]
    calls = [background(s.call, "one", "wait", "gate") for _ in range(2)]
    (free,) = set(pids) - set(map(int, s.noted("gate", 2)))
    assert {s.call("one", "pid") for _ in range(10)} == {free}
    views = s.json("stacks", "one")["workers"]
    assert [view["pid"] for view in views] == pids
    assert [bool(view["calls"]) for view in views] == [pid != free for pid in pids]
    assert s.metric("supervisor_workers", app="one", state="serving") == 3
    assert s.metric("supervisor_offload_threads", app="one", pool="default") == 24
    s.open_gate("gate")
    assert {call.result() for call in calls} == set(pids) - {free}


def test_a_blocked_worker_is_passed_over_and_gives_its_calls_back(pair):
    s = pair('workers = 2\nhang_timeout = "1h"')
    stopped, well = all_serving(s, 2)
    os.kill(stopped, signal.SIGSTOP)
    calls = [background(s.call, "one", "record", "ran") for _ in range(10)]
    assert {call.result() for call in calls} == {well}
    os.kill(stopped, signal.SIGCONT)
    eventually(lambda: s.call("one", "pid") == stopped)
    assert s.notes("ran") == [str(well)] * 10


def test_only_the_worker_at_fault_is_replaced(pair):
    s = pair("workers = 3\nhang_timeout = 1")
    before = set(all_serving(s, 3))
    assert failure(s.call, "one", "block", "never").reason == "worker_lost"
    assert failure(s.call, "one", "crash").reason == "worker_lost"
    lost = {int(pid) for pid in s.notes("never") + s.notes("crash")}
    eventually(lambda: s.app("one")["restarts"] == 2)
    assert before - lost <= set(all_serving(s, 3))
    eventually(lambda: {incident["pid"] for incident in s.incidents()} == lost)


def test_a_key_holds_across_workers(pair):
    s = pair("workers = 2")
    all_serving(s, 2)
    first = background(s.call, "one", "wait", "gate", key="k")
    s.noted("gate")
    error = failure(s.call, "one", "record", "second", key="k", timeout=0.3)
    assert ("to wait holds" in error.message, s.notes("second")) == (True, [])
    s.open_gate("gate")
    assert first.result()


def test_a_restart_proves_one_worker_and_then_replaces_all(pair):
    s = pair(NAMED + "workers = 3")
    before = all_serving(s, 3)
    with s.load("one", same_pid=False, callers=4):
        (s.folder / "one.broken").touch()
        assert s.cli("restart", "one").returncode == 1
        assert (len(s.notes("failed")), serving(s)) == (1, before)
        (s.folder / "one.broken").unlink()
        s.restart("one")
        assert len(set(serving(s)) - set(before)) == 3
    eventually(lambda: not any(map(alive, before)))


def test_a_range_grows_when_calls_wait_for_threads_or_cpu_and_then_shrinks(serve):
    apps = "".join(
        f'[apps.{name}]\napp = "stalling:app"\nworkers = "1-2"\nthreads = 1\n' for name in ("one", "out")
    )
    s = serve(apps + '[apps.cpu]\napp = "sample:app"\nworkers = "1-2"')
    first = s.app("one")["pid"]
    s.call("out", "plain")
    s.call("out", "poison")
    for handler in ("plain", "on_loop") * 4:
        background(s.call, "out", handler)
    with contextlib.ExitStack() as stack:
        stack.enter_context(s.load("one", "plain", 0.05, callers=4))
        stack.enter_context(s.load("cpu", "spin_in_thread", 0.05, callers=4))
        eventually(lambda: len(serving(s)) == len(s.app("cpu")["workers"]) == 2)
    assert "out: going from" not in s.log()  # its calls wait on a dependency
    with s.load("one", "unaffected", 0, callers=1, pause=0.1):
        eventually(lambda: [worker["pid"] for worker in s.app("one")["workers"]] == [first])
    assert s.app("one")["restarts"] == 0


def test_recycling_by_age_cuts_no_call(pair):
    s = pair("recycle_after = 0.5")
    call = background(s.call, "one", "wait", "gate")
    (old,) = s.noted("gate")
    with s.load("one", same_pid=False):
        eventually(lambda: s.metric("supervisor_restarts_total", app="one", reason="recycled") >= 3)
    s.open_gate("gate")
    assert (call.result(), s.incidents()) == (int(old), [])


def test_recycling_by_memory(pair):
    s = pair('recycle_memory = "60MiB"')
    old = s.call("one", "grow", 80)
    restart = s.replaced("one", old)["last_restart"]
    assert (restart["reason"], "past recycle_memory" in restart["summary"]) == ("recycled", True)


def test_cpu_seconds_outlive_a_worker(pair):
    s = pair()
    while s.app("one")["cpu_seconds"] < 0.5:
        s.call("one", "spin_in_thread", 0.2)
    old = s.app("one")["pid"]
    s.restart("one")
    eventually(lambda: not alive(old) and not s.app("one")["draining_pids"])
    assert s.metric("supervisor_cpu_seconds_total", app="one") >= 0.5
