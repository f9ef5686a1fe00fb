"""What a front is running, left with the parent so that another front can run the same.

It is in files that live in memory, since settings hold secrets. A recovery runs the same release of the
supervisor, so it can read pickles. An upgrade reads the line of JSON that opens each app's file, and the
pickle after it only if that line names our `_FORMAT`.
"""

import asyncio
import contextlib
import json
import pickle
from typing import Any, NamedTuple

from app_supervisor.config.settings import Config
from app_supervisor.doors.access import Access, Credentials
from app_supervisor.handover import packages
from app_supervisor.handover.parent_link import ParentLink, read_all
from app_supervisor.host.folders import RunFolder
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.plan.app_state import Past, Release
from app_supervisor.keeping.view import View
from app_supervisor.parent.protocol import DROP

_RUN_FOLDER_LOCK = "run folder's lock"
_BASIS = "basis"
_CREDENTIALS = "credentials"
_APP = "app "
_CHECK_SECONDS = 1
# Raise this when an earlier front's pickled releases, or the pinned modules in them, can no longer be used.
_FORMAT = 1


class AppSummary(NamedTuple):
    position: int
    stopped: bool  # by an operator
    exclusive: bool
    has_run: bool
    rolled_back: bool = False
    format: int = 0


class Basis(NamedTuple):
    """What stays the same for all of a front's life, and for that of a front that recovers it."""

    config: Config  # without the apps
    apps_file: str  # absolute, since the arguments that named these two may not resolve any more
    state_dir: str
    run_folder: RunFolder


class PreviousRecord:
    """The record that the previous front left with the parent."""

    def __init__(self, inherited: dict[str, int]) -> None:
        self._inherited = inherited
        files = {
            name.removeprefix(_APP): read_all(fd) for name, fd in inherited.items() if name.startswith(_APP)
        }
        parts = {name: contents.partition(b"\n") for name, contents in files.items()}
        self.apps = {
            name: AppSummary(*json.loads(part[0])[: len(AppSummary._fields)]) for name, part in parts.items()
        }
        self._pickles = {name: parts[name][2] for name in sorted(parts, key=self.apps.__getitem__)}

    def basis(self) -> Basis:
        found: Basis = pickle.loads(read_all(self._inherited[_BASIS]))
        return found

    def releases(self) -> dict[str, tuple[Release, Past]]:
        """Each app's release in force and its past, where this front can read them."""
        readable = (name for name in self._pickles if self.apps[name].format == _FORMAT)
        return {name: pickle.loads(self._pickles[name]) for name in readable}

    def credentials(self) -> Credentials:
        found: Credentials = pickle.loads(read_all(self._inherited[_CREDENTIALS]))
        return found


class FrontRecord:
    def __init__(self, link: ParentLink, apps: Apps, access: Access) -> None:
        self._access = access
        self._credentials: Credentials | None = None
        self._link = link
        self._apps = apps
        self._saved: dict[str, tuple[Any, ...]] = {}
        self._is_open = False

    async def open(self, basis: Basis) -> None:
        """Start keeping the record."""
        if not self._link.is_rerun:
            self._link.keep_bytes(packages.PACKAGES, await asyncio.to_thread(packages.archive))
        self._link.keep_bytes(_BASIS, pickle.dumps(basis))
        self._link.keep(_RUN_FOLDER_LOCK, basis.run_folder.lock)  # so that the folder outlives our crash
        self._is_open = True
        self._apps.observers.append(self._on_change)
        self.save()

    def close(self) -> None:
        """Stop saving, so that stopping the apps now is not recorded as an operator's wish."""
        self._is_open = False

    def save(self) -> None:
        """Save the apps and credentials that have changed since the last save."""
        if self._is_open:
            with contextlib.suppress(OSError):  # out of descriptors, say; `keep_current` comes back to it
                self._save_apps()
                if (credentials := self._access.credentials()) != self._credentials:
                    self._link.keep_bytes(_CREDENTIALS, pickle.dumps(credentials))
                    self._credentials = credentials

    def _on_change(self, name: str) -> None:
        """Save the app that has changed. One that was added or removed may have moved all the others."""
        keeper, saved = self._apps.keepers.get(name), self._saved.get(name)
        if not keeper or not saved:
            self.save()
        elif self._is_open:
            with contextlib.suppress(OSError):
                self._save_app(saved[0], name, keeper.view)

    def _save_apps(self) -> None:
        for name in self._saved.keys() - self._apps.keepers.keys():
            del self._saved[name]
            self._link.send(DROP, _APP + name)
        for position, (name, keeper) in enumerate(self._apps.keepers.items()):
            self._save_app(position, name, keeper.view)

    def _save_app(self, position: int, name: str, view: View) -> None:
        modules = len(view.code.files()) if view.code else 0
        now = (position, view.closed, view.release, view.past, view.release.origin.commit, modules)
        if self._saved.get(name) != now:
            summary = AppSummary(
                position,
                view.closed,
                view.settings.exclusive,
                view.code is not None,
                view.rolled_back,
                _FORMAT,
            )
            release = pickle.dumps((view.release, view.past))
            self._link.keep_bytes(_APP + name, b"%b\n%b" % (json.dumps(summary).encode(), release))
            self._saved[name] = now

    async def keep_current(self) -> None:
        """Save periodically, since an app's pinned code grows as its workers import more modules."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self.save()
