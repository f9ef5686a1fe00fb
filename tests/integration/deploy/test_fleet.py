"""Three supervisors behind a real HAProxy, with the configuration that we ship."""

import contextlib
import json
import os
import threading
from collections import Counter

import httpx
import pytest

from app_supervisor import CallError, Client
from harness import ROOT, SUPERVISOR, background, eventually, run
from programs import server, sh

# The ports are the defaults, so each host has a loopback address of its own.
FRONT, *HOSTS = (f"127.77.{os.getpid() % 250}.{number}" for number in range(1, 5))
ADMINS = [part for host in HOSTS for part in ("--admin", f"{host}:50052")]
TOKEN = {"SUPERVISOR_ADMIN_TOKEN": "sesame"}


@pytest.fixture
def fleet(serve):
    def start(host):
        ports = {"grpc": 50051, "http": 8080, "metrics": 9464, "admin": 50052}
        listeners = "".join(f'{key} = "{host}:{port}"\n' for key, port in ports.items())
        return serve(
            '[apps.one]\napp = "sample:app"', ports=listeners, server="shutdown_delay = 2", env=TOKEN
        )

    return [start(host) for host in HOSTS]


def command(*arguments):
    return run(*arguments, *ADMINS, "--json", env=os.environ | TOKEN)


@contextlib.contextmanager
def load():
    """By both doors, with calls that must not be sent twice. Counts replies by the worker's pid."""
    outcomes, stop = Counter(), threading.Event()

    def keep_calling(call):
        while not stop.wait(0.002):
            try:
                outcomes[call()] += 1
            except (CallError, httpx.HTTPError) as error:
                outcomes[repr(error)] += 1

    with Client(f"{FRONT}:50051") as client, httpx.Client(trust_env=False, timeout=60) as http:
        calls = [
            lambda: client.call("one", "spin_in_thread", 0.002),
            lambda: (
                http.post(f"http://{FRONT}:8080/one/spin_in_thread", json=0.002).raise_for_status().json()
            ),
        ]
        loops = [background(keep_calling, call) for call in calls * 3]
        try:
            yield outcomes
        finally:
            stop.set()
            for loop in loops:
                loop.result()
    assert all(isinstance(pid, int) for pid in outcomes), outcomes


def test_a_rolling_restart_and_a_sigterm_of_each_host_lose_no_call(fleet):
    env = {"LISTEN": FRONT} | {f"HOST_{number}": host for number, host in enumerate(HOSTS, 1)}
    config = ROOT / "deploy/haproxy/haproxy.cfg"
    with server("haproxy", "-f", config, host=FRONT, port=50051, env=env), load() as outcomes:

        def all_serve():
            pids = {s.app("one")["pid"] for s in fleet}
            eventually(lambda: pids <= outcomes.keys())
            return pids

        before = all_serve()
        restarted = {host["pid"] for host in json.loads(command("restart", "one").stdout)["hosts"]}
        assert restarted == all_serve() and not restarted & before
        for s in fleet:
            s.process.terminate()
            assert s.process.wait(60) == 0
            s.start()
            all_serve()


def test_a_restart_stops_at_the_first_failure_and_status_shows_every_host(fleet):
    (fleet[1].folder / "sample.broken").touch()
    done = command("restart", "one")
    assert done.returncode == 1 and "this release is broken" in done.stderr
    assert "1 of 3 hosts" in done.stderr
    assert [s.app("one")["restarts"] for s in fleet] == [1, 0, 0]
    fleet[2].stop()
    done = command("status")
    assert done.returncode == 1
    assert ["apps" in host for host in json.loads(done.stdout)["hosts"]] == [True, True, False]


def test_a_name_stands_for_all_of_its_addresses(fleet, tmp_path):
    (tmp_path / "hosts").write_text("".join(f"{host} fleet.test\n" for host in HOSTS))
    (tmp_path / "host.conf").write_text("multi on\n")
    script = 'mount --bind hosts /etc/hosts && exec "$@"'
    env = os.environ | TOKEN | {"RESOLV_HOST_CONF": "host.conf"}
    restart = [SUPERVISOR, "restart", "one", "--admin", "fleet.test:50052"]
    sh("unshare", "--mount", "sh", "-c", script, "sh", *restart, cwd=tmp_path, env=env)
    assert [s.app("one")["restarts"] for s in fleet] == [1, 1, 1]
