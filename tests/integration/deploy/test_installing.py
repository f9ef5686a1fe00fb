"""The project as users install it, and apps in environments of their own."""

import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, failure
from programs import SYSTEM_PYTHON, sh, virtualenv

WORKER = """
from app_worker import App
app = App()
@app.handler
def where() -> str:
    import app_worker, supervisor
    return f"{__file__} {supervisor.__file__}"
"""
VERSIONS = """
import importlib.metadata, importlib.util, os, sys
from collections.abc import Iterator
from pydantic import BaseModel
from app_worker import App, run_in_process, run_in_thread
app = App()
class Count(BaseModel):
    up_to: int
@app.handler
async def version(package: str) -> str:
    return await run_in_thread(importlib.metadata.version, package)
@app.handler
async def python() -> str:
    return "%d.%d" % sys.version_info[:2] if await run_in_process(os.getpid) != os.getpid() else ""
@app.handler
def own_protobuf() -> str:
    from google.protobuf import __version__, json_format, wrappers_pb2
    return json_format.Parse(f'"{__version__}"', wrappers_pb2.StringValue()).value
@app.handler
def can_import(names: list[str]) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name)]
@app.handler
def count(request: Count) -> Iterator[int]:
    yield from range(request.up_to)
@app.handler
async def echo(request: bytes) -> bytes:
    return request
@app.handler
async def hang():
    import time
    time.sleep(1000)
"""


@pytest.mark.parametrize(("source", "version"), [("wheel", "3.12"), ("git", "3.14")])
def test_it_installs_and_serves_beside_supervisord(serve, tmp_path, source, version):
    if source == "wheel":
        sh(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    else:  # a repository of the files as they are now, committed or not
        sh("git", "init", "--bare", repository := tmp_path / "project.git")
        git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
        sh(*git, "add", "--all")
        sh(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All")
        wanted = f"git+{repository.as_uri()}"
    python = virtualenv(
        tmp_path / "venv", "supervisor", wanted, python=ROOT / f".programs/{version}/bin/python"
    )
    (tmp_path / "worker.py").write_text(WORKER)
    s = serve('[apps.one]\napp = "worker:app"', start=False, directory=tmp_path)
    s.start(command=[python.with_name("supervisor"), "serve"], cwd=tmp_path)
    own, supervisords = s.call("one", "where").split()
    assert own == str(tmp_path / "worker.py")
    assert supervisords.startswith(str(tmp_path / "venv"))
    assert "All apps are well" in s.probes.get("/").text
    assert sh(python.with_name("supervisord"), "--version")


def test_apps_bring_their_own_pythons_and_conflicting_libraries(serve, tmp_path):
    ours = "{}.{}".format(*sys.version_info)
    environments = {
        "3.11": ["protobuf==3.20.3", "pydantic==2.5.0", "six==1.15.0"],
        "3.12": ["protobuf==4.21.12", "pydantic==2.5.0", "six==1.16.0"],
        "3.13": ["pydantic"],
        "3.14": ["protobuf", "pydantic", "six==1.17.0"],
    }
    tables = ""
    for version, packages in environments.items():
        folder = tmp_path / version
        (folder / "app").mkdir(parents=True)
        (folder / "app/main.py").write_text(VERSIONS)
        needed = packages if version == ours else [*packages, "ngh2==0.3.0"]
        python = virtualenv(folder / ".venv", *needed, python=ROOT / f".programs/{version}/bin/python")
        tables += f'[apps.py{version[2:]}]\napp = "app.main:app"\ndirectory = "{folder}"\n'
        tables += f'python = "{python}"\nhang_timeout = 2\n'
    s = serve(tables)
    for version, packages in environments.items():
        name = f"py{version[2:]}"
        assert s.call(name, "python") == version
        for package, _, pinned in (package.partition("==") for package in packages):
            assert s.call(name, "version", package).startswith(pinned)
        assert s.call(name, "can_import", ["app_worker", "app_supervisor", "uvloop", "psutil"]) == [
            "app_worker"
        ]
        if "protobuf" in packages[0]:
            assert s.call(name, "own_protobuf") == s.call(name, "version", "protobuf")
        assert s.call(name, "echo", large := os.urandom(20 << 20)) == large
        assert list(s.stream(name, "count", {"up_to": 3})) == [0, 1, 2]
        assert failure(list, s.stream(name, "count", {"up_to": "x"})).reason == "invalid_request"
        assert failure(s.call, name, "hang").reason == "worker_lost"
        assert "main.py" in s.incident(name)["summary"]
        assert s.call(name, "python") == version


def test_what_an_environment_lacks_comes_with_the_command_that_mends_it(serve, tmp_path):
    python = virtualenv(tmp_path / "venv", python=ROOT / ".programs/3.12/bin/python")
    (tmp_path / "main.py").write_text(WORKER)
    s = serve(f'[apps.one]\napp = "main:app"\npython = "{python}"', start=False, directory=tmp_path)
    for problem in ("Python 3.12 differs from the supervisor's", "JSON handlers need pydantic"):
        checked = s.cli("check")
        assert checked.returncode == 1 and problem in checked.stdout
        sh("sh", "-c", checked.stdout.rpartition("Run: ")[2])
    assert s.cli("check").returncode == 0


def test_user_drops_privileges(serve):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        python = virtualenv(folder / "venv", "protobuf", "pydantic", python=SYSTEM_PYTHON)
        shutil.copytree(ROOT / "tests/apps", folder / "apps")
        table = f'[apps.one]\napp = "sample:app"\npython = "{python}"\nuser = "nobody"\nhang_timeout = 1'
        s = serve(table, directory=folder / "apps", env={"SCRATCH": name})
        about, nobody = s.call("one", "about"), pwd.getpwnam("nobody").pw_uid
        assert (about["uid"], about["env"]["USER"]) == (nobody, "nobody")
        assert failure(s.call, "one", "hold_gil").reason == "worker_lost"
        assert "hold_gil" in s.incident("one")["summary"]
        assert s.call("one", "about")["uid"] == nobody
        s.stop()
