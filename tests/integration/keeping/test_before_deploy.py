"""`before_deploy`: once for each deploy, in the new release, while the old one serves."""

import os
import signal

import pytest

from harness import alive, background, eventually
from releases import Releases, begun, deploys, failed, traffic

# It notes its name, release and environment, and then does what the release's file of that name says.
STEP = """
import os, pathlib, subprocess, sys, time
name, scratch = sys.argv[1], pathlib.Path(os.environ["SCRATCH"])
def note(file, text):
    with open(scratch / f"{file}.notes", "a") as notes:
        print(text, file=notes)
note("steps", f"{name} {pathlib.Path('VERSION').read_text()} {os.environ['COLOUR']}")
print(f"{name} is at work")
if os.path.exists(f"{name}.fails"):
    sys.exit("no such column")
if os.path.exists(f"{name}.waits"):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    note("pids", f"{os.getpid()} {child.pid}")
    while not (scratch / "step.gate").exists():
        time.sleep(0.02)
"""
SHOP = """
[apps.shop]
app = "released:web"
workers = 2
env.COLOUR = "{colour}"
before_deploy = [["python", "../step.py", "one"], ["{program}", "../step.py", "two"]]
"""


@pytest.fixture
def releases(tmp_path):
    (tmp_path / "step.py").write_text(STEP)
    releases = Releases(tmp_path)
    releases.add("v1")
    return releases


@pytest.fixture
def s(serve, releases):
    return serve(SHOP.format(colour="red", program="python"), directory=releases.current)


def test_it_runs_in_order_once_for_each_deploy_and_never_for_a_recovery(s, releases):
    releases.add("v2")
    s.write(SHOP.format(colour="blue", program="python"))
    result = s.cli("restart", "shop")
    assert result.returncode == 0 and "two is at work" in result.stdout
    assert "two is at work" in s.cli("logs", "shop").stdout
    os.kill(pid := s.app("shop")["pid"], signal.SIGKILL)
    s.replaced("shop", pid)
    s.upgrade()
    s.front.kill()
    s.incident("(front)")
    assert s.http.get("/shop/").text == "v2"
    assert s.notes("steps") == ["one v1 red", "two v1 red", "one v2 blue", "two v2 blue"]


def test_a_failure_names_its_command_and_changes_nothing(s, releases):
    pid = s.app("shop")["pid"]
    (releases.add("v2") / "one.fails").touch()
    result = s.cli("restart", "shop")
    assert result.returncode == 1 and "`python ../step.py one` exited with code 1" in result.stderr
    assert "no such column" in result.stderr and s.notes("steps")[2:] == ["one v2 red"]

    releases.add("v3")
    s.write(SHOP.format(colour="red", program="no-such-program"))
    result = s.cli("restart", "shop", "--canary", 10)
    assert result.returncode == 1 and "`no-such-program ../step.py two` could not be run" in result.stderr
    assert s.app("shop")["pid"] == pid and s.http.get("/shop/").text == "v1"
    assert [event["result"] for event in deploys(s)] == ["failed", "failed"]


def test_output_streams_while_the_old_release_serves_and_the_next_deploy_waits(s, releases):
    (releases.add("v2") / "one.waits").touch()
    with traffic(s) as answers, begun(s, "restart", "shop") as first:
        assert any("one is at work" in line for line in first.stdout)
        releases.add("v3")
        second = background(s.cli, "restart", "shop")
        eventually(lambda: s.log().count("admin: restart") == 2)
        assert s.notes("steps")[2:] == ["one v2 red"] and {answer.text for answer in answers} == {"v1"}
        s.open_gate("step")
        assert first.wait() == second.result().returncode == 0
    assert s.notes("steps")[2:] == ["one v2 red", "two v2 red", "one v3 red", "two v3 red"]
    assert not failed(answers) and s.http.get("/shop/").text == "v3"


def test_the_release_that_starts_is_the_one_that_was_prepared(s, releases):
    (releases.add("v2") / "one.waits").touch()
    deploy = background(s.cli, "restart", "shop")
    s.noted("pids")
    releases.add("v3")
    s.open_gate("step")
    assert deploy.result().returncode == 0 and s.http.get("/shop/").text == "v2"


@pytest.mark.parametrize("ending", ["stop --force", "shutdown", "lost front"])
def test_it_is_killed_with_all_that_it_started(s, releases, ending):
    (releases.add("v2") / "one.waits").touch()
    deploy = background(s.cli, "restart", "shop")
    pids = list(map(int, s.noted("pids")[0].split()))
    if ending == "shutdown":
        s.stop()
    elif ending == "lost front":
        s.front.kill()
    else:
        assert s.cli("stop", "shop", "--force").returncode == 0
    eventually(lambda: not any(map(alive, pids)))
    assert deploy.result().returncode != 0 and s.notes("steps")[2:] == ["one v2 red"]
