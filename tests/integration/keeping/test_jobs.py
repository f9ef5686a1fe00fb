"""Jobs, as an operator meets them. The logic of time is in tests/keeping, on a given clock."""

import json
import time
from datetime import datetime

import pytest

from harness import alive, eventually

SELDOM = "0 0 29 2 *"


def job(name="report", schedule=SELDOM, settings=""):
    return (
        f'[apps.{name}]\ncommand = ["python", "errand.py", "{name}"]\nschedule = "{schedule}"\n{settings}\n'
    )


def start(s, name="report"):
    """Run the job now, and return the run's pid."""
    before = len(s.notes(name))
    result = s.cli("start", name)
    assert result.returncode == 0, result.stderr
    return json.loads(s.noted(name, before + 1)[-1])["pid"]


def finish(s, code=0, name="report"):
    (draft := s.folder / "code").write_text(str(code))
    draft.replace(s.folder / f"{name}-{len(s.notes(name))}.gate")
    return ended(s, name)


def ended(s, name="report"):
    return eventually(lambda: (app := s.app(name))["job"]["last_result"] != "running" and app)


def lose_front(s):
    s.may_log_front_stacks, before = True, s.log().count("(front): incident")
    s.front.kill()
    eventually(lambda: s.log().count("(front): incident") > before)
    s.incident("(front)")


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def test_a_failure_is_an_incident_and_a_problem_until_a_run_succeeds(serve):
    s = serve(job(settings='timezone = "Asia/Tokyo"'))
    app = s.app("report")
    assert (app["kind"], app["problem"], s.notes("report")) == ("job", "", [])
    assert "-02-28T15:00:00" in app["job"]["next_run"]
    assert s.probes.get("/readyz").status_code == s.probes.get("/startupz").status_code == 200

    pid = start(s)
    assert s.app("report")["job"]["last_result"] == "running"
    again = s.cli("start", "report")
    assert (again.returncode, "runs never overlap" in again.stderr) == (1, True)
    failed = finish(s, 3)
    assert "exited with code 3" in failed["problem"] and failed["problem_since"]
    incident = s.incident("report")
    assert (incident["reason"], incident["pid"]) == ("job_failed", pid)
    assert "run 1 of report is at work" in "".join(incident["log"])
    assert "exited with code 3" in s.cli("status").stdout
    assert not s.metric("supervisor_job_last_success_timestamp_seconds", app="report")

    s.upgrade()
    start(s)
    assert s.app("report")["problem_since"] == failed["problem_since"]
    app = finish(s)
    assert (app["problem"], app["job"]["last_result"]) == ("", "succeeded")
    success = s.metric("supervisor_job_last_success_timestamp_seconds", app="report")
    assert success == pytest.approx(seconds(app["job"]["last_success"]), abs=1)
    assert "run 2 of report is at work" in s.cli("logs", "report").stdout
    assert (len(s.incidents("report")), len(s.notes("report"))) == (1, 2)

    s.stop()
    assert s.start().app("report")["job"] == app["job"]


def test_a_run_that_passes_its_timeout_or_cannot_start_has_failed(serve):
    missing = f'[apps.missing]\ncommand = ["no-such-program"]\nschedule = "{SELDOM}"\n'
    s = serve(job(settings="timeout = 2") + missing)
    pid = start(s)
    assert "timeout" in ended(s)["problem"]
    assert not alive(pid)
    assert s.incident("report")["reason"] == "job_failed"
    refused = s.cli("start", "missing")
    assert refused.returncode == 1 and "could not start" in refused.stderr
    assert "no-such-program" in s.incident("missing")["summary"]
    assert ended(s, "missing")["problem"]


def test_a_run_finishes_through_a_reload_a_restart_and_upgrades(serve):
    s = serve(job(settings="drain_timeout = 0.1"))
    pid = start(s)
    s.write(
        job(schedule="0 12 29 2 *", settings='drain_timeout = 0.1\ntimezone = "UTC"\nenv = { SIZE = "2" }')
    )
    assert s.cli("reload").returncode == 0
    assert "-02-29T12:00:00" in s.app("report")["job"]["next_run"]
    assert s.cli("restart", "report").returncode == 0
    s.upgrade()
    s.upgrade()
    assert "runs never overlap" in s.cli("start", "report").stderr
    assert alive(pid)
    assert finish(s)["job"]["last_result"] == "succeeded"
    eventually(lambda: len(s.fronts()) == 1)
    start(s)
    assert [json.loads(note)["env"]["SIZE"] for note in s.notes("report")] == [None, "2"]
    assert s.notes("overlaps") == s.incidents("report") == []


@pytest.mark.parametrize("upgraded", [False, True])
def test_stop_ends_the_run_and_the_schedule(serve, upgraded):
    s = serve(job())
    pid = start(s)
    if upgraded:
        s.upgrade()
    assert s.cli("stop", "report").returncode == 0
    eventually(lambda: not alive(pid))
    app = ended(s)
    assert (app["state"], app["job"]["next_run"], app["job"]["last_success"]) == ("stopped", "", "")
    s.upgrade()
    assert s.app("report")["state"] == "stopped"
    start(s)
    assert s.app("report")["job"]["next_run"]


def test_a_run_that_is_lost_with_its_front_has_failed_and_is_not_run_again(serve):
    s = serve(job())
    pid = start(s)
    lose_front(s)
    assert "front was lost" in ended(s)["problem"]
    assert not alive(pid)
    assert [incident["reason"] for incident in s.incidents("report")] == ["job_failed"]
    assert len(s.notes("report")) == 1
    start(s)
    assert finish(s)["problem"] == ""


def test_one_real_minute_comes_while_fronts_change(serve):
    """One supervisor has two fronts as the minute turns, and another has none that can act."""
    time.sleep(max(0, 61 - time.time() % 60) if time.time() % 60 > 20 else 0)
    minute = (time.time() // 60 + 1) * 60
    apps = job("due", "* * * * *") + job("busy", "* * * * *") + job("stopped", "* * * * *")
    upgraded, frozen = serve(apps + job("changed")), serve(job("due", "* * * * *"))
    start(upgraded, "busy")
    upgraded.cli("stop", "stopped")
    upgraded.upgrade()
    upgraded.write(apps + job("changed", "* * * * *"))
    assert upgraded.cli("reload").returncode == 0
    assert seconds(upgraded.app("due")["job"]["next_run"]) == minute

    time.sleep(minute - 3 - time.time())
    frozen.front.suspend()
    time.sleep(3.5)
    frozen.may_log_front_stacks = True
    frozen.front.kill()

    for s, name in ((upgraded, "due"), (upgraded, "changed"), (frozen, "due")):
        assert minute <= json.loads(s.noted(name)[0])["time"]
        s.open_gate(f"{name}-1")
        eventually(lambda s=s, name=name: s.notes(f"{name}-ends"))
        assert ended(s, name)["job"]["last_result"] == "succeeded"
    finish(upgraded, name="busy")
    lose_front(frozen)
    upgraded.upgrade()
    for s in (upgraded, frozen):
        assert seconds(s.app("due")["job"]["next_run"]) == minute + 60
    assert [len(upgraded.notes(name)) for name in ("due", "changed", "busy", "stopped")] == [1, 1, 1, 0]
    assert len(frozen.notes("due")) == 1
    assert upgraded.log().count("busy: skipped a run") == 1
