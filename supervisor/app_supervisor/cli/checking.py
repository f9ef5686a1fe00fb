"""`check`: read the file, import each app, and look for each program."""

import asyncio
import json
import os
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from time import monotonic

import uvloop

from app_protos.report_pb2 import Manifest
from app_supervisor.cli import INHERITED
from app_supervisor.cli.running import forking, logging_to_stderr, run_loop
from app_supervisor.config.loading import load
from app_supervisor.config.settings import AppSettings, json_schema
from app_supervisor.doors.access import Access
from app_supervisor.host import folders
from app_supervisor.keeping.workers.health_check import why_not_checkable
from app_supervisor.processes import StartError
from app_supervisor.processes.environment import why_not_runnable
from app_supervisor.processes.launcher import ForkingLauncher
from app_supervisor.reporting.text import escape
from app_supervisor.routing.endpoints.catalog import Catalog
from app_supervisor.routing.grpc_services import conflict
from app_supervisor.text.masking import mask


@dataclass
class _AppResult:
    """One app's entry in `check --json`."""

    name: str
    ok: bool = False
    error: str = ""
    handlers: list[str] = field(default_factory=list)
    asgi: bool = False  # it has a web app, which may be WSGI
    services: list[str] = field(default_factory=list)
    activities: list[str] = field(default_factory=list)
    background: bool = False


def check(arguments: Namespace) -> int:
    if arguments.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    config = load(arguments.apps)
    Access(config.server)  # which reads the tokens and certificates
    results = [_AppResult(name) for name in config.apps]
    catalogs: dict[str, Catalog] = {}

    async def try_app(launcher: ForkingLauncher, result: _AppResult) -> None:
        app = config.apps[result.name]
        try:
            _check_programs(app)
            if not app.command:
                worker = await launcher.start(result.name, app, began)
                worker.kill()
                _check_manifest(result, app, worker.manifest, catalogs)
            result.ok = True
        except StartError as error:
            result.error = mask(str(error))
        if not arguments.json:
            print(escape(_describe(result, app)), flush=True)

    async def run(run_folder: folders.RunFolder) -> None:
        async with (
            logging_to_stderr(arguments.json) as logs,
            forking(run_folder, logs, import_only=True) as launcher,
        ):
            await asyncio.gather(*(try_app(launcher, result) for result in results))

    began = monotonic()
    with folders.RunFolder(arguments.apps, None) as run_folder:
        run_loop(uvloop.new_event_loop(), run(run_folder))
    ok = all(result.ok for result in results)
    if arguments.json:
        print(json.dumps({"ok": ok, "apps": list(map(asdict, results))}))
    return 0 if ok else 1


def _check_programs(app: AppSettings) -> None:
    """Raise StartError if a program is missing. None is run."""
    for words in (app.command, app.health, *app.before_deploy):
        if words and isinstance(words, tuple) and (problem := why_not_runnable(app, words, INHERITED)):
            raise StartError(problem)


def _check_manifest(
    result: _AppResult, app: AppSettings, manifest: Manifest, catalogs: dict[str, Catalog]
) -> None:
    """Note what the app offers. Raises StartError if that does not fit its settings, or another app."""
    catalog = catalogs[result.name] = Catalog(manifest, app, None)
    result.handlers = [handler.name for handler in manifest.handlers]
    result.services = sorted(catalog.services)
    result.activities = [activity.name for activity in manifest.activities]
    result.asgi, result.background = manifest.has_web_app, manifest.background
    if problem := why_not_checkable(app, manifest) or conflict(result.name, catalog, catalogs.items()):
        raise StartError(problem)
    known = {*catalog.handlers, *catalog.methods, *result.activities}
    if unknown := [
        key for key in app.timeouts if not (key in known or (key.startswith("/") and result.asgi))
    ]:
        raise StartError(
            f"`timeouts` names {', '.join(unknown)}: not a handler, a method or a web app's path"
        )


def _describe(result: _AppResult, app: AppSettings) -> str:
    if not result.ok:
        return f"{result.name}: failed\n{result.error}"
    if app.command:
        when = f", at {app.schedule}" if app.schedule else ""
        return f"{result.name}: ok (a {app.kind} that runs {app.command[0]}{when})"
    kinds = ["a web app"] * result.asgi + ["background tasks"] * result.background
    offers = [", ".join(result.handlers + result.services + result.activities + kinds) or "no handlers"]
    for prefix, path in app.static.items():
        offers.append(
            f"{prefix}/ from {path}" + ("" if os.path.isdir(path) else ", which is not a folder yet")
        )
    if app.listen:
        offers.append(f"listens on {', '.join(app.listen)}")
    return f"{result.name}: ok ({'; '.join(offers)})"
