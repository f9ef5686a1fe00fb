"""Starting, restarting, draining and stopping."""

import os
import signal
import subprocess

import grpc
import psutil
import pytest

from app_protos.gateway_pb2 import CallRequest, CallResponse
from harness import SUPERVISOR, alive, background, eventually, failure, free_address

ONE = '[apps.one]\napp = "sample:app"\nenv = { NAME = "one" }\n'
NAMED = 'env = { NAME = "one" }\n'


def test_the_old_worker_drains_past_drain_timeout_for_a_call_with_a_deadline(pair):
    s = pair(NAMED + "drain_timeout = 2")  # which is also all that its lifespan has to end
    old = s.app("one")["pid"]
    call = background(s.call, "one", "wait", "gate", timeout=100)
    s.noted("gate")
    new = s.json("restart", "one")
    assert (new["state"], new["draining_pids"]) == ("ready", [old])
    assert s.call("one", "pid") == new["pid"]
    eventually(lambda: s.app("one")["uptime_seconds"] > 3)
    s.open_gate("gate")
    assert call.result() == old
    eventually(lambda: not alive(old))
    assert f"stop {old}" in s.notes("one.life")


def test_a_stream_with_no_deadline_has_drain_timeout(pair):
    s = pair("drain_timeout = 0.3")
    items = s.stream("one", "one_then_wait", "never")
    next(items)
    s.restart("one")
    assert failure(next, items).reason == "worker_lost"
    assert len(s.notes("never")) == 1


def test_queued_plain_calls_move_to_the_new_worker(pair):
    s = pair()
    old = s.app("one")["pid"]
    running = [background(s.call, "one", "plain_wait", "gate") for _ in range(2)]
    s.noted("gate", 2)
    queued = background(s.call, "one", "plain_record", "queued")
    eventually(lambda: s.metric("supervisor_offload_queued", app="one", pool="driver") == 1)
    new = s.restart("one")["pid"]
    assert queued.result() == new
    s.open_gate("gate")
    assert [call.result() for call in running] == [old, old]
    assert s.notes("queued") == [str(new)]


def test_a_restart_loads_the_code_and_preloaded_libraries_on_disk(serve, tmp_path):
    def write(version):
        (tmp_path / "library.py").write_text(f"VERSION = {version}")
        (tmp_path / "worker.py").write_text(
            "import library\nfrom app_worker import App\napp = App()\n"
            f"@app.handler\ndef versions(): return [{version}, library.VERSION]"
        )

    write(1)
    s = serve(
        '[apps.one]\napp = "worker:app"\npreload = ["library"]',
        directory=tmp_path,
        env={"PYTHONDONTWRITEBYTECODE": ""},
    )
    assert s.call("one", "versions") == [1, 1]
    write(22)
    s.restart("one")
    assert s.call("one", "versions") == [22, 22]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (
            "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
            "a thread",
        ),
        ("import socket; kept = socket.socket()", "a socket"),
        ("import nothing_of_that_name", "nothing_of_that_name"),
        ("import os; os._exit(5)", "exited with code 5"),
    ],
)
def test_a_preload_that_is_unsafe_or_broken_is_named(serve, tmp_path, source, complaint):
    (tmp_path / "risky.py").write_text(source)
    s = serve('[apps.one]\napp = "x:app"\npreload = ["risky"]', directory=tmp_path)
    assert complaint in s.app("one")["start_error"]


def test_workers_do_not_share_numpys_random_numbers(serve, tmp_path):
    source = (
        "import numpy\nfrom app_worker import App\napp = App()\n"
        "@app.handler\ndef draw(): return numpy.random.rand()"
    )
    (tmp_path / "dice.py").write_text(source)
    s = serve(
        "".join(f'[apps.{name}]\napp = "dice:app"\npreload = ["numpy.random"]\n' for name in "ab"),
        directory=tmp_path,
    )
    assert s.call("a", "draw") != s.call("b", "draw")


def test_an_app_recovers_unaided_after_twenty_failed_starts(serve):
    s = serve(ONE + 'max_backoff = 0.02\n[apps.other]\napp = "sample:app"', start=False)
    (s.folder / "one.broken").touch()
    s.start()
    with s.load("other"):
        s.noted("failed", 20)
        assert failure(s.call, "one", "pid").reason == "app_unavailable"
        assert "this release is broken" in s.log()
        assert [s.probes.get(path).status_code for path in ("/healthz", "/readyz", "/startupz")] == [
            200,
            200,
            503,
        ]
        assert s.metric("supervisor_app_up", app="one") == 0
        (s.folder / "one.broken").unlink()
        eventually(lambda: s.app("one")["state"] == "ready")
    assert s.probes.get("/startupz").status_code == 200


def test_an_operators_restart_skips_the_back_off(serve):
    s = serve(ONE + 'max_backoff = "1h"', start=False)
    (s.folder / "one.broken").touch()
    s.start()
    for _ in range(14):
        with pytest.raises(Exception, match="did not start"):
            s.restart("one")
    eventually(lambda: "trying again in 819.2 s" in s.log() or "trying again in 1638.4 s" in s.log())
    (s.folder / "one.broken").unlink()
    assert s.restart("one")["state"] == "ready"


def test_an_import_that_hangs_is_shown_and_delays_no_other_app(serve):
    s = serve(ONE + 'start_timeout = 8\n[apps.other]\napp = "sample:app"', start=False)
    (s.folder / "one.slow").touch()
    s.start(wait=False)
    assert s.call("other", "echo", 1) == 1
    error = eventually(lambda: s.app("one")["start_error"])
    assert "start_timeout of 8 s" in error
    assert "wait_at" in error


def test_calls_wait_for_the_first_start(serve):
    s = serve(ONE, start=False)
    (s.folder / "one.slow").touch()
    s.start(wait=False)
    calls = [
        background(s.call, "one", "echo", 1),
        background(lambda: s.http.post("/one/echo", json=1).json()),
    ]
    assert failure(s.call, "one", "echo", 1, timeout=0.1).reason == "deadline_exceeded"
    eventually(lambda: s.app("one")["calls_waiting"] == 2)
    s.open_gate("import")
    assert [call.result() for call in calls] == [1, 1]


def test_ten_restarts_at_once_leave_one_worker(pair):
    s = pair(NAMED)
    for restart in [background(s.restart, "one") for _ in range(10)]:
        assert restart.result()["pid"]
    pids = {int(line.split()[1]) for line in s.notes("one.life")}
    eventually(lambda: list(filter(alive, pids)) == [s.app("one")["pid"]])


def test_a_third_drain_waits_for_room_and_delays_no_other_app(serve):
    s = serve(ONE + '[apps.other]\napp = "sample:app"')
    calls = []
    for gate in "ab":
        calls.append(background(s.call, "one", "wait", gate))
        s.noted(gate)
        serving = s.restart("one")["pid"]
    third = background(s.restart, "one")
    eventually(lambda: s.app("one")["state"] == "restarting")
    assert s.restart("other")["state"] == "ready"
    assert (third.done(), s.app("one")["pid"]) == (False, serving)
    s.open_gate("a")
    assert third.result()["pid"] != serving
    s.open_gate("b")
    assert len({call.result() for call in calls}) == 2


def test_a_recovery_ends_no_drain(pair):
    s = pair("strand_timeout = 0.3")
    calls = []
    for gate in "ab":
        calls.append(background(s.call, "one", "wait", gate))
        s.noted(gate)
        serving = s.restart("one")["pid"]
    s.call("one", "give_up", "never")
    s.replaced("one", serving)
    for gate, call in zip("ab", calls, strict=True):
        s.open_gate(gate)
        assert call.result() == int(s.notes(gate)[0])


def test_an_exclusive_app_stops_before_it_starts(pair):
    s = pair(NAMED + "exclusive = true")
    with s.load("one", same_pid=False):
        for _ in range(5):
            s.restart("one")
    assert [line.split()[0] for line in s.notes("one.life")] == ["start", "stop"] * 5 + ["start"]


def test_workers_inherit_the_temporary_folder_and_leave_it_alone(serve, tmp_path):
    s = serve(ONE + 'pass_env = ["SCRATCH"]', env={"TMPDIR": str(tmp_path)})
    assert s.call("one", "about")["env"]["TMPDIR"] == str(tmp_path)
    (tmp_path / "session").touch()
    s.restart("one", force=True)
    s.stop()
    assert [path.name for path in tmp_path.iterdir()] == ["session"]


def test_an_idle_app_stops_and_a_call_starts_it(pair):
    s = pair("idle_timeout = 0.3")
    first = s.call("one", "pid")
    eventually(lambda: s.app("one")["state"] == "idle" and not alive(first))
    assert s.metric("supervisor_app_up", app="one") == 1
    call = background(s.call, "one", "wait", "gate")
    eventually(lambda: s.app("one")["uptime_seconds"] > 1)
    assert s.app("one")["state"] == "ready"
    s.open_gate("gate")
    assert call.result() != first
    assert s.app("one")["restarts"] == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_drains_running_and_queued_calls(serve, number):
    s = serve(ONE)
    worker, family = s.app("one")["pid"], psutil.Process(s.process.pid).children(recursive=True)
    calls = [background(s.call, "one", "plain_wait", "gate") for _ in range(3)]
    calls.append(background(lambda: s.http.post("/one/wait", json="gate").json()))
    eventually(lambda: s.app("one")["calls_in_flight"] == 4)
    s.process.send_signal(number)
    eventually(lambda: s.probes.get("/readyz").status_code == 503)
    s.open_gate("gate")
    assert [call.result() for call in calls] == [worker] * 4
    assert s.process.wait(60) == 0
    eventually(lambda: not any(alive(child.pid) for child in family))
    assert s.notes("one.life")[-1] == f"stop {worker}"


def test_shutdown_waits_for_replies_that_are_still_being_written(serve):
    s = serve(ONE)
    request = CallRequest(app="one", handler="sized", payload=b"30000000").SerializeToString()
    with grpc.insecure_channel(s.listeners["grpc"], [("grpc.max_receive_message_length", -1)]) as channel:
        unread = channel.unary_stream("/app_supervisor.v1.Gateway/Stream")(request)
        eventually(lambda: s.app("one")["calls_total"])
        s.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            s.process.wait(1)
        assert [len(CallResponse.FromString(reply).payload) for reply in unread] == [30_000_000]
    assert s.process.wait(60) == 0


def test_a_stubborn_app_cannot_hold_up_shutdown(serve):
    s = serve(ONE + 'drain_timeout = 0.5\nhang_timeout = "1h"')
    worker = s.app("one")["pid"]
    s.call("one", "become_stubborn")
    call = background(s.call, "one", "hold_gil", timeout=3000)
    s.noted("gil")
    s.process.terminate()
    assert s.process.wait(60) == 0
    assert call.exception().reason == "worker_lost"
    assert not alive(worker)


def test_sigkill_of_the_front_takes_everything_along(serve, tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    ports = "".join(f'{name} = "{free_address()}"\n' for name in ("grpc", "http", "metrics"))
    s = serve(ONE + 'hang_timeout = "1h"\n[apps.two]\napp = "forking:app"', ports=ports, env=env)
    pids = s.call("two", "descendants") + [
        child.pid for child in psutil.Process(s.process.pid).children(recursive=True)
    ]
    (run_folder,) = tmp_path.iterdir()
    background(s.call, "one", "hold_gil")
    s.noted("gil")
    s.process.kill()
    eventually(lambda: not any(map(alive, pids)))
    again = serve(ONE, folder=s.folder, ports=ports, env=env)
    assert (again.listeners, again.call("one", "echo", 1)) == (s.listeners, 1)
    assert not run_folder.exists()


def test_a_second_supervisor_refuses_to_start(serve):
    s = serve(ONE)
    result = s.cli("serve")
    assert (result.returncode, "another supervisor" in result.stderr) == (1, True)
    for taken in s.listeners:
        ports = "".join(
            f'{name} = "{at if name == taken else "127.0.0.1:0"}"\n' for name, at in s.listeners.items()
        )
        result = serve(ONE, start=False, ports=ports).cli("serve")
        assert result.returncode == 1
        assert f"server.{taken}: can't listen on {s.listeners[taken]}" in result.stderr
    assert s.json("status")["listeners"] == s.listeners


def test_killing_a_template_and_its_spare_harms_no_worker(pair):
    s = pair()
    workers = {app["pid"] for app in s.status()["apps"]}

    def others():
        return [child for child in s.front.children() if child.pid not in workers]

    with s.load("one"):
        eventually(lambda: len(others()) == 4)
        s.kill_children(but=workers)
        eventually(lambda: not others())
    failure(s.call, "one", "crash")
    assert s.call("one", "pid") not in workers


def test_two_hundred_restarts_leave_the_front_flat(pair):
    s = pair()
    front = s.front

    def restart(times):
        replaced = set()
        for _ in range(times):
            replaced.add(psutil.Process(s.call("one", "pid")))
            s.restart("one")
            s.call("one", "plain_echo", 1)
        # An old worker must not be counted in place of the spare, which is forked a little later.
        eventually(lambda: len(children := front.children()) == 6 and replaced.isdisjoint(children))
        return front.num_fds(), front.num_threads(), front.memory_info().rss

    fds, threads, memory = restart(40)
    _, threads_after, memory_after = restart(200)
    eventually(lambda: front.num_fds() <= fds + 2)
    assert threads_after <= threads + 6
    assert memory_after <= memory + (8 << 20)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a PID namespace")
def test_as_pid_1_it_leaves_no_zombies(serve):
    s = serve('[apps.one]\napp = "forking:app"', start=False)
    s.start(command=["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", SUPERVISOR, "serve"])
    (parent,), front = psutil.Process(s.process.pid).children(), s.front
    s.call("one", "descendants")
    s.restart("one")
    eventually(
        lambda: (
            len(front.children(recursive=True)) == 5  # two templates, a spare, the sentinel, the worker
            and all(alive(child.pid) for child in parent.children(recursive=True))
        )
    )
    front.kill()
    s.incident("(front)")
    eventually(lambda: len(parent.children(recursive=True)) == 6)
    parent.terminate()
    assert s.process.wait(60) == 0


def test_a_deep_state_folder_and_state_dir_on_the_command_line(serve):
    s = serve(ONE, start=False)
    state = s.folder / ("state" + "x" * 150)
    s.start("--state-dir", state)
    assert s.json("status")["apps"][0]["state"] == "ready"
    assert state.stat().st_mode & 0o777 == 0o700
    assert (state / "admin.sock").stat().st_mode & 0o777 == 0o600
