"""`check`: read the file, and import each app."""

import asyncio
import json
import os
from argparse import Namespace
from time import monotonic
from typing import Any

import uvloop

from app_supervisor.cli.running import forking, logging_to_stderr, run_loop
from app_supervisor.config.loading import load
from app_supervisor.config.settings import AppSettings, json_schema
from app_supervisor.doors.access import Access
from app_supervisor.host import folders
from app_supervisor.keeping.workers.health_check import why_not_checkable
from app_supervisor.processes import StartError
from app_supervisor.processes.launcher import ForkingLauncher
from app_supervisor.reporting.text import escape
from app_supervisor.routing.endpoints.catalog import Catalog
from app_supervisor.routing.grpc_services import conflict
from app_supervisor.text.masking import mask


def check(arguments: Namespace) -> int:
    if arguments.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    config = load(arguments.apps)
    Access(config.server)
    results: list[dict[str, Any]] = []
    catalogs: dict[str, Catalog] = {}

    async def try_app(launcher: ForkingLauncher, name: str, app: AppSettings) -> None:
        result: dict[str, Any] = {
            "name": name,
            "ok": False,
            "error": "",
            "handlers": [],
            "asgi": False,
            "services": [],
            "activities": [],
            "background": False,
        }
        results.append(result)
        try:
            worker = await launcher.start(name, app, began)
            worker.kill()
            manifest = worker.manifest
            result.update(
                ok=True, handlers=[handler.name for handler in manifest.handlers], asgi=manifest.has_web_app
            )
            catalog = catalogs[name] = Catalog(manifest, app, None)
            result["services"] = sorted(catalog.services)
            result.update(
                activities=[one.name for one in manifest.activities], background=manifest.background
            )
            if problem := why_not_checkable(app, manifest) or conflict(name, catalog, catalogs.items()):
                raise StartError(problem)
            unknown = [
                key
                for key in app.timeouts
                if key not in {*catalog.handlers, *catalog.methods, *result["activities"]}
                and not (key.startswith("/") and manifest.has_web_app)
            ]
            if unknown:
                raise StartError(
                    f"`timeouts` names {', '.join(unknown)}: not a handler, a method or a web app's path"
                )
        except StartError as error:
            result.update(ok=False, error=mask(str(error)))
        if not arguments.json:
            names = result["handlers"] + result["services"] + result["activities"]
            kinds = ["a web app"] * result["asgi"] + ["background tasks"] * result["background"]
            offers = ", ".join(names + kinds) or "no handlers"
            offers += "".join(
                f"; {prefix}/ from {path}" + ("" if os.path.isdir(path) else ", which is not a folder yet")
                for prefix, path in app.static.items()
            )
            offers += f"; listens on {', '.join(app.listen)}" if app.listen else ""
            print(
                escape(f"{name}: ok ({offers})" if result["ok"] else f"{name}: failed\n{result['error']}"),
                flush=True,
            )

    async def run(run_folder: folders.RunFolder) -> None:
        async with (
            logging_to_stderr(arguments.json) as logs,
            forking(run_folder, logs, import_only=True) as launcher,
        ):
            await asyncio.gather(*(try_app(launcher, name, app) for name, app in config.apps.items()))

    began = monotonic()
    with folders.RunFolder(arguments.apps, None) as run_folder:
        run_loop(uvloop.new_event_loop(), run(run_folder))
    ok = all(result["ok"] for result in results)
    if arguments.json:
        print(json.dumps({"ok": ok, "apps": results}))
    return 0 if ok else 1
