"""`serve --watch`: restart the apps whose code changed, and reload when their settings do."""

import contextlib
import logging
import os
from collections.abc import Callable, Coroutine

import anyio
import watchfiles

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.view import View

log = logging.getLogger("app_supervisor")


async def watch(apps: Apps, apps_file: str, reload: Callable[[], Coroutine[None, None, None]]) -> None:
    """Watch the apps' folders and settings until cancelled.

    File events only prompt a comparison, because swapping a symlink, as a ConfigMap does, changes files that
    no event names.
    """
    stamps = _stamps(_settings_files(apps, apps_file))
    async with anyio.create_task_group() as reloads:
        while True:
            watched, announced = _folders(apps, apps_file), False
            async for changes in watchfiles.awatch(
                *watched,
                watch_filter=_may_matter,
                rust_timeout=200,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                if not announced:
                    log.info("watching for changes in %s", ", ".join(sorted(watched)))
                    announced = True
                # This also sees a link above the watched folders, such as a release's `current`.
                before, stamps = stamps, stamps | _stamps(_settings_files(apps, apps_file))
                if any(before.get(path, stamp) != stamp for path, stamp in stamps.items()):
                    reloads.start_soon(reload)
                has_moved = _folders(apps, apps_file) != watched
                if changes or has_moved:
                    await _restart_affected(apps, {path for _, path in changes})
                if has_moved:
                    break


def _may_matter(change: watchfiles.Change, path: str) -> bool:
    return path.endswith(".py") or os.path.islink(path) or os.path.isdir(path)


def _settings_files(apps: Apps, apps_file: str) -> set[str]:
    env_files = (keeper.view.newest_settings.env_file for keeper in apps.keepers.values())
    return {apps_file, *filter(None, env_files)}


def _stamps(paths: set[str]) -> dict[str, object]:
    """Return a change stamp for each file that exists. An editor may remove a file briefly as it saves."""
    stamps: dict[str, object] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps[path] = status.st_ino, status.st_mtime_ns, status.st_size
    return stamps


def _folders(apps: Apps, apps_file: str) -> set[str]:
    own = {keeper.view.settings.directory for keeper in apps.keepers.values()}
    existing = {os.path.realpath(folder) for folder in own if os.path.isdir(folder)}
    return existing or {os.path.dirname(apps_file)}


async def _restart_affected(apps: Apps, changed: set[str]) -> None:
    for keeper in list(apps.keepers.values()):
        if not keeper.view.closed and await anyio.to_thread.run_sync(_is_affected, keeper.view, changed):
            log.info("its code has changed; restarting", extra={"app": keeper.name})
            apps.restart(keeper.name, "config", {}, only_if_started=True)


def _is_affected(view: View, changed: set[str]) -> bool:
    """Whether a change affects this app.

    Apps may share a folder, so compare the files that the app has loaded. If it has not loaded, any change in
    its folder counts.
    """
    if view.settings.kind is not AppKind.APP:  # its files are unknown, though a part follows its app
        return False
    folder = os.path.join(os.path.realpath(view.settings.directory), "")
    if view.code is None or view.deploy_error or view.starting_since:
        return any(path.startswith(folder) for path in changed)
    return view.code.differs_from_disk()
