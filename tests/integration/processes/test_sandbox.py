"""gVisor has a kernel of its own, with fewer resource limits and a smaller /proc."""

import subprocess
import sys

from harness import ROOT

INSIDE = """
import os, signal, sys, tempfile
from pathlib import Path
from harness import Supervisor, alive, eventually, failure

apps = '[apps.one]\\napp = "unruly:app"\\nnice = 3\\nmax_memory = "1GiB"\\n[apps.web]\\napp = "web:app"'
signal.signal(signal.SIGALRM, lambda *_: print(s.log(), flush=True) or os._exit(1))  # which ends the sandbox
signal.alarm(100)
s = Supervisor(Path(tempfile.mkdtemp()), apps)
s.start()
try:
    assert [app["state"] for app in s.status()["apps"]] == ["ready", "ready"]
    orphan = int(s.call("one", "shell", "setsid sleep 100 >&- & echo $!"))
    assert s.call("one", "use_tmp")
    eventually(lambda: s.app("one")["memory_bytes"])
    os.kill(pid := s.call("one", "pid"), signal.SIGKILL)
    s.replaced("one", pid)
    eventually(lambda: not alive(orphan))
    assert failure(s.call, "one", "segfault", "default").reason == "worker_lost"
    eventually(lambda: "SIGSEGV in unruly.py" in s.log())
    assert s.restart("web")["state"] == "ready"
    assert "Traceback" not in s.log()
finally:
    s.stop()
    print(s.log())
print("it all worked")
"""


def test_apps_start_and_recover_under_gvisor(tmp_path):
    command = [
        "runsc",
        "--root",
        tmp_path,
        "--network=none",
        "--ignore-cgroups",
        "do",
        "--cwd",
        ROOT / "tests/support",
    ]
    result = subprocess.run(
        [*command, sys.executable, "-c", INSIDE], capture_output=True, text=True, timeout=600
    )
    assert "it all worked" in result.stdout, result.stdout + result.stderr
