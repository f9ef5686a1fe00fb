"""Upgrades between installed releases, many in a row, and on systemd's sockets."""

import contextlib
import re
import shutil
import subprocess
import sys

import psutil

from harness import ROOT, SUPERVISOR, eventually, free_port
from programs import listens, sh, virtualenv
from upgrading import PAIR, on_every_listener

PACKAGED = ("pyproject.toml", "README.md", "LICENSE", "supervisor", "worker", "protos")


def wheel(folder, version):
    """Of the project as it is, under another number, and with a word of its own in an error."""
    (source := folder / version).mkdir()
    sh("cp", "-r", *PACKAGED, source, cwd=ROOT)
    project = source / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^version = ".*"', f'version = "{version}"', project.read_text()))
    errors = source / "protos/app_protos/errors.py"
    errors.write_text(
        errors.read_text().replace("self.message = message", f'self.message = "{version} " + message')
    )
    sh(sys.executable, "-m", "build", "--wheel", "--outdir", source, source)
    return next(source.glob("*.whl"))


def test_between_two_installed_releases_under_load(serve, tmp_path):
    old, new = wheel(tmp_path, "1.0"), wheel(tmp_path, "2.0")
    python = virtualenv(tmp_path / "venv", old)
    s = serve(PAIR, start=False)
    s.start(command=[python.with_name("supervisor"), "serve"], cwd=tmp_path)
    s.may_log_front_stacks = True

    def release():
        return s.http.post("/missing/handler").json()["message"].split()[0]

    sh(python, "-m", "pip", "install", "-q", new)
    s.front.kill()
    s.incident("(front)")
    assert release() == "1.0", "a recovery runs the release that was serving"
    with on_every_listener(s):
        assert (s.json("upgrade")["version"], release()) == ("2.0", "2.0")
        shutil.rmtree(next(tmp_path.glob("venv/lib/*/site-packages/app_supervisor/doors")))
        assert "No module named 'app_supervisor.doors'" in s.cli("upgrade").stderr
        sh(python, "-m", "pip", "install", "-q", old)
        assert (s.json("upgrade")["version"], release()) == ("1.0", "1.0")


def test_fifty_upgrades_leave_memory_and_descriptors_flat(serve):
    s = serve(PAIR)
    parent = psutil.Process(s.process.pid)

    def upgrade(times):
        with on_every_listener(s):
            for _ in range(times):
                s.upgrade()
        eventually(lambda: len(s.fronts()) == 1)
        return parent.memory_info().rss, parent.num_fds(), s.front.memory_info().rss, s.front.num_fds()

    memory, fds, front_memory, front_fds = upgrade(2)
    memory_after, _, front_memory_after, _ = upgrade(50)
    assert memory_after <= memory + (256 << 10) and front_memory_after <= front_memory * 1.1
    eventually(lambda: parent.num_fds() <= fds and s.front.num_fds() <= front_fds + 2)
    assert len(list((s.folder / ".supervisor").glob("*.sock"))) == 1


@contextlib.contextmanager
def activated(s, *options):
    """systemd-socket-activate runs the supervisor when the first client connects."""
    command = ["systemd-socket-activate", *options, "-E", "SCRATCH", SUPERVISOR, "serve", "--apps", s.file]
    with subprocess.Popen(command, env=s.env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_sockets_from_systemd_by_name_and_by_port(serve):
    named, by_port = free_port(), free_port()
    s = serve(PAIR, start=False, ports=f'grpc = "127.0.0.1:{by_port}"\nmetrics = "127.0.0.1:0"\n')
    sockets = ["-l", f"127.0.0.1:{named}", "-l", f"127.0.0.1:{by_port}", "--fdname=http:supervisor.socket"]
    connect = f"(until curl -s -d 7 -o {s.folder}/first 127.0.0.1:{named}/one/echo; do sleep 0.05; done) &"
    s.start(
        command=[
            *("sh", "-c", f'{connect} exec "$0" "$@"', "systemd-socket-activate", *sockets),
            *("-E", "SCRATCH", SUPERVISOR, "serve"),
        ]
    )
    assert eventually(lambda: (s.folder / "first").exists() and (s.folder / "first").read_text()) == "7"
    assert (s.listeners["http"], s.listeners["grpc"]) == (f"127.0.0.1:{named}", f"127.0.0.1:{by_port}")
    with on_every_listener(s):
        assert s.upgrade()["listeners"] == s.listeners
    s.front.kill()
    s.incident("(front)")
    assert s.http.post("/one/echo", json=1).json() == 1
    assert not [
        name
        for name in s.http.post("/one/about").json()["env"]
        if name.startswith(("LISTEN_", "SUPERVISOR_FD"))
    ]


def test_a_socket_from_systemd_that_fits_no_listener_is_named(serve):
    with activated(serve(PAIR, start=False), "-l", f"127.0.0.1:{(port := free_port())}") as process:
        eventually(lambda: listens(port))
        assert process.wait(60) == 2
        assert f"no address in [server] has the port of 127.0.0.1:{port}" in process.stderr.read()
