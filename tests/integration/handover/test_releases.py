"""What outlasts a front: a command's work in progress, and which release an app and its parts run."""

import sys

import pytest

from app_protos.admin_pb2 import AppRequest
from harness import alive, background, eventually

# It notes its life, and takes as long to stop as the test wants.
WORK = """
import os, signal, sys, time
def note(text):
    with open(os.environ["SCRATCH"] + "/lives.notes", "a") as file:
        print(text, os.getpid(), os.path.basename(os.getcwd()), file=file)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
note("start")
signal.sigwait([signal.SIGTERM])
note("finishing")
while not any(os.path.exists(f"{os.environ['SCRATCH']}/{name}.gate") for name in ("all", os.getpid())):
    time.sleep(0.02)
note("end")
"""
SHOP = """
import os
from app_worker import App
app = App()

@app.handler
def version() -> list[str]:
    return [{version!r}, os.environ["FLAVOUR"]]
"""
MIGRATE = """
import os
with open(os.environ["SCRATCH"] + "/migrated.notes", "a") as file:
    print(os.path.basename(os.getcwd()), file=file)
"""


def lives(s, word):
    return [int(line.split()[1]) for line in s.notes("lives") if line.startswith(word)]


def command(workers=1):
    return f"[apps.work]\ncommand = {[sys.executable, 'work.py']}\ndrain_timeout = 0.3\nworkers = {workers}\n"


@pytest.fixture
def with_command(serve, tmp_path):
    (tmp_path / "work.py").write_text(WORK)
    return lambda **keys: serve(command(**keys), directory=tmp_path)


def test_an_upgrade_neither_cuts_short_nor_waits_for_a_commands_job(with_command):
    s = with_command(workers=2)
    slow, quick = eventually(lambda: len(pids := lives(s, "start")) == 2 and pids)
    eventually(lambda: len(s.app("work")["workers"]) == 2)
    s.open_gate(quick)
    s.upgrade()
    eventually(lambda: s.app("work")["pid"])  # the quick one's successor, which has lived for a second
    assert (alive(slow), len(lives(s, "start")), s.probes.get("/startupz").status_code) == (True, 3, 200)
    s.open_gate("all")
    eventually(lambda: len(lives(s, "start")) == 4 and len(s.fronts()) == 1)
    assert (lives(s, "end"), s.incidents()) == ([quick, slow], [])


@pytest.mark.parametrize("rpc", ["StopApp", "RestartApp"])
def test_an_operator_can_still_end_a_copy_that_an_upgrade_left_running(with_command, rpc):
    s = with_command()
    (old,) = eventually(lambda: lives(s, "start"))
    s.upgrade()
    assert (alive(old), s.probes.get("/startupz").status_code) == (True, 200)
    s.admin(rpc, AppRequest(app="work"))
    assert (alive(old), lives(s, "end")) == (False, [])
    s.open_gate("all")


def test_an_upgrade_to_a_command_that_cannot_start_is_undone(with_command):
    s = with_command()
    s.open_gate("all")
    s.write(command().replace("work.py", "missing.py"))
    result = s.cli("upgrade")
    assert (result.returncode, "missing.py" in result.stderr) == (1, True)
    assert eventually(lambda: s.app("work")["pid"]) == lives(s, "start")[-1]


def test_an_app_can_become_a_command_and_a_job_and_an_app_again(serve, tmp_path):
    (tmp_path / "work.py").write_text(WORK)
    (tmp_path / "shop.py").write_text(SHOP.format(version="one"))
    app = '[apps.work]\napp = "shop:app"\nenv = { FLAVOUR = "plain" }\n'
    s = serve(app, directory=tmp_path)
    s.open_gate("all")
    job = command().replace("workers = 1", 'schedule = "0 0 29 2 *"')
    for table, state in ((command(), "ready"), (job, "scheduled"), (app, "ready")):
        before = s.app("work")["pid"]
        s.write(table)
        assert s.cli("reload").returncode == 0
        eventually(lambda: s.app("work")["state"] == state and not (before and alive(before)))  # noqa: B023
        assert ("takes no calls" in s.http.post("/work/version").text) == (table is not app)
    assert s.call("work", "version") == ["one", "plain"]


class Service:
    """An app and its part, in folders that a `current` link chooses between."""

    def __init__(self, serve, folder):
        self.folder = folder
        self.s = s = serve(self.publish("one"), directory=folder / "current")
        s.open_gate("all")

    def publish(self, version):
        (release := self.folder / version).mkdir()
        (release / "shop.py").write_text(SHOP.format(version=version))
        (release / "work.py").write_text(WORK)
        (release / "migrate.py").write_text(MIGRATE)
        (self.folder / "next").symlink_to(release)
        (self.folder / "next").replace(self.folder / "current")
        return f"""{command()}part_of = "shop"
[apps.shop]
app = "shop:app"
env = {{ FLAVOUR = "{version}" }}
before_deploy = [["python", "migrate.py"]]
"""

    def serves(self, version):
        s = self.s
        eventually(lambda: len(s.fronts()) == 1 and s.app("work")["state"] == "ready")
        assert s.call("shop", "version") == [version, version]
        assert s.notes("lives")[-1] == f"start {s.app('work')['pid']} {version}"


def test_an_upgrade_is_a_deploy_only_if_the_app_has_changed_and_a_rollback_outlasts_all(serve, tmp_path):
    service = Service(serve, tmp_path)
    s = service.s
    s.write(service.publish("two"))
    s.restart("shop")
    s.write(service.publish("three"))
    s.upgrade()
    service.serves("three")
    s.upgrade()
    s.restart("shop")  # on the same code, so the way back stays as it is
    service.serves("three")
    assert s.cli("rollback", "shop").returncode == 0
    service.serves("two")

    def lose_the_front():
        (front := s.front).kill()
        eventually(lambda: set(s.fronts()) - {front})
        s.incident("(front)")

    def stop_and_start():
        assert (s.cli("stop", "shop").returncode, s.cli("start", "shop").returncode) == (0, 0)

    for event in (s.upgrade, lose_the_front, lambda: s.json("reload"), stop_and_start):
        event()
        service.serves("two")
        assert s.app("shop")["rolled_back"]
    assert s.notes("migrated") == ["one", "two", "three", "three"]
    s.restart("shop")
    service.serves("three")
    assert not s.app("shop")["rolled_back"]


def test_an_upgrade_is_refused_during_before_deploy_whose_release_is_then_the_one_to_start(serve, tmp_path):
    service = Service(serve, tmp_path)
    s = service.s
    table = service.publish("two")
    (tmp_path / "two/migrate.py").write_text(
        f"{MIGRATE}\nimport time\nwhile not os.path.exists('{s.folder}/migrate.gate'): time.sleep(0.02)"
    )
    s.write(table)
    restart = background(s.restart, "shop")
    s.noted("migrated", 2)
    assert "shop is being deployed" in s.cli("upgrade").stderr
    service.publish("three")
    s.open_gate("migrate")
    restart.result()
    service.serves("two")
