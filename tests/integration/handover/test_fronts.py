"""`supervisor upgrade`, and the loss of a front."""

import contextlib
import http.client
import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest

from harness import ANY_PORTS, APPS, SUPERVISOR, alive, background, eventually, failure
from upgrading import ONE, PAIR, VERSIONED, on_every_listener


@pytest.fixture
def versioned(serve, tmp_path):
    """The app `one`, whose code `s.edit` rewrites."""

    def edit(version, start="pass"):
        (tmp_path / "versioned.py").write_text(VERSIONED.format(version=version, start=start))

    def versioned(settings="", **options):
        edit(1)
        apps = f'[apps.one]\napp = "versioned:app"\ndirectory = "{tmp_path}"\n{settings}\n'
        s = serve(apps + '[apps.other]\napp = "sample:app"', env={"PYTHONPATH": str(APPS)}, **options)
        s.edit = edit
        return s

    return versioned


def edit_file(s, old, new):
    s.file.write_text(s.file.read_text().replace(old, new, 1))


def test_an_upgrade_deploys_every_app_and_loses_no_call_on_any_listener(versioned):
    s = versioned()
    with on_every_listener(s):
        for version in (2, 3, 4):
            old, worker = s.front, s.app("other")["pid"]
            s.edit(version)
            assert s.json("upgrade")["pid"] == s.front.pid != old.pid
            assert s.call("one", "version") == s.http.post("/one/version").json() == version
            eventually(lambda old=old, worker=worker: not alive(old.pid) and not alive(worker))
    assert s.status()["listeners"] == s.listeners and s.process.poll() is None
    assert s.incidents() == []


def test_idle_keep_alive_connections_and_channels_carry_on_with_the_new_front(versioned):
    s = versioned()
    connections = [http.client.HTTPConnection(s.listeners["http"], timeout=60) for _ in range(400)]
    for connection in connections:
        connection.connect()
    for version in (2, 3):  # the first time, they have yet to send a request
        s.edit(version)
        s.json("upgrade")
        eventually(lambda: len(s.fronts()) == 1)
        assert s.call("one", "version") == version and s.status()["front_pid"] == s.front.pid
        for connection in connections:
            connection.request("POST", "/one/version")
            response = connection.getresponse()
            assert (json.load(response), response.will_close) == (version, False)


def test_an_exclusive_app_never_runs_twice_and_its_calls_wait(versioned):
    s = versioned("exclusive = true")
    s.http.post("/one/version")  # an idle connection must not hold it up for long
    with s.load("one", "version", None, same_pid=False):
        s.edit(2)
        s.upgrade()
        edit_file(s, "exclusive = true", "")
        s.upgrade()
    assert s.call("one", "version") == 2
    assert [line.split()[0] for line in s.notes("lives")] == ["start", "stop", "start", "stop", "start"]


def test_a_failed_upgrade_gives_the_reason_and_changes_nothing(versioned):
    s = versioned("required = false")
    front, good = s.front, s.file.read_text()

    def fails_with(reason):
        result = s.cli("upgrade")
        assert result.returncode == 1 and reason in result.stderr, result.stderr
        assert "the old front goes on serving" in result.stderr
        assert (s.call("one", "version"), s.fronts()) == (1, [front])
        s.file.write_text(good)

    with s.load("other"), socket.create_server(("127.0.0.1", 0)) as taken:
        edit_file(s, "[server]", "[server]\nmistake = 1")
        fails_with("mistake")
        edit_file(s, 'http = "127.0.0.1:0"', f'http = "127.0.0.1:{taken.getsockname()[1]}"')
        fails_with("server.http: can't listen")
        s.edit(2, start="raise ValueError('no database')")
        fails_with("no database")
    s.edit(3)
    s.upgrade()
    assert s.call("one", "version") == 3


def test_an_exclusive_app_that_fails_rolls_the_whole_upgrade_back(versioned):
    s = versioned("exclusive = true")
    s.edit(2, start="raise ValueError('no database')")
    edit_file(s, "[apps.other]", '[apps.added]\napp = "sample:app"\n[apps.other]')
    with s.load("other", same_pid=False):
        result = s.cli("upgrade")
    assert result.returncode == 1 and "rolled back" in result.stderr and "no database" in result.stderr
    eventually(lambda: len(s.fronts()) == 1)
    assert s.call("one", "version") == 1
    assert [app["name"] for app in s.status()["apps"]] == ["one", "other"]


def test_commands_are_refused_during_an_upgrade_and_a_shutdown_ends_both_fronts(versioned):
    s = versioned()
    s.edit(2, start="wait_at('gate')")
    upgrade = background(s.cli, "upgrade")
    s.noted("gate")
    for command in (["upgrade"], ["stop", "one"], ["reload"]):
        assert "an upgrade is under way" in s.cli(*command).stderr
    assert s.call("one", "version") == 1
    family = psutil.Process(s.process.pid).children(recursive=True)
    s.process.terminate()
    assert s.process.wait(60) == 0 and upgrade.result().returncode == 1
    assert not any(alive(process.pid) for process in family)


def test_new_server_settings_and_addresses_apply_and_stopped_apps_stay_stopped(serve):
    s = serve(PAIR)
    s.json("stop", "one")
    old_http, grpc_port = s.listeners["http"], s.listeners["grpc"].rpartition(":")[2]
    edit_file(s, 'http = "127.0.0.1:0"', 'http = "127.0.0.2:0"')
    edit_file(s, 'metrics = "127.0.0.1:0"', f'metrics = "{s.listeners["metrics"]}"')
    edit_file(s, 'grpc = "127.0.0.1:0"', f'grpc = "localhost:{grpc_port}"')
    assert "needs `supervisor upgrade`: server.grpc, server.http" in s.cli("reload").stdout
    with s.load("other", same_pid=False):
        listeners = s.json("upgrade")["listeners"]
        eventually(lambda: len(s.fronts()) == 1)
    assert listeners["http"].startswith("127.0.0.2:") and listeners["metrics"] == s.listeners["metrics"]
    assert s.http.post(f"http://{listeners['http']}/other/echo", json=1).json() == 1
    with pytest.raises(ConnectionRefusedError):
        http.client.HTTPConnection(old_http).connect()
    assert s.app("one")["state"] == "stopped"
    assert s.json("reload")["needs_full_restart"] == []


def test_a_killed_front_is_recovered_with_the_code_and_settings_that_were_serving(versioned):
    s = versioned()
    s.edit(2)
    s.restart("one")
    s.json("stop", "other")
    s.edit(3)
    s.file.write_text("not a settings file")
    for _ in range(2):
        front, family = s.front, s.front.children(recursive=True)
        front.kill()
        eventually(lambda front=front: not alive(front.pid))
        connection = http.client.HTTPConnection(s.listeners["http"], timeout=60)
        connection.request("POST", "/one/version")
        assert json.load(connection.getresponse()) == 2
        assert not any(psutil.pid_exists(process.pid) for process in family)
        assert [app["state"] for app in s.json("status")["apps"]] == ["ready", "stopped"]
    incident = s.incident("(front)")
    assert (incident["pid"], incident["reason"]) == (front.pid, "crashed") and "SIGKILL" in incident[
        "summary"
    ]


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGSTOP, "unresponsive"), (signal.SIGSEGV, "crashed")]
)
def test_a_silent_or_crashed_front_leaves_its_stacks_and_no_process(serve, number, reason):
    s = serve('[apps.one]\napp = "forking:app"', server="hang_timeout = 3")
    s.may_log_front_stacks = True
    front, pids = s.front, s.call("one", "descendants")
    front.send_signal(number)
    eventually(lambda: not alive(front.pid))
    incident = s.incident("(front)")
    assert incident["reason"] == reason
    assert "run_front" in [frame["function"] for stack in incident["stacks"] for frame in stack["frames"]]
    assert not any(map(psutil.pid_exists, pids))
    eventually(lambda: s.json("status")["apps"][0]["state"] == "ready")


def test_a_recovery_needs_no_working_directory(serve, tmp_path):
    s = serve(ONE, start=False)
    (release := s.folder / "release").mkdir()
    s.start("--state-dir", "../state", cwd=release)
    release.rmdir()
    s.front.kill()
    s.incident("(front)")
    assert s.http.post("/one/echo", json=1).json() == 1


def test_a_removed_state_folder_comes_back_on_sighup_and_with_the_next_front(serve):
    s = serve(ONE)
    for number, act in enumerate((lambda: s.process.send_signal(signal.SIGHUP), lambda: s.front.kill())):
        # It is moved away first, since a front may be writing its history there.
        shutil.rmtree((s.folder / ".supervisor").rename(s.folder / f"removed-{number}"), ignore_errors=True)
        act()
        eventually(lambda: s.cli("status").returncode == 0)
        assert "another supervisor is using" in s.cli("serve").stderr
        s.json("upgrade")


def test_an_upgrade_follows_a_link_to_a_new_release(serve, tmp_path):
    for version in (1, 2):
        (release := tmp_path / str(version)).mkdir()
        (release / "versioned.py").write_text(VERSIONED.format(version=version, start="pass"))
        (release / "apps.toml").write_text(f'[server]\n{ANY_PORTS}[apps.one]\napp = "versioned:app"')
    (current := tmp_path / "current").symlink_to("1")
    s = serve("", folder=tmp_path / "1", env={"PYTHONPATH": str(APPS)}, start=False)
    shutil.copy(tmp_path / "2/apps.toml", s.file)
    s.file = current / "apps.toml"
    s.start()
    current.unlink()
    current.symlink_to("2")
    s.json("upgrade")
    assert s.call("one", "version") == 2 and s.json("status")["front_pid"] == s.front.pid


def test_a_freeze_of_the_whole_tree_restarts_nothing(serve):
    s = serve(ONE, server="hang_timeout = 2")
    parent, front, worker = psutil.Process(s.process.pid), s.front, s.app("one")["pid"]
    tree = [parent, *parent.children(recursive=True)]
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):  # such as the `git` that follows a start
            process.suspend()
    time.sleep(3)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
        time.sleep(0.1)
    time.sleep(0.5)
    assert (s.call("one", "pid"), s.front, s.incidents()) == (worker, front, [])


def test_the_parent_spares_children_that_no_front_started(serve):
    s = serve(ONE, start=False)
    s.start(command=["sh", "-c", 'sleep 100 & exec "$0" "$@"', SUPERVISOR, "serve"])
    (sleeper,) = [child for child in psutil.Process(s.process.pid).children() if child.name() == "sleep"]
    try:
        s.front.kill()
        s.incident("(front)")
        assert alive(sleeper.pid)
    finally:
        sleeper.kill()


def test_in_a_terminal_one_ctrl_c_drains_and_a_second_does_not(serve):
    s = serve(ONE, start=False)
    keyboard, terminal = pty.openpty()
    s.start(command=["setsid", "--ctty", SUPERVISOR, "serve"], stdin=terminal)
    s.upgrade()
    eventually(lambda: len(s.fronts()) == 1)
    call = background(failure, s.call, "one", "wait", "gate")
    s.noted("gate")
    os.write(keyboard, b"\x03")
    eventually(lambda: s.probes.get("/readyz").status_code == 503)
    with pytest.raises(subprocess.TimeoutExpired):
        s.process.wait(0.5)
    os.write(keyboard, b"\x03")
    assert call.result().reason == "worker_lost" and s.process.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)


def test_logs_are_followed_into_the_next_front(serve):
    s = serve(ONE)
    with subprocess.Popen([SUPERVISOR, "logs", "-f", "--apps", s.file], stdout=subprocess.PIPE) as follower:
        follower.stdout.readline()
        s.upgrade()
        ready = b"worker %d is ready" % s.app("one")["pid"]
        assert any(ready in line for line in follower.stdout)
        s.stop()
        assert follower.wait(60) == 1
