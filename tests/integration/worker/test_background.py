"""Work with no caller: `@app.background`, and tasks that a lifespan starts."""

import asyncio
import contextlib
import itertools
import re
import threading
import time

import psutil
import pytest

from app_worker import App, CallEndedError, context
from app_worker.app_parts.failure_streak import FailureStreak
from app_worker.testing import TestClient
from harness import alive, background, eventually

APP = '[apps.one]\napp = "polling:app"\n'


def test_tasks_run_inside_the_lifespan_and_are_told_to_stop():
    events, started = [], threading.Barrier(3)

    @contextlib.asynccontextmanager
    async def lifespan():
        yield "state"
        events.append("lifespan ended")

    app = App(lifespan=lifespan)

    @app.background
    def plain():
        context().heartbeat()
        started.wait()
        with pytest.raises(CallEndedError):
            while True:
                context().heartbeat()
                time.sleep(0.005)
        events.append((context().handler, context().state, context().cancelled))

    @app.background(name="idle")
    async def waits_for_work():
        try:
            await asyncio.to_thread(started.wait)
            await asyncio.Event().wait()
        finally:
            events.append((context().handler, context().state, context().cancelled))

    with TestClient(app, threads=1):
        started.wait(30)
        assert events == []
    assert sorted(events[:2]) == [("idle", "state", True), ("plain", "state", True)]
    assert events[2:] == ["lifespan ended"]


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("plain", [True, False])
def test_one_that_raises_starts_again_later_each_time_and_one_that_returns_does_not(caplog, plain, error):
    app, runs = App(), []

    def run():
        runs.append(time.monotonic())
        if len(runs) < 3:
            raise error

    async def run_async():
        run()

    app.background(name="flaky")(run if plain else run_async)
    with TestClient(app):
        eventually(lambda: len(runs) == 3)
    first, second = (after - before for before, after in itertools.pairwise(runs))
    assert first > 0.09 and second > 0.19
    assert caplog.text.count("background task flaky failed") == 2


def test_one_that_never_looks_is_left_behind_with_a_warning(caplog):
    app, started, gate = App(), threading.Event(), threading.Event()
    app.background(name="deaf")(lambda: (started.set(), gate.wait()))
    with TestClient(app):
        started.wait(30)
    gate.set()
    assert "background task deaf has not stopped" in caplog.text


def test_mistakes_are_named():
    app = App()
    with pytest.raises(TypeError, match="must take no argument"):
        app.background(name="a")(lambda queue: None)
    with pytest.raises(TypeError, match="is a generator"):
        app.background(name="a")(lambda: (yield))
    with pytest.raises(ValueError, match="positive number"):
        app.background(progress_timeout=0)
    app.background(name="a")(lambda: None)
    with pytest.raises(ValueError, match="already has a background task"):
        app.background(name="a")(lambda: None)


def test_a_restart_waits_for_the_old_task_before_it_ends_the_lifespan(serve):
    s = serve(APP)
    old, new = s.app("one")["pid"], s.restart("one")["pid"]
    assert s.noted("polling", 2) == [str(old), str(new)]
    assert (s.noted("leaving"), s.notes("life")) == ([str(old)], [])
    s.open_gate("left")
    eventually(lambda: not alive(old))
    assert s.notes("life") == [f"stopped {old}", f"ended {old}"]
    assert s.cli("check").returncode == 0
    assert len(s.notes("polling")) == 2


@pytest.mark.parametrize("api", ["task_api", "group_api"])
def test_the_exception_of_a_task_that_a_lifespan_started_is_logged_at_once(serve, api):
    s = serve(f'[apps.one]\napp = "polling:{api}"')
    eventually(lambda: "ValueError: the poller broke" in s.log())
    assert s.app("one")["restarts"] == 0


def test_a_task_that_misses_its_progress_timeout_gets_its_worker_replaced(pair):
    s = pair('env = { PROGRESS = "1" }\nidle_timeout = 0.2', app="polling")
    s.open_gate("left")
    old = int(s.noted("polling")[0])
    eventually(lambda: s.app("one")["uptime_seconds"] > 1.5)  # so it is never idle
    (s.folder / f"{old}.hang").touch()
    new = s.replaced("one", old)["pid"]
    incident = s.incident("one")
    assert incident["reason"] == "stalled"
    assert re.fullmatch(
        r"background task poll missed its progress_timeout of 1 s in polling\.py:\d+ poll, on a lock",
        incident["summary"],
    )
    eventually(lambda: not alive(old))
    assert (s.noted("polling", 2), s.notes("life")) == ([str(old), str(new)], [f"ended {old}"])


def test_freezing_a_worker_with_its_front_makes_no_task_overdue(serve):
    s = serve(APP + 'env = { PROGRESS = "1" }')
    s.open_gate("left")
    tree = [s.front, psutil.Process(s.app("one")["pid"])]
    for process in tree:
        process.suspend()
    time.sleep(2)
    for process in tree:
        process.resume()
    eventually(lambda: (app := s.app("one"))["restarts"] or app["uptime_seconds"] > 4)
    assert s.app("one")["restarts"] == 0


@pytest.mark.parametrize(
    ("failed_runs", "running_for", "keeps_failing"),
    [
        ([0], 0, False),
        ([0] * 5, 0, False),  # a blip of a second or two
        ([0] * 6, 1.9, True),
        ([0] * 6, 2, False),
        ([1, 1], 0, False),
        ([1, 1, 1], 0, True),
        ([30, 30, 30], 59, True),  # a connection that times out
        ([30, 30, 30], 60, False),
        ([86_400, 0, 0], 0, False),
        ([86_400, *[0] * 5], 0, True),
        ([86_400, *[0] * 5], 2, False),
        ([3600] * 9, 0, False),  # each run recovered
    ],
)
def test_which_runs_count_as_failing(failed_runs, running_for, keeps_failing):
    streak, now = FailureStreak(), 0
    for number, seconds in enumerate(failed_runs):
        streak.begin_run(now)
        streak.fail_run(now + seconds)
        now += seconds + 0.1 * 2**number
    streak.begin_run(now := round(now + 0.5))
    assert streak.keeps_failing(now + running_for) == keeps_failing


def consumers(**settings):
    return "".join(f'[apps.{name}]\napp = "consuming:app"\n{more}\n' for name, more in settings.items())


def test_a_task_that_keeps_failing_fails_the_deploy_that_brings_it(serve):
    s = serve(consumers(at_once="", later="", alone="exclusive = true", blip=""))
    before = {name: s.call(name, "pid") for name in ("at_once", "later", "blip")}
    s.write(
        consumers(
            at_once='env = { FAILURES = "99" }',
            later='env = { FAILURES = "99", AFTER = "1" }',
            alone='exclusive = true\nenv = { FAILURES = "99" }',
            blip='env = { FAILURES = "2" }',
        )
    )
    result = s.cli("reload")
    assert result.returncode == 1
    assert "its background task consume keeps failing" in result.stdout
    assert "ValueError: a bug" in result.stdout
    for name in ("at_once", "later", "alone"):
        assert s.call(name, "pid") == before.get(name, s.app(name)["pid"])
        assert "its last deploy failed, so it runs the old code" in s.app(name)["problem"]
    assert s.call("blip", "pid") != before["blip"]
    assert not s.app("blip")["problem"]


def test_an_outage_under_a_task_is_a_problem_but_keeps_no_worker_from_serving(serve):
    s = serve(consumers(one="", alone="exclusive = true", crashing=""))

    def is_failing(name):
        return "task consume keeps failing with ConnectionError: the broker" in (s.app(name)["problem"] or "")

    (s.folder / "broker.down").touch()
    eventually(lambda: all(map(is_failing, ("one", "alone", "crashing"))))
    assert s.metric("supervisor_app_problem", app="one", kind="background_failing") == 1
    page = s.probes.get("/").text
    assert "its background task consume keeps failing" in page and "the broker is down" not in page

    restarts = [background(s.cli, "restart", name) for name in ("one", "alone")]
    psutil.Process(crashed := s.call("crashing", "pid")).kill()
    assert s.replaced("crashing", crashed)["pid"] == s.call("crashing", "pid")
    assert [restart.result().returncode for restart in restarts] == [0, 0]

    eventually(lambda: is_failing("one"))
    (s.folder / "broker.down").unlink()
    eventually(lambda: not s.app("one")["problem"])
    assert s.app("one")["restarts"] == 1


def test_a_first_start_serves_although_its_task_keeps_failing(serve):
    s = serve(consumers(one='env = { FAILURES = "99" }'))
    eventually(lambda: "consume keeps failing with ValueError: a bug" in (s.app("one")["problem"] or ""))
    assert s.call("one", "pid") == s.app("one")["pid"]
