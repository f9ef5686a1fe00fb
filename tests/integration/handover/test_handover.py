"""Upgrades that go wrong: a real front is killed in each stage, and the operator must stay in control."""

import contextlib
import os
import signal

import psutil
import pytest

from harness import APPS, alive, background, eventually

GATED = """
import contextlib, os, time
from app_worker import App
from scratch import note

NAME = os.environ["NAME"] + "{version}"

@contextlib.asynccontextmanager
async def lifespan():
    note(NAME, os.getpid())
    while os.path.exists(os.path.join(os.environ["SCRATCH"], NAME + ".hold")):
        time.sleep(0.01)
    if os.path.exists(os.path.join(os.environ["SCRATCH"], NAME + ".fail")):
        raise ValueError("no database")
    yield

app = App(lifespan=lifespan)

@app.handler
def version() -> int:
    return {version}

@app.handler
def forever() -> None:
    note("forever", os.getpid())
    time.sleep(1000)
"""
TWO = """
[apps.solo]
app = "gated:app"
env = { NAME = "solo" }
exclusive = true
[apps.shared]
app = "gated:app"
env = { NAME = "shared" }
drain_timeout = 0.5
"""
# The start that holds an upgrade in each stage: an app's name, and its version.
HELD = {"proving": "shared2", "settling": "solo2", "rolling back": "shared1", "resettling": "solo1"}


@pytest.fixture
def s(serve, tmp_path):
    def edit(version):
        (tmp_path / "gated.py").write_text(GATED.format(version=version))

    edit(1)
    s = serve(TWO, env={"PYTHONPATH": str(APPS)}, directory=tmp_path)
    s.edit = edit
    edit(2)
    return s


@contextlib.contextmanager
def held(s, start):
    """Hold an app's next start. Yields a function that waits for it."""
    before = len(s.notes(start))
    (hold := s.folder / f"{start}.hold").touch()
    yield lambda: s.noted(start, before + 1)
    hold.unlink()


def versions(s):
    eventually(lambda: len(s.fronts()) == 1 and s.cli("status").returncode == 0)
    return [s.http.post(f"/{app}/version").json() for app in ("solo", "shared")]


def check_that_the_operator_is_in_control(s):
    s.edit(3)
    eventually(lambda: s.cli("restart", "solo").returncode == 0)
    s.json("upgrade")
    assert versions(s) == [3, 3]
    family = psutil.Process(s.process.pid).children(recursive=True)
    assert s.stop(drain=60) == 0 and not any(alive(process.pid) for process in family)


@pytest.mark.parametrize(
    ("stage", "victim", "said", "version"),
    [
        ("proving", "old", "the old front was lost", 1),
        ("proving", "new", "the old front goes on serving", 1),
        ("settling", "old", "the old front was lost", 2),
        ("settling", "new", "rolled back", 1),
        ("rolling back", "old", "the old front was lost", 1),
        ("rolling back", "new", "rolled back", 1),
        ("rolling back", "third", "the new front goes on serving", 2),
        ("resettling", "old", "the old front was lost", 1),
        ("resettling", "third", "rolled back", 1),
    ],
)
def test_a_front_is_killed(s, stage, victim, said, version):
    failing, fronts = s.folder / "solo2.fail", {"old": s.front}
    if stage in ("rolling back", "resettling"):
        failing.touch()
    with held(s, HELD[stage]) as reached:
        upgrade = background(s.cli, "upgrade")
        reached()
        if victim == "new":
            fronts["new"] = psutil.Process(int(s.noted("shared2")[0])).parent()
        fronts["third"] = s.front
        fronts[victim].kill()
        eventually(lambda: not psutil.pid_exists(fronts[victim].pid))  # so the parent knows
        failing.unlink(missing_ok=True)
    assert upgrade.result().returncode == 1 and said in upgrade.result().stderr, upgrade.result().stderr
    eventually(lambda: versions(s) == [version, version])
    check_that_the_operator_is_in_control(s)


def test_a_front_is_killed_as_it_recovers(s):
    for _ in range(2):
        (front := s.front).kill()
        eventually(lambda front=front: set(s.fronts()) - {front})
    assert versions(s) == [1, 1]
    check_that_the_operator_is_in_control(s)


def make_shared_exclusive(s):
    s.write(TWO + "exclusive = true")


def test_a_rollback_does_not_wait_for_an_app_that_the_upgrade_made_exclusive(s):
    make_shared_exclusive(s)
    (s.folder / "solo2.fail").touch()
    with held(s, "solo2"):
        upgrade = background(s.cli, "upgrade")
        s.noted("shared2")
    assert "rolled back" in upgrade.result().stderr
    assert versions(s) == [1, 1]


def test_an_app_that_becomes_exclusive_does_not_wait_for_a_call_from_two_fronts_ago(s):
    call = background(s.http.post, "/shared/forever", headers={"call-timeout": "1000"})
    s.noted("forever")
    s.upgrade()
    make_shared_exclusive(s)
    s.upgrade()
    assert (call.result().json()["reason"], versions(s)) == ("worker_lost", [2, 2])


def test_a_sighup_during_an_upgrade_that_fails_is_not_lost(s):
    (s.folder / "shared2.fail").touch()
    with held(s, "shared2") as reached:
        upgrade = background(s.cli, "upgrade")
        reached()
        s.write(TWO + '[apps.added]\napp = "gated:app"\nenv = { NAME = "added" }')
        os.kill(s.process.pid, signal.SIGHUP)
    assert upgrade.result().returncode == 1
    eventually(lambda: s.http.post("/added/version").status_code == 200)
