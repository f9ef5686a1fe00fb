"""Restarting an app, and the other ways to run one."""

import os
import signal
import socket
import subprocess
import sys

import psutil

from harness import alive, background, eventually, failure


def test_restarts_under_load_lose_no_call(pair):
    s = pair()
    with s.load("one", same_pid=False), s.load("one", "plain_echo", same_pid=False):
        pids = {s.restart("one")["pid"] for _ in range(20)}
    assert len(pids) == 20
    assert s.metric("supervisor_restarts_total", app="one", reason="operator") == 20
    eventually(lambda: sum(map(alive, pids)) == 1)
    assert s.incidents() == []


def test_broken_code_fails_the_command_and_the_old_worker_serves(pair):
    s = pair('env = { NAME = "one" }')
    (s.folder / "one.broken").touch()
    with s.load("one"):
        result = s.cli("restart", "one")
    assert result.returncode == 1
    assert "RuntimeError: this release is broken" in result.stderr
    assert "sample.py" in result.stderr
    assert (s.app("one")["state"], s.app("one")["restarts"]) == ("ready", 0)


def test_force_skips_the_drain(pair):
    s = pair()
    call = background(s.call, "one", "wait", "never")
    s.noted("never")
    assert s.cli("restart", "one", "--force").returncode == 0
    assert call.exception().reason == "worker_lost"


def test_stop_and_start(pair):
    s = pair()
    old = s.app("one")["pid"]
    call = background(s.call, "one", "wait", "gate")
    s.noted("gate")
    stopping = background(s.json, "stop", "one")
    eventually(lambda: s.app("one")["state"] == "stopped")
    assert failure(s.call, "one", "pid").reason == "app_unavailable"
    s.open_gate("gate")
    assert (call.result(), stopping.result()["pid"], alive(old)) == (old, None, False)
    assert s.json("start", "one")["pid"] == s.call("one", "pid")


def test_descendants_die_with_their_worker(pair):
    s = pair(app="forking")
    for end in (lambda: s.restart("one"), lambda: os.kill(s.app("one")["pid"], signal.SIGKILL)):
        pids = s.call("one", "descendants")
        assert all(map(alive, pids))
        end()
        eventually(lambda pids=pids: not any(map(psutil.pid_exists, pids)))


def test_systemd_is_notified(serve, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name := f"\0app-supervisor-test-{os.getpid()}")
        systemd.settimeout(30)

        def hear(start):
            eventually(lambda: systemd.recv(1000).startswith(start))

        # Read during the start, as systemd does. Otherwise the watchdog's messages may fill the socket first.
        ready = background(hear, b"READY=1")
        s = serve(
            '[apps.one]\napp = "sample:app"',
            env={"NOTIFY_SOCKET": f"@{name[1:]}", "WATCHDOG_USEC": "30000000"},
            start=False,
        )
        starting = background(s.start)  # read meanwhile, as the socket may queue only ten messages
        ready.result()
        hear(b"WATCHDOG=1")
        starting.result()
        assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & set(s.call("one", "about")["env"])
        s.process.send_signal(signal.SIGHUP)
        hear(b"RELOADING=1\nMONOTONIC_USEC=")
        hear(b"READY=1")
        s.process.terminate()
        hear(b"STOPPING=1")


def test_dev_runs_the_app_in_its_own_process_where_breakpoint_works(serve, tmp_path):
    source = "from app_worker import App\napp = App()\n@app.handler\nasync def pause():\n"
    source += "    found = [1]\n    breakpoint()\n    return found"
    (tmp_path / "debugged.py").write_text(source)
    s = serve('[apps.one]\napp = "debugged:app"\nhang_timeout = 0.1', start=False, directory=tmp_path)
    s.start(command=[sys.executable, "-m", "app_supervisor", "dev", "one"], stdin=subprocess.PIPE)
    assert s.app("one")["pid"] == s.process.pid
    call = background(s.call, "one", "pause")
    eventually(lambda: "(Pdb)" in s.log())
    s.process.stdin.write(b"import time; time.sleep(0.5); found.append(2)\ncontinue\n")
    s.process.stdin.flush()
    assert call.result() == [1, 2]
    assert s.cli("restart", "one").returncode == 1
    s.process.send_signal(signal.SIGINT)
    assert s.process.wait(30) == 0
