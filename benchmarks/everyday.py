"""Ordinary apps at default settings: the memory of twenty, and how soon one answers after a crash."""

import compileall
import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import load, stacks
from benchmarks.apps import ordinary
from benchmarks.recovery import after_a_crash
from benchmarks.results import Row, compare
from benchmarks.scale import pss

Apps = Sequence[tuple[str, int]]  # each one's kind and size


def _write(stack: stacks.Stack, apps: Apps) -> list[Path]:
    folders = [stack.folder / f"app{number}" for number in range(len(apps))]
    for folder, (kind, size) in zip(folders, apps, strict=True):
        ordinary.write(folder, kind, size)
    compileall.compile_dir(stack.folder, quiet=1)
    return folders


@contextlib.contextmanager
def _ours(apps: Apps, settings: str = "") -> Iterator[stacks.Stack]:
    with stacks.empty() as stack:
        tables = [f"[apps.{one.name}]\ndirectory = {json.dumps(str(one))}" for one in _write(stack, apps)]
        stacks.serve(stack, "", f'app = "main:app"\n{settings}', tables)
        yield stack


@contextlib.contextmanager
def _uvicorns(apps: Apps) -> Iterator[stacks.Stack]:
    """One process for each app, which is less than gunicorn needs. The proxy in front is not counted."""
    with stacks.empty() as stack:
        folders = _write(stack, apps)
        for folder, (kind, _) in zip(folders, apps, strict=True):
            interface = "asgi3" if kind.startswith("FastAPI") else "wsgi"
            options = ["--uds", folder / "socket", "--interface", interface, "--no-access-log"]
            stack.start(stacks.BIN / "uvicorn", "main:app", *options, cwd=folder)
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
def _gunicorn(kind: str, size: int, *options: str) -> Iterator[stacks.Stack]:
    with stacks.empty() as stack:
        (folder,) = _write(stack, [(kind, size)])
        worker = "uvicorn.workers.UvicornWorker" if kind.startswith("FastAPI") else "sync"
        command = [stacks.BIN / "gunicorn", "--bind", f"127.0.0.1:{stack.http}", "-k", worker, *options]
        stack.start(*command, "main:app", env={"HOME": str(stack.folder)}, cwd=folder)
        stack.wait_for(lambda: stacks.listens(stack.http))
        yield stack


def _used_pss(apps: Apps, start: Callable[[Apps], contextlib.AbstractContextManager[stacks.Stack]]) -> float:
    ours = start is _ours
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
    for apps, work, peer, name in (
        (mixed, "20 different apps", _uvicorns, "a uvicorn each"),
        (alike, "20 FastAPI apps of 90 routes", _uvicorns, "a uvicorn each"),
        (wsgi, "20 Flask and Django apps", _emperor, "uWSGI's Emperor"),
    ):
        ours, theirs = functools.partial(_used_pss, apps, _ours), functools.partial(_used_pss, apps, peer)
        yield compare(f"PSS of {work}", "MB", ours, theirs, name, 2, 1)


def revival() -> Iterator[Row]:
    ways = (("", (), "at defaults", 3), ("preload_app = true", ("--preload",), "preloaded", 2))
    for kind, (settings, options, note, target) in itertools.product(list(ordinary.KINDS)[:3], ways):
        with _ours([(kind, 30)], settings) as front, _gunicorn(kind, 30, *options) as peer:
            ours = after_a_crash(functools.partial(load.fetch, front.http, "GET", "/app0/pid"))
            theirs = after_a_crash(functools.partial(load.fetch, peer.http, "GET", "/pid"))
            work, peer_name = f"Crash to next good reply, {kind}, {note}", " ".join(["gunicorn", *options])
            yield compare(work, "ms", ours, theirs, peer_name, target, 5)
