"""Ordinary apps at default settings: the memory of twenty, and how soon one answers after a crash."""

import compileall
import contextlib
import functools
import itertools
import json
import site
import sys
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import load, stacks
from benchmarks.apps import ordinary
from benchmarks.recovery import after_a_crash
from benchmarks.results import Row, compare
from benchmarks.scale import pss

Apps = Sequence[tuple[str, int]]  # each one's kind and size
Start = Callable[[Apps], contextlib.AbstractContextManager[stacks.Stack]]


def _write(stack: stacks.Stack, apps: Apps) -> list[Path]:
    folders = [stack.folder / f"app{number}" for number in range(len(apps))]
    for folder, (kind, size) in zip(folders, apps, strict=True):
        ordinary.write(folder, kind, size)
    compileall.compile_dir(stack.folder, quiet=1)
    return folders


def _own_python(folder: Path) -> Path:
    """Make a virtualenv for one app. A .pth file lends it our packages, which saves installing them."""
    venv.create(folder / ".venv", symlinks=True)
    (packages,) = folder.glob(".venv/lib/*/site-packages")
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    return folder / ".venv/bin/python"


@contextlib.contextmanager
def _ours(apps: Apps, settings: str = "", virtualenvs: bool = False) -> Iterator[stacks.Stack]:
    with stacks.empty() as stack:
        tables = []
        for folder in _write(stack, apps):
            tables += [f"[apps.{folder.name}]", f"directory = {json.dumps(str(folder))}"]
            if virtualenvs:
                tables.append(f"python = {json.dumps(str(_own_python(folder)))}")
        stacks.serve(stack, "", f'app = "main:app"\n{settings}', tables)
        yield stack


@contextlib.contextmanager
def _uvicorns(apps: Apps, virtualenvs: bool = False) -> Iterator[stacks.Stack]:
    """One process for each app, which is less than gunicorn needs. The proxy in front is not counted."""
    with stacks.empty() as stack:
        folders = _write(stack, apps)
        for folder, (kind, _) in zip(folders, apps, strict=True):
            interface = "asgi3" if kind.startswith("FastAPI") else "wsgi"
            options = ["--uds", folder / "socket", "--interface", interface, "--no-access-log"]
            python = _own_python(folder) if virtualenvs else sys.executable
            stack.start(python, "-m", "uvicorn", "main:app", *options, cwd=folder)
        stacks.haproxy(stack, stack.http, [folder / "socket" for folder in folders], "")
        yield stack


@contextlib.contextmanager
def _emperor(apps: Apps) -> Iterator[stacks.Stack]:
    """For WSGI apps. Each vassal has its master and one worker. The proxy in front is not counted."""
    with stacks.empty() as stack:
        folders = _write(stack, apps)
        (vassals := stack.folder / "vassals").mkdir()
        for folder in folders:
            options = {
                "chdir": folder,
                "http-socket": folder / "socket",
                "module": "main:app",
                "home": sys.prefix,
            }
            lines = [f"{name} = {value}" for name, value in options.items()]
            (vassals / f"{folder.name}.ini").write_text(
                "\n".join(["[uwsgi]", *lines, "disable-logging = true", "add-header = Connection: close"])
            )
        stack.start(stacks.BIN / "uwsgi", "--emperor", vassals)
        stacks.haproxy(stack, stack.http, [folder / "socket" for folder in folders], "")
        yield stack


@contextlib.contextmanager
def _gunicorn(kind: str, size: int, *options: str, worker: str = "") -> Iterator[stacks.Stack]:
    with stacks.empty() as stack:
        (folder,) = _write(stack, [(kind, size)])
        worker = worker or ("uvicorn.workers.UvicornWorker" if kind.startswith("FastAPI") else "sync")
        command = [stacks.BIN / "gunicorn", "--bind", f"127.0.0.1:{stack.http}", "-k", worker, *options]
        stack.start(*command, "main:app", env={"HOME": str(stack.folder)}, cwd=folder)
        stack.wait_for(lambda: stacks.listens(stack.http))
        yield stack


def _used_pss(apps: Apps, start: Start, ours: bool) -> float:
    with start(apps) as stack:
        for name, _ in itertools.product((f"app{number}" for number in range(len(apps))), range(20)):
            load.check(load.fetch(stack.http, "GET", f"/{name}" * ours + "/r0/1", app=name), name)
        time.sleep(1)
        if not ours:
            stack.processes.pop().kill()  # the proxy
        return pss(stack)


def twenty() -> Iterator[Row]:
    mixed = [(kind, size) for size in (10, 20, 30, 40) for kind in ordinary.KINDS]
    alike = [("FastAPI with SQLAlchemy", 30)] * 20
    kinds = [kind for kind in ordinary.KINDS if not kind.startswith("FastAPI")]
    wsgi = [(kinds[number % len(kinds)], 10 + 2 * number) for number in range(20)]
    ours_apart, uvicorns_apart = (functools.partial(one, virtualenvs=True) for one in (_ours, _uvicorns))
    immortal = sys.version_info >= (3, 12)  # see app_worker/runtime/boot/immortals.py
    rows: list[tuple[Apps, str, Start, Start, str, float]] = [
        (mixed, "20 different apps", _ours, _uvicorns, "a uvicorn each", 2),
        (alike, "20 FastAPI apps of 90 routes", _ours, _uvicorns, "a uvicorn each", 2.5 if immortal else 2),
        (alike, "the same, with a virtualenv each", ours_apart, uvicorns_apart, "a uvicorn each", 0.85),
        (wsgi, "20 Flask and Django apps", _ours, _emperor, "uWSGI's Emperor", 2),
    ]
    for apps, work, start, start_peer, name, target in rows:
        ours = functools.partial(_used_pss, apps, start, ours=True)
        theirs = functools.partial(_used_pss, apps, start_peer, ours=False)
        yield compare(f"PSS of {work}", "MB", ours, theirs, name, target, 1)


def revival() -> Iterator[Row]:
    ways = (("", (), "at defaults", 3), ("preload_app = true", ("--preload",), "preloaded", 2))
    for kind, (settings, options, note, target) in itertools.product(list(ordinary.KINDS)[:3], ways):
        with _ours([(kind, 30)], settings) as front, _gunicorn(kind, 30, *options) as peer:
            ours = after_a_crash(functools.partial(load.fetch, front.http, "GET", "/app0/pid"))
            theirs = after_a_crash(functools.partial(load.fetch, peer.http, "GET", "/pid"))
            work, peer_name = f"Crash to next good reply, {kind}, {note}", " ".join(["gunicorn", *options])
            yield compare(work, "ms", ours, theirs, peer_name, target, 5)
    yield _crash_in_own_virtualenv()
    yield _crash_in_a_call()


def _crash_in_own_virtualenv() -> Row:
    """With a neighbour, since a supervisor's only app keeps its template."""
    kind = "FastAPI with SQLAlchemy"
    with _ours([(kind, 30)] * 2, virtualenvs=True) as front, _gunicorn(kind, 30) as peer:
        ours = after_a_crash(functools.partial(load.fetch, front.http, "GET", "/app0/pid"))
        theirs = after_a_crash(functools.partial(load.fetch, peer.http, "GET", "/pid"))
        work = f"Crash to next good reply, {kind}, with its own virtualenv"
        return compare(work, "ms", ours, theirs, "gunicorn", 0, 5)


def _crash_in_a_call() -> Row:
    def measure(stack: stacks.Stack, prefix: str) -> Callable[[], float]:
        ask, crash = (
            functools.partial(load.fetch, stack.http, "GET", prefix + end) for end in ("/pid", "/crash")
        )
        return after_a_crash(ask, crash)

    kind = "FastAPI with SQLAlchemy"
    with (
        _ours([(kind, 30)], "preload_app = true") as front,
        _gunicorn(kind, 30, "--preload", worker="asgi") as peer,
    ):
        work, peer_name = (
            f"Crash in mid-call to next good reply, {kind}, preloaded",
            "gunicorn -k asgi --preload",
        )
        return compare(work, "ms", measure(front, "/app0"), measure(peer, ""), peer_name, 1.3, 9)
