"""`serve --watch`: restart the apps whose code changed, and reload when their settings do."""

import asyncio
import logging
import os
from collections.abc import Callable

import watchfiles

from app_protos.link_pb2 import FILES
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.states import State
from app_supervisor.tasks import spawn

log = logging.getLogger("app_supervisor")


async def watch(apps: Apps, apps_file: str, reload: Callable[[], object]) -> None:
    def settings_files() -> set[str]:
        env_files = [keeper.settings.env_file for keeper in apps.keepers.values()]
        return {os.path.realpath(path) for path in (apps_file, *env_files) if path}

    def folders() -> set[str]:
        own = {os.path.realpath(keeper.settings.directory) for keeper in apps.keepers.values()}
        return set(filter(os.path.isdir, own | set(map(os.path.dirname, settings_files()))))

    is_code = watchfiles.PythonFilter()
    while True:
        watched = folders()
        # Runs once the watcher below is in place, since making it does not yield to the loop.
        asyncio.get_running_loop().call_soon(
            log.info, "watching for changes in %s", ", ".join(sorted(watched))
        )
        async for changes in watchfiles.awatch(
            *watched,
            watch_filter=lambda change, path: is_code(change, path) or path in settings_files(),
            rust_timeout=1000,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            paths = {path for _, path in changes}
            if paths & settings_files():
                reload()
            if code := paths - settings_files():
                for keeper in apps.keepers.values():
                    spawn(_restart_if_affected(keeper, code))
            if folders() != watched:
                break


async def _restart_if_affected(keeper: Keeper, changed: set[str]) -> None:
    """Apps may share a folder, so the worker is asked what it loaded. If it can't say, the folder decides."""
    answer = await keeper.serving.worker.ask(FILES, 1) if keeper.serving else None
    folder = os.path.join(os.path.realpath(keeper.settings.directory), "")
    names = set(map(os.path.basename, changed))
    files = os.fsdecode(answer or b"").split("\0")
    affected = changed & {os.path.realpath(path) for path in files if os.path.basename(path) in names}
    if answer is None or keeper.start_error:
        affected |= {path for path in changed if path.startswith(folder)}
    if affected and not keeper.closed and keeper.state is not State.IDLE:
        log.info("%s changed; restarting", min(affected), extra={"app": keeper.name})
        keeper.restart("config", keeper.settings)
