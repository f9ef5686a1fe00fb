"""The commands that run apps themselves: `serve`, `dev` and `check`."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Coroutine, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import uvloop

from app_protos.errors import CallError
from app_supervisor import folders
from app_supervisor.cli import INHERITED, CommandError
from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load
from app_supervisor.config.settings import AppSettings, Config, json_schema
from app_supervisor.doors.access import Access
from app_supervisor.front import Front
from app_supervisor.keeping.health import why_not_checkable
from app_supervisor.keeping.states import Reply
from app_supervisor.masking import mask
from app_supervisor.processes import StartError
from app_supervisor.reporting.logs import Logs
from app_supervisor.reporting.text import escape

if TYPE_CHECKING:
    from app_supervisor.processes.launcher import ForkingLauncher

log = logging.getLogger("app_supervisor")


def serve(arguments: Namespace) -> None:
    from app_supervisor.processes.memory import cgroup_limit

    config = load(arguments.apps)
    allowed = cgroup_limit()
    memory_limit = config.server.max_memory or (allowed and allowed * 9 // 10)

    async def run(state_dir: str, run_folder: folders.RunFolder) -> None:
        async with (
            _logging(arguments.json or config.server.log_format == "json") as logs,
            _forking(run_folder, logs) as launcher,
        ):
            front = Front(os.path.abspath(arguments.apps), config, state_dir, launcher, logs)
            await _run(front, memory_limit, arguments.watch)

    with _claim(arguments, config) as claimed:
        _run_loop(uvloop.new_event_loop(), run(*claimed))


def dev(arguments: Namespace) -> None:
    from app_supervisor.processes.embedded import EmbeddedLauncher

    config, apps_file = load(arguments.apps), os.path.abspath(arguments.apps)
    if (app := config.apps.get(arguments.app)) is None:
        raise CommandError(f"there is no app {arguments.app!r}; the file has {', '.join(config.apps)}", 2)
    # A call may stand at a breakpoint for as long as its author likes.
    app = app.model_copy(
        update={"timeout": 86400.0, "idle_timeout": None, "drain_timeout": min(2, app.drain_timeout)}
    )
    config = config.model_copy(update={"apps": {arguments.app: app}})

    async def run(state_dir: str) -> None:
        async with _logging(arguments.json) as logs:
            front = Front(apps_file, config, state_dir, launcher, logs)
            front.reloadable = False
            await _run(front, None, watch=False)

    with _claim(arguments, config) as (state_dir, _):
        if app.python or app.user:
            print(
                "dev runs the app with this interpreter and this user, whatever the file says",
                file=sys.stderr,
            )
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = _breakpoint
        launcher = EmbeddedLauncher(arguments.app, app)
        _run_loop(launcher.loop, run(state_dir))


def _breakpoint() -> None:
    """As pdb's own, except that after `continue` it leaves Ctrl-C to us."""
    import pdb

    pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))


def check(arguments: Namespace) -> int:
    if arguments.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    config = load(arguments.apps)
    Access(config.server)
    results: list[dict[str, Any]] = []

    async def try_app(launcher: "ForkingLauncher", name: str, app: AppSettings) -> None:
        result: dict[str, Any] = {"name": name, "ok": False, "error": "", "handlers": [], "asgi": False}
        results.append(result)
        try:
            worker = await launcher.start(name, app, began)
            worker.kill()
            manifest = worker.manifest
            result.update(
                ok=True, handlers=[handler.name for handler in manifest.handlers], asgi=manifest.asgi
            )
            if problem := why_not_checkable(app, manifest):
                raise StartError(problem)
            unknown = [
                key
                for key in app.timeouts
                if key not in result["handlers"] and not (key.startswith("/") and manifest.asgi)
            ]
            if unknown:
                raise StartError(f"`timeouts` names {', '.join(unknown)}: neither a handler nor an ASGI path")
        except StartError as error:
            result.update(ok=False, error=mask(str(error)))
        if not arguments.json:
            offers = ", ".join(result["handlers"] + ["an ASGI app"] * result["asgi"]) or "no handlers"
            print(
                escape(f"{name}: ok ({offers})" if result["ok"] else f"{name}: failed\n{result['error']}"),
                flush=True,
            )

    async def run(run_folder: folders.RunFolder) -> None:
        async with _logging(arguments.json) as logs, _forking(run_folder, logs, import_only=True) as launcher:
            await asyncio.gather(*(try_app(launcher, name, app) for name, app in config.apps.items()))

    began = monotonic()
    with folders.RunFolder(arguments.apps, None) as run_folder:
        _run_loop(uvloop.new_event_loop(), run(run_folder))
    ok = all(result["ok"] for result in results)
    if arguments.json:
        print(json.dumps({"ok": ok, "apps": results}))
    return 0 if ok else 1


async def _run(front: Front, memory_limit: int | None, watch: bool) -> None:
    loop, stop, failed = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def on_stop() -> None:
        if stop.is_set():
            log.warning("stopping at once")
            for keeper in front.apps.everyone():
                keeper.stop("is shutting down", force=True)
        stop.set()

    async def reload() -> None:
        front.systemd.reloading()
        try:
            await front.reload()
        except (ConfigError, CallError) as error:
            log.error("nothing was reloaded:\n%s", error)
        if not front.stopping:
            front.systemd.ready()

    async def tell_when_started(starts: list[Reply]) -> None:
        if any(await asyncio.gather(*starts)) and not front.reloadable:
            failed.set()
            stop.set()
        elif not stop.is_set():
            front.systemd.ready()

    async with front.services.running():
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, on_stop)
        loop.add_signal_handler(signal.SIGHUP, front.services.start, "reload", reload)
        starts = await front.start(memory_limit)
        _announce(front)
        front.services.start("wait for the apps", partial(tell_when_started, list(starts.values())))
        if watch:
            from app_supervisor.keeping.watching import watch as watch_files

            front.services.start("watch on files", partial(watch_files, front.apps, front.apps_file, reload))
        await stop.wait()
        if failed.is_set():
            raise CommandError("the app did not start")
        log.info("shutting down; Ctrl-C stops without draining")
        await front.stop()
        loop.add_signal_handler(signal.SIGHUP, lambda: None)


def _announce(front: Front) -> None:
    places = dict(front.listeners)
    if front.logs.as_json:
        text = json.dumps({"level": "INFO", "message": "listening", "listeners": places})
    else:
        scheme = "https" if front.access.tls else "http"
        text = f"gRPC on {places['grpc']}, HTTP on {scheme}://{places['http']}, status on http://{places['metrics']}"
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode())


def _run_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> None:
    """Not `asyncio.run`, whose tidying would wait on threads that may never return."""
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(work)
    except folders.InUseError as error:
        raise CommandError(str(error)) from None


@contextlib.contextmanager
def _claim(arguments: Namespace, config: Config) -> Iterator[tuple[str, folders.RunFolder]]:
    state_dir = os.path.abspath(arguments.state_dir or config.server.state_dir)
    try:
        folders.claim_state(state_dir)
    except folders.InUseError as error:
        raise CommandError(str(error)) from None
    with folders.RunFolder(arguments.apps, state_dir) as run_folder:
        yield state_dir, run_folder


@contextlib.asynccontextmanager
async def _logging(as_json: bool) -> AsyncIterator[Logs]:
    logs = Logs(as_json)
    logging.root.addHandler(logs)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    logging.getLogger("app_worker").setLevel(logging.INFO)  # it shares the process under `dev`
    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    try:
        yield logs
    finally:
        logs.flush()


@contextlib.asynccontextmanager
async def _forking(
    run_folder: folders.RunFolder, logs: Logs, import_only: bool = False
) -> AsyncIterator["ForkingLauncher"]:
    from app_supervisor.processes.launcher import ForkingLauncher  # Linux only, unlike `dev`

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each worker takes six of the front's
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    async with ForkingLauncher(run_folder, INHERITED, logs, import_only) as launcher:
        yield launcher
