"""Only a deploy changes an app's code."""

import os
import pickle
import shutil
import signal

import pytest

from app_protos.formats import pins
from app_supervisor.processes.code import Code
from harness import eventually, failure

MAIN = """
import importlib, inspect, multiprocessing, os, pkgutil, traceback
import helper, plugins
from space import part
from app_worker import App, run_in_process
try:
    import local_settings
except ImportError:
    local_settings = None
VERSION = {version}
names = [one.name for one in pkgutil.iter_modules(plugins.__path__, "plugins.")]
found = [importlib.import_module(name).VERSION for name in names]
app = App()

@app.handler
def versions():
    return [VERSION, helper.VERSION, part.VERSION, *found, *[local_settings] * bool(local_settings)]

@app.handler
def lazy():
    import late
    return late.VERSION

@app.handler
def reloaded():
    return importlib.reload(helper).VERSION

@app.handler
async def in_children():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return [await run_in_process(helper.version), pool.apply(helper.version)]

@app.handler
def source():
    try:
        helper.fail()
    except ValueError:
        return [traceback.format_exc(), inspect.getsource(helper.fail), os.getcwd()]
"""
HELPER = "VERSION = {version}\ndef version(): return VERSION\ndef fail():\n    raise ValueError({version})\n"
ONE = '[apps.one]\napp = "main:app"\nmax_backoff = 0.1\n'
WAYS = pytest.mark.parametrize("way", ["", 'preload = ["helper"]', "preload_app = true"])


def release(folder, version):
    files = {"main.py": MAIN, "helper.py": "\n" * version + HELPER, "plugins/__init__.py": ""}
    files |= dict.fromkeys(["late.py", "space/part.py", f"plugins/p{version}.py"], "VERSION = {version}")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.format(version=version))
    return folder


def crash(s, with_templates=False):
    pid = s.app("one")["pid"]
    if with_templates:
        s.kill_children(but=[pid])
    os.kill(pid, signal.SIGKILL)
    s.replaced("one", pid)


@WAYS
def test_a_recovery_ignores_edits_and_a_restart_deploys_them(serve, tmp_path, way):
    s = serve(ONE + way, directory=release(tmp_path, 1), env={"PYTHONDONTWRITEBYTECODE": ""})
    assert s.call("one", "lazy") == 1
    release(tmp_path, 2)
    (tmp_path / "plugins/p1.py").unlink()
    (tmp_path / "local_settings.py").write_text("half copied (")
    for with_templates in (False, True):
        crash(s, with_templates)
        assert (s.call("one", "versions"), s.call("one", "lazy")) == ([1, 1, 1, 1], 1)
    assert s.call("one", "in_children") == [1, 1]
    trace, source, _ = s.call("one", "source")
    assert 'helper.py", line 5, in fail\n    raise ValueError(1)' in trace
    assert source == "def fail():\n    raise ValueError(1)\n"
    assert s.call("one", "reloaded") == 2

    assert s.cli("restart", "one").returncode == 1
    crash(s)
    assert s.call("one", "versions") == [1, 1, 1, 1]

    (tmp_path / "local_settings.py").unlink()
    s.restart("one")
    crash(s)
    assert (s.call("one", "versions"), s.call("one", "lazy")) == ([2, 2, 2, 2], 2)


@pytest.mark.long
@WAYS
def test_a_recovery_stays_in_its_release_even_once_that_is_deleted(serve, tmp_path, way):
    old, new = release(tmp_path / "1", 1), release(tmp_path / "2", 2)
    (current := tmp_path / "current").symlink_to(old)
    s = serve(ONE + way, directory=current)
    current.unlink()
    current.symlink_to(new)
    crash(s)
    assert (s.call("one", "source")[2], s.call("one", "lazy")) == (str(old), 1)
    shutil.rmtree(old)
    crash(s, with_templates=True)
    assert (s.call("one", "versions"), s.call("one", "lazy")) == ([1, 1, 1, 1], 1)
    s.restart("one")
    assert (s.call("one", "versions"), s.call("one", "source")[2]) == ([2, 2, 2, 2], str(new))


@pytest.mark.long
def test_a_lazy_import_that_failed_is_not_kept(serve, tmp_path):
    s = serve(ONE, directory=release(tmp_path, 1))
    (tmp_path / "late.py").write_text("VERSION = half_copied")
    assert failure(s.call, "one", "lazy").reason == "handler_error"
    (tmp_path / "late.py").write_text("VERSION = 3")
    crash(s)
    assert s.call("one", "lazy") == 3


FOUND_BY = {
    "its folder": "import sys\nsys.path.append('library')",
    "an editable install": """
import importlib.util, os, sys
class Finder:
    def find_spec(self, name, path, target=None):
        if name == "shop":
            return importlib.util.spec_from_file_location(name, os.path.abspath("library/shop/__init__.py"))
sys.meta_path.append(Finder())
""",
    "an import hook": """
import sys
from importlib.machinery import FileFinder, SourceFileLoader
class Loader(SourceFileLoader):
    def source_to_code(self, source, path):
        return super().source_to_code(source.replace(b"plain", b"hooked"), path)
def hook(folder):
    if "library" not in folder: raise ImportError
    return FileFinder(folder, (Loader, [".py"]))
sys.path_hooks.insert(len(sys.path_hooks) // 2, hook)
sys.path.append("library")
""",
}
USES_SHOP = """
import shop
from app_worker import App
app = App()
@app.handler
def versions():
    import shop.reports.late
    return [shop.VERSION, shop.prices.VERSION, shop.reports.late.VERSION]
"""


@pytest.mark.long
@pytest.mark.parametrize("finder", FOUND_BY)
def test_a_package_is_pinned_whole(serve, tmp_path, finder):
    def pull(version):
        shutil.rmtree(package := tmp_path / "library/shop", ignore_errors=True)
        (package / "reports").mkdir(parents=True)
        for name in (f"prices{version}", "reports/__init__", "reports/late", "__init__"):
            start = f"from . import prices{version} as prices\n" * (name == "__init__")
            (package / f"{name}.py").write_text(f"{start}VERSION = 'plain {version}'")

    pull(1)
    (tmp_path / "main.py").write_text(FOUND_BY[finder] + USES_SHOP)
    s = serve(ONE, directory=tmp_path)
    pull(2)
    crash(s)
    word = "hooked" if "hook" in finder else "plain"
    assert s.call("one", "versions") == [f"{word} 1"] * 3
    s.restart("one")
    assert s.call("one", "versions") == [f"{word} 2"] * 3


WRITES_MODULES = """
import importlib, inspect, os, pathlib, sys
import made
from app_worker import App
def write(name, value):
    pathlib.Path(f"made/{name}.py").write_text(f"def get(): return {value}")
    importlib.invalidate_caches()
for name in ("at_start", f"only_{os.getpid()}"):
    write(name, os.getpid())
    assert importlib.import_module(f"made.{name}").get() == os.getpid()
app = App()
@app.handler
def rewrite(value: int):
    write("rules", value)
    sys.modules.pop("made.rules", None)
    rules = importlib.import_module("made.rules")
    return rules.get(), inspect.getsource(rules.get).strip()
"""


@pytest.mark.long
def test_modules_that_the_app_writes_are_never_stale(serve, tmp_path):
    (tmp_path / "made").mkdir()
    for name in ("__init__", "at_start", "rules"):
        (tmp_path / f"made/{name}.py").write_text("def get(): return 0")
    (tmp_path / "main.py").write_text(WRITES_MODULES)
    s = serve(ONE, directory=tmp_path)
    for values in ((1, 2), (3, 4)):
        for value in values:
            assert s.call("one", "rewrite", value) == [value, f"def get(): return {value}"]
        crash(s)
    assert not s.app("one")["start_error"]


@pytest.mark.long
def test_an_idle_app_wakes_on_the_code_that_it_had(serve, tmp_path):
    s = serve(ONE + "idle_timeout = 0.2", directory=release(tmp_path, 1))
    eventually(lambda: s.app("one")["state"] == "idle" and not s.app("one")["draining_pids"])
    release(tmp_path, 2)
    assert s.call("one", "versions") == [1, 1, 1, 1]


def test_code_compares_contents_and_survives_pickling_and_a_torn_write(tmp_path):
    (file := tmp_path / "main.py").write_text("one")
    code = Code(str(tmp_path))
    with code.opened() as fd:
        pins.append(fd, pins.PinKind.FOLDER, str(tmp_path), b"main.py")
        pins.append(fd, pins.PinKind.IMPORTED, str(file), b"one", b"bytecode")
        whole = os.fstat(fd).st_size
        pins.append(fd, pins.PinKind.IMPORTED, str(tmp_path / "torn.py"), b"x" * 100)
        os.ftruncate(fd, whole + 60)
        copy = pickle.loads(pickle.dumps(code))
    for one in (code, copy):
        file.write_text("one")
        assert (one.files(), one.differs_from_disk()) == ([str(file)], False)
        file.write_text("two")
        assert one.differs_from_disk()
        file.unlink()
        assert one.differs_from_disk()
        with one.opened() as fd:
            assert [entry.source(fd) for entry in pins.read(fd, 0)] == [b"main.py", b"one"]
