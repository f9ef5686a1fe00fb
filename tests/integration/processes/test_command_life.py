"""One process of a `command`: how it starts, what it inherits, how it is found hung, and how it ends."""

import json
import os
import pwd
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from harness import APPS, SUPERVISOR, alive, background, eventually
from programs import SYSTEM_PYTHON

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def chore(function, settings=""):
    return f'[apps.one]\ncommand = ["python", "chore.py", "{function}"]\n{settings}\n'


def place(comment, function):
    lines = (APPS / "chore.py").read_text().splitlines()
    return f"chore.py:{next(at for at, line in enumerate(lines, 1) if comment in line)} {function}"


def helpers(s):
    return list(map(int, s.noted("helpers", 2)[:2]))


def test_a_command_starts_clean_and_nothing_of_ours_stays_with_it(serve):
    def as_under_nohup():
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    cpu = min(os.sched_getaffinity(0))
    table = f'[apps.one]\ncommand = ["sleep", "600"]\nnice = 19\ncpus = [{cpu}]\nenv = {{ A = "b c" }}'
    s = serve(table, start=False, env={"SUPERVISOR_ADMIN_TOKEN": "a secret", "WATCHDOG_USEC": "5"})
    s.start(preexec_fn=as_under_nohup)
    process = psutil.Process(s.app("one")["pid"])
    assert (process.cmdline(), process.parent(), process.cwd()) == (["sleep", "600"], s.front, str(APPS))
    assert (process.nice(), process.cpu_affinity(), os.getsid(process.pid)) == (19, [cpu], process.pid)
    assert sorted(os.listdir(f"/proc/{process.pid}/fd")) == ["0", "1", "2"]
    status = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    # The C library keeps two signals from programs. Its posix_spawn, which make uses, leaves them ignored.
    usable = sum(1 << number - 1 for number in signal.valid_signals())
    assert int(status["SigIgn"], 16) & usable == int(status["SigBlk"], 16) == 0
    env = process.environ()
    assert (env["A"], env["PATH"].split(":")[0]) == ("b c", os.path.dirname(SUPERVISOR))
    assert [name for name in env if name.startswith(("SUPERVISOR", "WATCHDOG"))] == ["SUPERVISOR_MARK"]
    # git is asked for the release's commit, and is a third child meanwhile.
    (sentinel,) = set(eventually(lambda: len(children := s.front.children()) == 2 and children)) - {process}
    assert sentinel.memory_full_info().uss < 1 << 20


@as_root
def test_a_command_runs_as_its_user_and_may_write_to_dev_stdout(serve):
    words = ["sh", "-c", "echo I am $(id -un) >/dev/stdout; exec sleep 600"]
    s = serve(f'[apps.one]\ncommand = {json.dumps(words)}\nuser = "nobody"\nnice = -1', directory="/")
    process = psutil.Process(s.app("one")["pid"])
    assert (set(process.uids()), process.nice()) == ({pwd.getpwnam("nobody").pw_uid}, -1)
    eventually(lambda: "I am nobody" in s.log())


def test_each_way_of_not_starting_says_what_happened(serve):
    cases = {
        'command = ["no-such-program"]': "there is no program no-such-program",
        'command = ["./chore.py"]': "chore.py is not executable",
        'command = ["sh", "-c", "echo no; exit 3"]': "code 3 as it started. Its last output:\nno",
        'command = ["true"]': "a command must keep running",
        'command = ["sh", "-c", "setsid sleep 600 & echo $! >>$SCRATCH/daemon.notes"]': "into the background",
        'command = ["sleep", "600"]\nhealth = ["./nothing"]': "its health check can't be run",
        'command = ["sleep", "600"]\nhealth = ["false"]\nstart_timeout = 3': "the check exited with code 1",
    }
    s = serve("".join(f"[apps.a{at}]\n{case}\nrequired = false\n" for at, case in enumerate(cases)))
    for at, expected in enumerate(cases.values()):
        assert expected in s.app(f"a{at}")["start_error"]
    assert not alive(int(s.notes("daemon")[0]))


def test_ready_starts_a_command_whose_health_has_not_passed(serve):
    s = serve(chore("idle", 'health = ["false"]\nhealth_interval = 600'))
    assert s.app("one")["state"] == "ready"


@pytest.mark.skipif(not shutil.which("systemd-notify"), reason="needs systemd")
def test_systemds_own_client_is_heard(serve):
    words = ["sh", "-c", "systemd-notify --ready; echo it gave $?; exec sleep 600"]
    s = serve(f'[apps.one]\ncommand = {json.dumps(words)}\nhealth = ["false"]\nhealth_interval = 600')
    assert s.app("one")["state"] == "ready"
    eventually(lambda: "it gave 0" in s.log())


def test_a_crash_leaves_an_incident_with_the_last_output_and_no_orphan(serve):
    s = serve(chore("with_helpers"))
    s.noted("started")  # a second of life makes it ready too, however little it has done
    os.kill(pid := s.app("one")["pid"], signal.SIGKILL)
    s.replaced("one", pid)
    assert not any(map(alive, helpers(s)))
    incident = s.incident("one")
    assert (incident["reason"], incident["summary"]) == ("crashed", "the command was killed by SIGKILL")
    assert incident["log"][-1].endswith("an unflushed line")


@pytest.mark.parametrize("lasting", [False, True])
def test_a_crash_while_the_front_has_no_descriptors_leaves_nothing_beside_the_next_copy(serve, lasting):
    script = """
        cd $SCRATCH; touch left.notes
        for pid in $(cat left.notes); do grep -q sleep /proc/$pid/cmdline && echo $pid >>overlap.notes; done
        setsid sleep 600 & echo $! >>left.notes
        exec sleep 600
    """
    # Outside any repository, since the exit of git would also set off a search.
    s = serve(f"[apps.one]\ncommand = {json.dumps(['sh', '-c', script])}", directory="/")
    pid, front = s.app("one")["pid"], s.front
    s.noted("left")
    limits = front.rlimit(resource.RLIMIT_NOFILE)
    front.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: f"can't look for what process {pid} left" in s.log())
    if lasting:  # until the front has given up, and tries the next copy
        eventually(lambda: "failed to start" in s.log())
    front.rlimit(resource.RLIMIT_NOFILE, limits)
    s.noted("left", 2)
    assert not s.notes("overlap")


def test_a_restart_signals_the_program_alone_and_waits_for_it(serve):
    s = serve(chore("finishes_its_job", 'stop_signal = "USR1"'))
    s.noted("started")
    restart = background(s.restart, "one")
    s.noted("finish")
    time.sleep(0.3)  # for a wrong kill or start to show
    assert (s.notes("signals"), len(s.notes("started"))) == (["SIGUSR1"], 1)
    assert all(map(alive, helpers(s)))
    s.open_gate("finish")
    assert restart.result()["pid"] == int(s.noted("started", 2)[1])
    assert not any(map(alive, helpers(s)))
    assert not s.incidents()


def test_a_program_that_will_not_stop_is_killed_with_its_tree(serve):
    s = serve(chore("stubborn", "drain_timeout = 0.3"))
    s.noted("started")
    pid = s.app("one")["pid"]
    assert s.cli("stop", "one").returncode == 0
    assert not any(map(alive, [pid, *helpers(s)]))
    eventually(lambda: "did not exit in time after SIGTERM" in s.log())


@pytest.mark.parametrize("lost", ["front", "parent", "both"])
def test_nothing_outlives_a_killed_supervisor(serve, lost):
    s = serve(chore("with_helpers"))
    tree, front, parent = [s.app("one")["pid"], *helpers(s)], s.front.pid, s.process.pid
    # The front goes first, since its parent's death would wake it.
    victims = {"front": [front], "parent": [parent], "both": [front, parent]}[lost]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither can clear up after the other
        for pid in victims:
            os.kill(pid, number)
    eventually(lambda: not any(map(alive, tree)))


@as_root
def test_missed_progress_is_a_hang_whose_incident_names_each_process(serve):
    s = serve(chore("hangs", "progress_timeout = 2"))
    pid, child = s.app("one")["pid"], s.noted("child")[0]
    assert s.noted("watchdog") == ["2000000"]
    in_child = place("the child's line", "stuck_in_child")
    assert in_child in s.cli("stacks", "one").stdout
    time.sleep(2.5)
    assert (s.app("one")["pid"], s.incidents()) == (pid, [])
    (s.folder / "hang").touch()
    incident = s.incident("one")
    assert incident["reason"] == "unresponsive"
    assert f"process {pid} is in " + place("the parent's line", "stuck_in_parent") in incident["summary"]
    assert f"process {child} is in {in_child}" in incident["summary"]
    s.replaced("one", pid)


@as_root
@pytest.mark.skipif(not shutil.which("setpriv"), reason="needs util-linux")
def test_stacks_say_when_py_spy_lacks_the_rights(serve):
    words = [SYSTEM_PYTHON, "-c", "import time; time.sleep(600)"]
    s = serve(f'[apps.one]\ncommand = {json.dumps(words)}\nuser = "nobody"', directory="/", start=False)
    s.start(command=["setpriv", "--bounding-set=-sys_ptrace", SUPERVISOR, "serve"])
    assert "py-spy lacks the right" in s.cli("stacks", "one").stdout


def test_one_failed_health_check_is_forgiven_and_two_are_not(serve):
    check = (
        "cd $SCRATCH; echo >>checks.notes; if rm once 2>/dev/null || test -e sick; then echo no; exit 4; fi"
    )
    s = serve(chore("idle", f'health = ["sh", "-c", "{check}"]\nhealth_interval = 0.1'))
    pid = s.app("one")["pid"]
    (s.folder / "once").touch()
    s.noted("checks", len(s.notes("checks")) + 4)
    assert (s.app("one")["pid"], s.incidents()) == (pid, [])
    (s.folder / "sick").touch()
    incident = s.incident("one")
    (s.folder / "sick").unlink()
    assert incident["summary"].startswith("its health check failed twice, and last exited with code 4")
    assert "health check: no" in incident["log"]
    s.replaced("one", pid)


@pytest.mark.parametrize("key", ["max_memory", "recycle_memory"])
def test_a_command_that_grows_is_replaced(serve, key):
    s = serve(chore("grows", f'{key} = "80MiB"'))
    pid = s.app("one")["pid"]
    s.open_gate("grow")
    s.replaced("one", pid)
    assert [one["reason"] for one in s.incidents()] == (["memory"] if key == "max_memory" else [])
