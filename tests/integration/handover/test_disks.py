"""A disk that is full or read-only, with both the state folder and the temporary folder on it."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import APPS, SUPERVISOR, alive, eventually, failure
from upgrading import VERSIONED

APPS_FILE = """
[apps.one]
app = "versioned:app"
directory = "{directory}"
exclusive = true
[apps.other]
app = "sample:app"
"""


class Disk:
    """A small tmpfs, in a mount namespace of its own."""

    def __init__(self, path, holder):
        self.path = path
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount"]
        self.from_outside = Path(f"/proc/{holder.pid}/root{path}")

    def fill(self):
        with contextlib.suppress(OSError), open(self.from_outside / "filler", "wb", 0) as file:
            while True:
                file.write(bytes(4096))
        with contextlib.suppress(OSError):
            for number in range(2000):  # and its inodes
                (self.from_outside / f"filler{number}").touch()

    def make_read_only(self):
        # The kernel refuses while a file is open for writing, as the history is just after a start.
        command = [*self.enter, "mount", "-o", "remount,ro", self.path]
        eventually(lambda: subprocess.run(command).returncode == 0)


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m,nr_inodes=2000 none "$0" && mkdir "$0/tmp" && echo ready && exec cat'
    command = ["unshare", "--mount", "sh", "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield Disk(path, holder)


@pytest.fixture
def s(disk, serve, tmp_path):
    def edit(version, start="pass"):
        (tmp_path / "versioned.py").write_text(VERSIONED.format(version=version, start=start))

    def cli(*arguments):
        command = [*disk.enter, SUPERVISOR, *arguments, "--apps", s.file]
        return subprocess.run(command, env=s.env, capture_output=True, text=True, timeout=120)

    edit(1)
    env = {"PYTHONPATH": str(APPS), "TMPDIR": str(disk.path / "tmp")}
    s = serve(APPS_FILE.format(directory=tmp_path), env=env, start=False)
    (s.folder / "state").symlink_to(disk.from_outside / "state")
    s.edit, s.cli = edit, cli
    # The file does not name the state folder, so commands must find it through the temporary folder.
    return s.start("--state-dir", disk.path / "state", command=[*disk.enter, SUPERVISOR, "serve"])


@pytest.mark.parametrize("spoil", [Disk.fill, Disk.make_read_only])
def test_workers_and_fronts_are_recovered_and_commands_work(s, disk, spoil):
    run_folders = os.listdir(disk.from_outside / "tmp")
    spoil(disk)
    s.edit(2)
    for _ in range(2):
        assert failure(s.call, "other", "crash").reason == "worker_lost"
        assert s.call("other", "echo", 1) == 1
        (front := s.front).kill()
        eventually(lambda front=front: not alive(front.pid))
        eventually(lambda front=front: s.incident("(front)")["pid"] == front.pid)
        assert s.call("one", "version") == 1
    # tempfile would have turned to another disk, which a host may not have.
    assert f"{disk.path}/tmp/{run_folders[0]}/" in json.dumps([one.cmdline() for one in s.front.children()])
    s.json("restart", "one")
    assert s.call("one", "version") == 2


def test_an_upgrade_with_too_little_room_says_so_and_changes_nothing(s, disk):
    front, stats = s.front, os.statvfs(disk.from_outside)
    (disk.from_outside / "filler").write_bytes(bytes(stats.f_bavail * stats.f_frsize - 100_000))
    result = s.cli("upgrade")
    assert "No space left on device" in result.stderr and "Traceback" not in result.stderr
    assert (s.call("one", "version"), s.front, len(os.listdir(disk.from_outside / "tmp"))) == (1, front, 1)


@pytest.mark.parametrize("spoil", [Disk.fill, Disk.make_read_only])
def test_a_failed_upgrade_is_rolled_back(s, disk, spoil):
    spoil(disk)
    s.edit(2, start="raise ValueError('no database')")
    result = s.cli("upgrade")
    assert result.returncode == 1 and "rolled back" in result.stderr, result.stderr
    assert s.call("one", "version") == 1
    s.edit(3)
    s.json("upgrade")
    assert s.call("one", "version") == 3
