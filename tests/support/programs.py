"""Start other people's programs for a test, on loopback, and end them with it."""

import contextlib
import os
import socket
import subprocess
import sys

from harness import ROOT, eventually

OWN_APPS = ROOT / "tests/integration/apps"
# Debian's: unlike one under a home folder, every user can run it.
SYSTEM_PYTHON = "/usr/bin/python3"


def sh(*command, **options):
    """Its output. It must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextlib.contextmanager
def server(*command, port, host="127.0.0.1", env=None):
    with subprocess.Popen(list(map(str, command)), env=os.environ | (env or {})) as process:
        try:
            eventually(lambda: listens(port, host) or process.poll() is not None, 120)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


def virtualenv(folder, *packages, python=sys.executable):
    """Returns its interpreter."""
    sh(python, "-m", "venv", folder)
    if packages:
        sh(folder / "bin/pip", "install", "-q", *packages)
    return folder / "bin/python"
