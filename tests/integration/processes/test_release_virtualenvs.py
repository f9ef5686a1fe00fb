"""A release that has its own virtualenv is whole, whatever becomes of the `current` link."""

import os
import signal
import venv

import pytest

from harness import eventually

SHOP = """
import library
from app_worker import App
app = App()

@app.handler
def version() -> bytes:
    return library.VERSION.encode()
"""
MAILER = "import library, os, time; print('mailer', os.getpid(), 'has', library.VERSION); time.sleep(600)"
APPS = f"""
[apps.shop]
app = "shop:app"
python = "current/.venv/bin/python"
[apps.mailer]
command = ["python", "-c", "{MAILER}"]
part_of = "shop"
"""


def release(root, name, source, library):
    venv.create(root / name / ".venv", symlinks=True)
    (installed,) = (root / name).glob(".venv/lib/*/site-packages")
    (installed / "library.py").write_text(library)
    (root / name / source).mkdir(exist_ok=True)
    (root / name / source / "shop.py").write_text(SHOP)
    (root / "next").symlink_to(name)
    (root / "next").replace(root / "current")


def versions_after_a_crash(s):
    """The templates die too, so that the recovery needs a new interpreter."""
    pids = {name: s.app(name)["pid"] for name in ("shop", "mailer")}
    s.kill_children(but=pids.values())
    for name, pid in pids.items():
        os.kill(pid, signal.SIGKILL)
        pids[name] = s.replaced(name, pid)["pid"]
    said = f"mailer {pids['mailer']} has "
    return s.call("shop", "version").decode(), eventually(lambda: s.log().partition(said)[2])[:3]


@pytest.mark.parametrize("source", [".", "src"])
def test_recoveries_and_rollbacks_use_the_virtualenv_of_their_release(serve, tmp_path, source):
    release(tmp_path, "1", source, "VERSION = 'one'")
    s = serve(APPS, folder=tmp_path, directory=f"current/{source}")

    release(tmp_path, "2", source, "raise ImportError('half installed')")
    assert "half installed" in s.cli("restart", "shop").stderr
    assert versions_after_a_crash(s) == ("one", "one")

    release(tmp_path, "3", source, "VERSION = 'two'")
    assert s.cli("restart", "shop").returncode == 0
    eventually(lambda: s.app("mailer")["state"] == "ready" and "has two" in s.log())
    assert versions_after_a_crash(s) == ("two", "two")

    assert s.cli("rollback", "shop").returncode == 0
    eventually(lambda: s.app("mailer")["state"] == "ready")
    assert versions_after_a_crash(s) == ("one", "one")
