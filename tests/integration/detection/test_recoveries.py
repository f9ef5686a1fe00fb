"""Hangs that take longer to play out, and what must not be taken for one."""

import contextlib
import json
import os
import signal
import time

import psutil
import pytest

from harness import APPS, alive, background, eventually, failure

QUICK = "hang_timeout = 1\n"


def stays(s, seconds):
    """For that much of the worker's life, and with no incident."""
    pid, until = s.app("one")["pid"], s.app("one")["uptime_seconds"] + seconds
    eventually(lambda: (app := s.app("one"))["pid"] != pid or app["uptime_seconds"] > until)
    assert (s.app("one")["restarts"], s.incidents()) == (0, [])


def test_an_answer_that_could_not_leave_is_still_delivered(pair):
    s = pair("hang_timeout = 3")
    old = s.app("one")["pid"]
    os.kill(old, signal.SIGSTOP)  # so that these three are read together
    calls = [s.begin("one", *call) for call in (("record", "a"), ("crash", None), ("record", "b"))]
    eventually(lambda: s.app("one")["calls_in_flight"] == 3)
    os.kill(old, signal.SIGCONT)
    assert [calls[0].result().payload.decode()] == s.notes("a")
    assert calls[1].code().name == "ABORTED"
    assert [calls[2].result().payload.decode()] == s.notes("b")


def test_five_staggered_hangs_cause_one_restart(pair):
    s = pair(QUICK + "pools = { driver = 5 }")
    old = s.app("one")["pid"]
    s.strand(5)
    assert s.call("one", "plain_record", "next") != old
    eventually(lambda: not alive(old) and s.app("one")["uptime_seconds"] > 2)
    assert (s.app("one")["restarts"], len(s.incidents())) == (1, 1)


def test_a_busy_silent_worker_may_finish_while_new_calls_go_elsewhere(pair):
    s = pair("hang_timeout = 2")
    old = s.app("one")["pid"]
    busy = background(s.call, "one", "spin", "gate")
    eventually(lambda: s.app("one")["silent_seconds"])
    assert s.call("one", "pid") != old
    s.open_gate("gate")
    assert busy.result() == old
    eventually(lambda: not alive(old))
    assert s.incident("one")["reason"] == "unresponsive"


@pytest.mark.parametrize(("timeout", "reason"), [(1.5, "deadline_exceeded"), (100, "worker_lost")])
def test_a_busy_silent_worker_is_killed_once_unwanted_or_out_of_time(pair, timeout, reason):
    s = pair("hang_timeout = 0.7")
    assert failure(s.call, "one", "spin", "never", timeout=timeout).reason == reason
    assert s.incident("one")["summary"].endswith(("spin", "path"))  # the two functions of its loop


@pytest.mark.parametrize(
    ("how", "pool", "width"),
    [
        ("pool", "driver", 2),
        ("default", "default", 3),
        ("to_thread", "default", 3),
        ("executor", "library", 2),
        ("submit", "library", 2),
    ],
)
def test_a_pool_full_of_strands_gets_its_worker_replaced(pair, how, pool, width):
    s = pair(QUICK + "threads = 3")
    old = s.app("one")["pid"]
    request = {"how": how, "gate": "stuck"}
    s.strand(width, handler="offload", request=request)
    assert s.metric("supervisor_offload_stranded_threads", app="one", pool=pool) == width
    assert failure(s.call, "one", "offload", request, timeout=0.3).reason == "deadline_exceeded"
    assert s.replaced("one", old)["last_restart"]["reason"] == "stranded"
    incident = s.incident("one")
    assert incident["summary"].startswith(
        f"{width} of {width} threads in pool {pool} are stranded in scratch.py:"
    )
    assert sum(stack["count"] for stack in incident["stacks"] if stack["stranded"]) == width
    assert any("wait_at is stranded" in line for line in incident["log"])
    assert s.notes("stuck") == [str(old)] * width
    eventually(lambda: s.metric("supervisor_offload_stranded_threads", app="one", pool=pool) == 0)


def test_a_full_pool_that_nobody_wants_is_left_alone(pair):
    s = pair("hang_timeout = 0.7")
    s.strand()
    stays(s, 2)


def test_strands_that_fill_max_offloads(pair):
    s = pair(QUICK + "max_offloads = 2\npools = { driver = 4 }")
    old = s.app("one")["pid"]
    s.strand()
    error = failure(s.call, "one", "plain_record", "refused")
    assert (error.reason, error.retryable, s.notes("refused")) == ("resource_exhausted", True, [])
    assert s.replaced("one", old)["last_restart"]["reason"] == "stranded"


def test_one_old_strand_or_one_call_that_ignores_cancellation(pair):
    s = pair("strand_timeout = 0.5")
    old = s.app("one")["pid"]
    assert s.call("one", "give_up", "stuck") == "gave up"
    new = s.replaced("one", old)["pid"]
    assert s.incident("one")["summary"].startswith("1 of 2 threads in pool driver is stranded")
    failure(s.call, "one", "ignore_cancellation", timeout=0.3)
    s.replaced("one", new)
    eventually(lambda: not alive(new))
    assert "1 cancelled call is still running in sample.py" in s.incident("one")["summary"]


def test_a_replacement_that_cannot_start_costs_no_worker_that_partly_works(pair):
    s = pair('strand_timeout = 0.3\nmax_backoff = 0.1\nenv = { NAME = "one" }')
    old = s.app("one")["pid"]
    (s.folder / "one.broken").touch()
    with s.load("one"):
        s.call("one", "give_up", "stuck")
        s.noted("failed", 3)
    assert s.app("one")["state"] in ("degraded", "replacing")
    (s.folder / "one.broken").unlink()
    assert s.replaced("one", old)["restarts"] == 1


def test_a_call_that_ran_is_never_told_that_it_did_not(pair):
    s = pair('env = { NAME = "one" }')
    (s.folder / "one.broken").touch()
    assert failure(s.call, "one", "crash_again").reason == "worker_lost"


def test_calls_with_one_key_take_turns_across_workers(pair):
    s = pair()
    first = background(s.call, "one", "wait", "gate", key="k")
    s.noted("gate")
    new = s.restart("one")["pid"]
    second = background(lambda: s.http.post("/one/record", json="second", headers={"Call-Key": "k"}).json())
    eventually(lambda: s.app("one")["calls_waiting"] == 1)
    assert failure(s.call, "one", "record", "third", key="k", timeout=0.2).reason == "deadline_exceeded"
    assert s.call("one", "pid", key="another") == new
    assert s.notes("second") == s.notes("third") == []
    s.open_gate("gate")
    assert (first.result() != new, second.result()) == (True, new)


def test_a_strand_that_keeps_a_retry_waiting_loses_its_worker(pair):
    s = pair(QUICK)
    old = s.app("one")["pid"]
    s.strand(1, key="k")
    assert s.call("one", "pid", key="k") != old
    assert not alive(old)
    assert s.incident("one")["reason"] == "stranded"


def test_memory_of_a_worker(pair):
    s = pair('max_memory = "80MiB"\npreload = ["numpy"]')
    old = s.call("one", "grow", 40)
    stays(s, 1.5)
    background(s.call, "one", "grow", 80)
    assert s.replaced("one", old)["last_restart"]["reason"] == "memory"
    assert "past max_memory of 80 MiB" in s.incident("one")["summary"]


def test_memory_of_a_workers_children(pair):
    s = pair('max_memory = "80MiB"', app="forking")
    child = s.call("one", "greedy_child", 150)
    assert s.incident("one")["reason"] == "memory"
    eventually(lambda: not alive(child))


def test_past_the_servers_memory_the_largest_worker_goes(pair):
    s = pair(server='max_memory = "400MiB"')
    s.call("other", "grow", 60)
    background(s.call, "one", "grow", 350)
    assert "this worker is the largest" in s.incident("one")["summary"]


def test_slow_is_not_hung(pair):
    s = pair(QUICK + "strand_timeout = 1\nthreads = 4")
    long = [
        background(s.call, "one", handler, "gate")
        for handler in ("wait", "plain_wait", "plain_wait", "plain_wait")
    ]
    busy = [background(s.call, "one", "spin_in_thread", 2.5) for _ in range(4)]
    s.call("one", "in_background", "gate")
    while not all(call.done() for call in busy):
        assert failure(s.call, "one", "forever", timeout=0.1).reason == "deadline_exceeded"
    s.open_gate("gate")
    assert len({call.result() for call in long + busy}) == 1
    stays(s, 0)


def test_an_import_longer_than_hang_timeout_is_not_a_hang(serve):
    s = serve('[apps.one]\napp = "sample:app"\nhang_timeout = 0.5', start=False)
    (s.folder / "sample.slow").touch()
    s.start(wait=False)
    (pid,) = s.noted("import")
    assert failure(s.call, "one", "pid", timeout=1.5).reason == "deadline_exceeded"
    s.open_gate("import")
    assert s.call("one", "pid") == int(pid)


def test_freezing_and_thawing_the_whole_tree_restarts_nothing(pair):
    s = pair(QUICK)
    call = background(s.call, "one", "wait", "gate")
    s.noted("gate")
    parent = psutil.Process(s.process.pid)
    tree = [parent, *parent.children(recursive=True)]
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):  # a spare's fork passes through a brief process
            process.suspend()
    time.sleep(3)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    stays(s, 1.5)
    s.open_gate("gate")
    assert call.result()


def test_a_jump_of_the_wall_clock_restarts_nothing(pair):
    s = pair(QUICK, env={"PYTHONPATH": str(APPS / "jumping_clock")})
    call = background(s.call, "one", "wait", "gate")
    s.noted("gate")
    s.open_gate("jump")
    stays(s, 1.5)
    s.open_gate("gate")
    assert call.result()


def test_incidents_are_private_capped_and_outlive_the_supervisor(serve):
    apps = '[apps.one]\napp = "sample:app"'
    s = serve(apps, server='max_incidents = 3\nlog_format = "json"')
    for _ in range(5):
        failure(s.call, "one", "crash")
    incidents = eventually(lambda: (found := s.incidents())[0]["pid"] == int(s.notes("crash")[-1]) and found)
    files = list((s.folder / ".supervisor/incidents/one").iterdir())
    assert len(incidents) == len(files) == 3
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    s.stop()
    records = [json.loads(line) for line in s.log().splitlines()]
    assert [record["incident"] for record in records if "incident" in record][:1:-1] == incidents
    again = serve(apps, folder=s.folder)
    assert again.json("incidents") == incidents
    files[0].write_text("{ torn")
    assert sum("can't be read" in incident["summary"] for incident in again.json("incidents")) == 1
