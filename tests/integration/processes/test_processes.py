"""Workers as processes: what they start, what they use, and the hosts that they run on."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from harness import SUPERVISOR, alive, background, eventually, failure

ONE = '[apps.one]\napp = "unruly:app"\nmax_backoff = 0.1\n'
TWO = '[apps.two]\napp = "unruly:app"\n'
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def both(serve_for_module):
    return serve_for_module(ONE + TWO)


@pytest.fixture
def short_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def crash(s, name="one"):
    os.kill(pid := s.app(name)["pid"], signal.SIGKILL)
    return s.replaced(name, pid)["pid"]


@pytest.mark.parametrize("where", ["loop", "pool", "executor"])
def test_a_forked_child_exits_when_it_leaves_the_apps_code(both, where):
    pid = both.call("one", "pid")
    endings = ["exit", "raise", "return"]
    assert [both.call("one", "fork", {"where": where, "ending": one}) for one in endings] == [7, 1, 0]
    both.call("one", "fork", {"where": "loop", "ending": "await"})
    assert {both.call("one", "pid") for _ in range(20)} == {pid}


@pytest.mark.parametrize("file", ["default", "own", "none"])
def test_a_crash_has_stacks_whatever_the_app_does_with_faulthandler(both, file):
    pid = both.call("one", "pid")
    assert failure(both.call, "one", "segfault", file).reason == "worker_lost"
    (incident,) = eventually(lambda: [one for one in both.incidents("one") if one["pid"] == pid])
    assert "SIGSEGV in unruly.py" in incident["summary"]
    assert file != "own" or "in segfault" in (both.folder / "crash.log").read_text()


@as_root
@pytest.mark.parametrize("command", ["su -s /bin/sh - nobody -c", "runuser -u nobody -- sh -c"])
def test_what_su_started_dies_with_its_own_worker_only(both, command):
    script = f"{command} 'env -i setsid sleep 1000 >/dev/null 2>&1 & echo $!' 2>/dev/null"
    mine, theirs = (int(both.call(name, "shell", script)) for name in ("one", "two"))
    waiting = psutil.Process(both.call("one", "start", [*command.split(), "sleep 1000"]))
    family = [waiting, *eventually(lambda: waiting.children(recursive=True))]
    crash(both)
    eventually(lambda: not any(map(alive, [mine, *(process.pid for process in family)])))
    assert alive(theirs)
    crash(both, "two")
    eventually(lambda: not alive(theirs))


def test_apps_start_and_are_cleared_up_under_a_hard_limit_on_locks(serve):
    s = serve(ONE, start=False).start(command=["prlimit", "--locks=1024", SUPERVISOR, "serve"])
    orphan = int(s.call("one", "shell", "setsid sleep 1000 >&- & echo $!"))
    crash(s)
    eventually(lambda: not alive(orphan))


@pytest.mark.parametrize("victim", ["front", "process"])
def test_descendants_die_with_a_supervisor_whose_template_was_killed_first(serve, victim):
    s = serve(ONE)
    orphan, worker = (
        int(s.call("one", "shell", "env -i setsid sleep 1000 >&- & echo $!")),
        s.call("one", "pid"),
    )
    eventually(lambda: len(s.front.children()) == 6)
    s.kill_children(but=[worker, orphan])
    eventually(lambda: len(s.front.children()) == 2)
    getattr(s, victim).kill()
    eventually(lambda: not alive(orphan) and not alive(worker))


def test_descendants_die_when_the_front_and_the_parent_are_killed_together(serve):
    s = serve(ONE)
    orphan, worker = int(s.call("one", "shell", "setsid sleep 1000 >&- & echo $!")), s.call("one", "pid")
    victims = [s.front.pid, s.process.pid]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither can clear up after the other
        for pid in victims:
            os.kill(pid, number)
    eventually(lambda: not alive(orphan) and not alive(worker))


@pytest.mark.parametrize("settings", ["", "preload_app = true"])
def test_no_other_process_holds_a_workers_link(serve, settings):
    s = serve(ONE + settings + "\n" + TWO)
    s.restart("one")
    assert "socket:" not in s.call("one", "shell", "ls -l /proc/self/fd")

    def sockets(process):
        with contextlib.suppress(FileNotFoundError):  # it has just exited, or closed one
            targets = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
            return {target for target in targets if target.startswith("socket:")}

    def each_socket_has_one_holder():
        held = list(map(sockets, [s.front, *s.front.children(recursive=True)]))
        return None not in held and sum(map(len, held)) == len(set().union(*held))

    eventually(each_socket_has_one_holder)


@pytest.mark.parametrize("settings", ["", "preload_app = true"])
def test_a_restart_survives_templates_that_die_as_it_begins(serve, settings):
    s = serve(f'[apps.one]\napp = "web:app"\n{settings}')
    worker = s.app("one")["pid"]
    for child in s.front.children():
        with contextlib.suppress(psutil.NoSuchProcess):  # git, or the brief process of a spare's fork
            if child.pid != worker:
                child.suspend()
    restart = background(s.restart, "one")
    eventually(lambda: s.app("one")["state"] == "restarting")
    s.kill_children(but=[worker])
    assert restart.result()["pid"] != worker


def test_apps_recover_after_the_temporary_folder_is_cleaned(serve, short_folder):
    s = serve(ONE + TWO + 'env = { TZ = "UTC" }', env={"TMPDIR": str(short_folder)})
    (run_folder,) = short_folder.iterdir()
    shutil.rmtree(run_folder, ignore_errors=True)
    assert s.cli("restart", "one").returncode == 0
    for file in run_folder.glob("lib/**/*.py"):
        file.unlink()
    worker = s.app("two")["pid"]
    s.kill_children(but=[s.app("one")["pid"]])
    s.replaced("two", worker)
    assert all(s.call(name, "use_tmp").startswith(str(short_folder)) for name in ("one", "two"))


def test_memory_in_files_counts_towards_max_memory(serve):
    places = ["memfd", "unlinked"]
    apps = "".join(f'[apps.{name}]\napp = "unruly:app"\nmax_memory = "80MiB"\n' for name in places)
    s = serve(apps + '[apps.mapped]\napp = "unruly:app"\nmax_memory = "150MiB"')
    s.call("mapped", "hoard", "mapped")
    for name in places:
        s.begin(name, "hoard", name).exception()
    assert [s.incident(name)["reason"] for name in places] == ["memory"] * 2
    assert 100 << 20 < s.app("mapped")["memory_bytes"] < 150 << 20, "a file that is mapped counts once"


def test_nice_and_cpus_apply_to_a_worker_and_its_children(serve):
    cpu, nice = max(os.sched_getaffinity(0)), min(19, os.nice(0) + 5)
    s = serve(f"{ONE}nice = {nice}\ncpus = [{cpu}]\n{TWO}")
    for _ in range(3):
        assert s.call("one", "shell", "nice; nproc").split() == [str(nice), "1"]
        assert os.sched_getaffinity(crash(s)) == {cpu}
    assert s.front.nice() == os.nice(0)
    other = s.call("two", "pid")
    assert (psutil.Process(other).nice(), os.sched_getaffinity(other)) == (
        os.nice(0),
        os.sched_getaffinity(0),
    )
    s.write(f"{ONE}cpus = [100000]")
    assert "apps.one.cpus: the supervisor may use only the CPUs" in s.cli("check").stderr


def test_cpu_time_includes_dead_descendants_and_dead_workers(serve):
    s = serve(ONE + TWO)
    s.call("one", "burn_in_an_orphan", 0.5)
    eventually(lambda: s.app("one")["cpu_seconds"] >= 0.5)
    counted = s.app("one")["cpu_seconds"]
    crash(s)
    eventually(lambda: not s.app("one")["draining_pids"])
    assert s.app("one")["cpu_seconds"] >= counted
    assert s.app("one")["cpu_seconds"] < counted + 0.5, "the orphan was counted twice"
    assert s.app("two")["cpu_seconds"] < counted


@pytest.mark.parametrize("settings", ["", "preload_app = true"])
def test_failed_starts_leave_nothing_behind(serve, tmp_path, settings):
    (tmp_path / "broken.py").write_text(
        "import os, subprocess\n"
        "child = subprocess.Popen(['sleep', '1000'], start_new_session=True)\n"
        "with open(os.environ['SCRATCH'] + '/children.notes', 'a') as file: print(child.pid, file=file)\n"
        "raise ValueError"
    )
    s = serve(f'[apps.one]\napp = "broken:app"\nmax_backoff = 0.01\n{settings}', directory=tmp_path)
    s.noted("children", 3)
    before = s.front.num_fds()
    children = s.noted("children", 25)
    assert s.front.num_fds() <= before + 16
    assert not any(alive(int(pid)) for pid in children[:-1])


def test_commands_find_the_supervisor_after_a_configmap_is_swapped(serve):
    s = serve(ONE, start=False)

    def swap(version, text):
        (s.folder / version).mkdir()
        (s.folder / version / "apps.toml").write_text(text)
        (s.folder / "..new").symlink_to(version)
        (s.folder / "..new").replace(s.folder / "..data")

    swap("..1", text := s.file.read_text())
    s.file.unlink()
    s.file.symlink_to("..data/apps.toml")
    s.start("--state-dir", s.folder / "state")
    swap("..2", text + TWO)
    shutil.rmtree(s.folder / "..1")
    assert s.json("reload")["added"] == ["two"]
