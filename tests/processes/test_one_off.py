"""`supervisor run`, with no supervisor serving."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from harness import SUPERVISOR, run

APPS = """
[apps.shop]
app = "shop:app"
directory = "site"
env_file = "secrets"
env = { COLOUR = "red" }
pass_env = ["KEPT"]
nice = 19
"""


@pytest.fixture
def apps(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "secrets").write_text("KEY=from the file")
    (tmp_path / "apps.toml").write_text(APPS)
    return tmp_path / "apps.toml"


def test_the_program_has_the_apps_environment_and_the_callers_pipes(apps):
    script = """if True:
        import json, os, sys
        print(json.dumps([sys.executable, os.getcwd(), os.nice(0), input(), sys.argv[1:], dict(os.environ)]))
        sys.exit(7)"""
    env = os.environ | {"KEPT": "1", "DROPPED": "1", "TERM": "vt100", "SUPERVISOR_TOKEN": "secret"}
    done = run("run", "shop", "--apps", apps, "--", "python", "-c", script, "--", "-h", input="hi", env=env)
    python, directory, nice, line, words, seen = json.loads(done.stdout)
    assert os.path.dirname(python) == os.path.dirname(sys.executable)
    assert (done.returncode, directory, nice) == (7, str(apps.parent / "site"), 19)
    assert (line, words) == ("hi", ["--", "-h"])
    assert {"KEY": "from the file", "COLOUR": "red", "KEPT": "1", "TERM": "vt100"}.items() <= seen.items()
    assert not {"DROPPED", "SUPERVISOR_TOKEN", "GRPC_ENABLE_FORK_SUPPORT"} & seen.keys()


def test_it_is_the_same_process_with_the_terminal_and_its_signals(apps):
    ours, theirs = pty.openpty()
    script = "test -t 0 && echo $$ $(grep SigIgn /proc/self/status) && exec sleep 600"
    command = [SUPERVISOR, "run", "shop", "--apps", apps, "--", "sh", "-c", script]
    with open(ours, "rb") as terminal, subprocess.Popen(command, stdin=theirs, stdout=theirs) as process:
        os.close(theirs)
        pid, _, ignored = terminal.readline().split()
        process.terminate()
    assert (int(pid), process.returncode) == (process.pid, -signal.SIGTERM)
    assert not int(ignored, 16) & 1 << signal.SIGPIPE - 1


@pytest.mark.parametrize(
    ("app", "program", "code", "message"),
    [
        ("shop", "manage.py", 127, "write ./manage.py"),
        ("shop", "./manage.py", 126, "manage.py is not executable"),
        ("shop", "./from-windows", 126, "the interpreter that it names is missing"),
        ("shops", "true", 2, "there is no app 'shops'"),
    ],
)
def test_what_cannot_run_is_explained(apps, app, program, code, message):
    (apps.parent / "site/manage.py").touch()
    (apps.parent / "site/from-windows").write_bytes(b"#!/bin/sh\r\n")
    (apps.parent / "site/from-windows").chmod(0o755)
    done = run("run", app, "--apps", apps, "--", program)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr
