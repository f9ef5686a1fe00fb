"""`rollback`, and the history of deploys."""

import os
import shutil
import signal
import sys

import pytest

from harness import eventually
from programs import sh
from releases import Releases, commit, deploys, failed, traffic

SHOP = """
[apps.shop]
app = "released:web"
env.COLOUR = "{colour}"
before_deploy = [["sh", "-c", "cat VERSION >> $SCRATCH/prepared.notes"]]
{more}
"""
MAILER = """
[apps.mailer]
part_of = "shop"
command = ["sh", "-c", "echo $(cat VERSION) $COLOUR >> $SCRATCH/mailer.notes; exec sleep 600"]
"""


@pytest.fixture
def releases(tmp_path):
    return Releases(tmp_path)


def facts(s):
    return s.http.get("/shop/facts").text.split()


def crash(s):
    os.kill(pid := s.app("shop")["pid"], signal.SIGKILL)
    s.replaced("shop", pid)


def with_virtualenv(folder):
    sh(sys.executable, "-m", "venv", "--without-pip", folder / ".venv")
    [packages] = folder.glob(".venv/lib/*/site-packages")
    (packages / "ours.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    return folder


def test_it_returns_to_the_whole_release_before_and_holds_until_the_next_deploy(serve, releases):
    more = f'python = "{releases.current}/.venv/bin/python"\n{MAILER}'
    first = with_virtualenv(releases.add("v1"))
    commits = [commit(first)]
    s = serve(SHOP.format(colour="red", more=more), directory=releases.current)
    before = facts(s)
    assert before == ["v1", "red", str(first), str(first / ".venv")]
    assert "no earlier release" in s.cli("rollback", "shop").stderr

    commits.append(commit(with_virtualenv(releases.add("v2"))))
    s.write(SHOP.format(colour="blue", more=more))
    with traffic(s) as answers:
        assert s.cli("restart", "shop").returncode == 0 and facts(s)[:2] == ["v2", "blue"]
        result = s.cli("rollback", "shop")
        assert result.returncode == 0 and "Data is not rolled back" in result.stdout
    assert not failed(answers)
    assert s.notes("mailer") == ["v1 red", "v2 blue", "v1 red"]

    def lose_front():
        s.front.kill()
        s.incident("(front)")

    for shock in (lambda: None, lambda: crash(s), s.upgrade, lambda: s.cli("reload"), lose_front):
        shock()
        assert facts(s) == before and s.notes("prepared") == ["v1v2"]
        assert "full restart" in s.cli("status").stdout and s.notes("mailer")[-1] == "v1 red"
    assert [(event["kind"], event["result"], event["commit"]) for event in deploys(s)] == [
        ("deploy", "succeeded", commits[1]),
        ("rollback", "succeeded", commits[0]),
    ]
    assert commits[1][:7] in s.cli("history", "shop").stdout

    assert s.cli("restart", "shop").returncode == 0 and facts(s)[:2] == ["v2", "blue"]
    assert "full restart" not in s.cli("status").stdout and s.notes("mailer")[-1] == "v2 blue"


@pytest.mark.parametrize("more", ["", "preload_app = true", "exclusive = true"])
def test_code_that_was_changed_in_place_is_rolled_back_after_an_upgrade(serve, releases, more):
    folder = releases.add("v1")
    s = serve(SHOP.format(colour="red", more=more), directory=folder)
    releases.write("v2", folder=folder)
    assert s.cli("restart", "shop").returncode == 0 and facts(s)[0] == "v2"
    s.upgrade()
    with traffic(s) as answers:
        assert s.cli("rollback", "shop").returncode == 0
    crash(s)
    assert facts(s)[0] == "v1" and not failed(answers)


def test_a_release_that_is_gone_from_disk_is_an_error_and_the_current_one_serves_on(serve, releases):
    first = releases.add("v1")
    s = serve(SHOP.format(colour="red", more=""), directory=releases.current)
    releases.add("v2")
    s.restart("shop")
    shutil.rmtree(first)
    result = s.cli("rollback", "shop")
    assert result.returncode == 1 and str(first) in result.stderr and facts(s)[0] == "v2"


def test_a_broken_install_in_the_next_release_does_not_stop_this_ones_recovery(serve, releases):
    with_virtualenv(releases.add("v1"))
    more = f'python = "{releases.current}/.venv/bin/python"'
    s = serve(SHOP.format(colour="red", more=more), directory=releases.current)
    (with_virtualenv(releases.add("v2")) / ".venv/pyvenv.cfg").unlink()
    [ours] = releases.current.glob(".venv/lib/*/site-packages/ours.pth")
    ours.unlink()
    (releases.current / "released.py").write_text("import not_installed")
    assert s.cli("restart", "shop").returncode == 1
    s.kill_children(but=())
    assert eventually(lambda: s.http.get("/shop/").text == "v1")


@pytest.mark.parametrize("git", ["missing", "stuck", "distrustful"])
def test_a_deploy_does_not_depend_on_git(serve, releases, tmp_path, git):
    known = commit(folder := releases.add("v1"))
    path = tmp_path
    if git == "stuck":
        (tmp_path / "git").write_text("#!/bin/sh\nexec /bin/sleep 600")
        (tmp_path / "git").chmod(0o755)
    elif git == "distrustful":
        path = os.environ["PATH"]
        sh("chown", "-R", "nobody", folder)
    s = serve(f'[apps.shop]\napp = "released:web"\nenv.PATH = "{path}"', directory=folder)
    assert s.cli("restart", "shop").returncode == 0
    eventually(lambda: deploys(s)[-1]["commit"] == (known if git == "distrustful" else ""))
