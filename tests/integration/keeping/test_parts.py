"""`part_of`: a worker and a job share their app's environment, and follow its deploys."""

import json
import shutil

import pytest

from harness import APPS, alive, eventually

SERVICE = """
[apps.shop]
app = "site_of_shop:app"
directory = "current"
env = { COLOUR = "red", SIZE = "1" }
env_file = "secrets"

[apps.mailer]
command = ["python", "errand.py", "mailer"]
part_of = "shop"
env = { SIZE = "2" }

[apps.report]
command = ["python", "errand.py", "report"]
part_of = "shop"
schedule = "0 0 29 2 *"
drain_timeout = 0.1
"""


def link(s, release, site="from sample import app"):
    """Make a release, and point `current` at it."""
    (folder := s.folder / release).mkdir()
    shutil.copy(APPS / "errand.py", folder)
    (folder / "site_of_shop.py").write_text(site)
    (s.folder / "next").symlink_to(folder)
    (s.folder / "next").replace(s.folder / "current")


def newest(s, name, count):
    """What the part's process said of itself, once it has started `count` times and no more."""
    notes = s.noted(name, count)
    assert len(notes) == count
    about = json.loads(notes[-1])
    assert about["file"] == f"{about['directory']}/errand.py"
    return about | {"release": about["directory"].rpartition("/")[2]}


def run_report(s):
    """Returns the release that it ran on."""
    number = len(s.notes("report")) + 1
    s.open_gate(f"report-{number}")
    assert s.cli("start", "report").returncode == 0
    eventually(lambda: s.app("report")["job"]["last_result"] == "succeeded")
    return newest(s, "report", number)["release"]


@pytest.fixture
def s(serve):
    s = serve(SERVICE, start=False, env={"PYTHONPATH": str(APPS)})
    (s.folder / "secrets").write_text("SECRET=one\n")
    link(s, "first")
    yield s.start()
    assert s.notes("overlaps") == []


def test_parts_take_the_environment_and_follow_a_deploy(s):
    assert newest(s, "mailer", 1)["env"] == {"COLOUR": "red", "SIZE": "2", "SECRET": "one"}
    assert s.cli("start", "report").returncode == 0
    running = newest(s, "report", 1)
    assert running["env"] == {"COLOUR": "red", "SIZE": "1", "SECRET": "one"}

    link(s, "second")
    (s.folder / "secrets").write_text("SECRET=two\n")
    assert s.cli("restart", "shop").returncode == 0
    assert len(s.notes("mailer")) == 2, "`restart` returns once the parts have followed"
    mailer = newest(s, "mailer", 2)
    assert (mailer["release"], mailer["env"]["SECRET"]) == ("second", "two")
    assert alive(running["pid"])
    s.open_gate("report-1")
    eventually(lambda: s.app("report")["job"]["last_result"] == "succeeded")
    assert run_report(s) == "second"
    assert newest(s, "report", 2)["env"]["SECRET"] == "two"

    s.write(SERVICE.replace('"red"', '"blue"'))
    link(s, "third")
    assert s.cli("reload").returncode == 0
    mailer = newest(s, "mailer", 3)
    assert (mailer["release"], mailer["env"]["COLOUR"], run_report(s)) == ("third", "blue", "third")

    link(s, "fourth")
    s.upgrade()
    assert (newest(s, "mailer", 4)["release"], run_report(s)) == ("fourth", "fourth")


def test_parts_stay_on_the_release_that_their_app_serves(s):
    pid = newest(s, "mailer", 1)["pid"]
    link(s, "broken", site="half a file (")
    assert s.cli("restart", "shop").returncode == 1
    s.write(SERVICE.replace('"red"', '"blue"'))
    assert s.cli("reload").returncode == 1
    assert (newest(s, "mailer", 1)["pid"], run_report(s)) == (pid, "first")
    assert newest(s, "report", 1)["env"]["COLOUR"] == "red"

    s.write(SERVICE)
    s.open_gate("mailer-1")  # it exits, and is replaced
    assert newest(s, "mailer", 2)["release"] == "first"
    assert s.cli("restart", "mailer").returncode == 0
    assert newest(s, "mailer", 3)["release"] == "first"

    s.may_log_front_stacks = True
    s.front.kill()
    assert (newest(s, "mailer", 4)["release"], run_report(s)) == ("first", "first")


def test_a_deploy_that_fails_only_in_a_part_says_so(s):
    newest(s, "mailer", 1)
    link(s, "second")
    (s.folder / "second/errand.py").write_text("raise SystemExit(3)")
    result = s.cli("restart", "shop")
    assert result.returncode == 1
    assert "supervisor: shop: the app itself succeeded, but its part mailer did not follow" in result.stderr
