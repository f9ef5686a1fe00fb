"""What has happened to each app: one bounded list, kept as `history/APP.json` in the state folder.

A front holds only its own entries in memory, and merges them into the file on a thread. So two fronts can
write at once, and a disk that is full, read-only or hung costs only what a later front would have read.
"""

import asyncio
import fcntl
import json
import logging
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import TypeVar

import anyio
from pydantic import TypeAdapter

log = logging.getLogger("app_supervisor")
T = TypeVar("T")

KEPT = 50  # of each kind, reason and result, so that what happens often pushes out nothing rare
INTERRUPTED = "interrupted"  # the result of an entry whose front did not see it end
_LONGEST_TEXT = 2000
_DISK_SECONDS = 1


class EntryKind(StrEnum):
    DEPLOY = auto()
    ROLLBACK = auto()
    REPLACEMENT = auto()
    TRIAL = auto()
    START = auto()
    STOP = auto()
    JOB = auto()
    PROBLEM = auto()


@dataclass
class HistoryEntry:
    """One thing that happened. Times are on the wall clock."""

    kind: str
    summary: str = ""  # anyone may see it, so it holds no stack, output or error text
    detail: str = ""  # for admins only
    time: float = field(default_factory=time.time)  # when it happened or began
    ended: float | None = 0  # None while it lasts, and 0 if it took no time
    result: str = ""  # one of a few fixed words, such as "succeeded" or "failed"
    reason: str = ""  # a restart's, from RESTART_REASONS; or a problem's kind
    commit: str = ""
    incident: str = ""  # its id
    routes: tuple[str, ...] = ()
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    revised: float = 0  # when it was last recorded; of two copies, the later one stands

    def end(self, result: str = "") -> None:
        self.ended, self.result = time.time(), result


_FILE = TypeAdapter(list[HistoryEntry])


class Histories:
    """Every app's history, removed apps included."""

    def __init__(self, state_dir: str) -> None:
        self.folder = Path(state_dir, "history")
        self.began = time.time()
        self.disk = ThreadPoolExecutor(1, "history")
        self.is_failing = False  # the last write failed
        self._apps: dict[str, History] = {}

    def of(self, app: str) -> "History":
        if app not in self._apps:
            self._apps[app] = History(app, self)
        return self._apps[app]

    async def apps(self) -> list[str]:
        """The apps that have any history."""
        stored = await self.from_disk(lambda: [path.stem for path in self.folder.glob("*.json")])
        return sorted({*stored, *(app for app, history in self._apps.items() if history.recent)})

    async def flush(self) -> None:
        """Try again to write what the disk refused, and wait briefly for all writes."""
        for history in self._apps.values():
            history.save()
        await self.from_disk(list)

    async def from_disk(self, read: Callable[[], list[T]]) -> list[T]:
        with anyio.move_on_after(_DISK_SECONDS):
            return await asyncio.wrap_future(self.disk.submit(read))
        return []


class History:
    """One app's history."""

    def __init__(self, app: str, store: Histories) -> None:
        self.recent: tuple[HistoryEntry, ...] = ()  # what this front has recorded, oldest first
        # The problems that stand now, by kind and route. Those that repeat another entry are not recorded.
        self.problems: dict[tuple[str, str], HistoryEntry] = {}
        self._app = app
        self._store = store
        self._saved: tuple[HistoryEntry, ...] = self.recent
        self._is_queued = False

    def record(self, entry: HistoryEntry) -> HistoryEntry:
        """Add an entry. After changing one, record it again. This never waits or fails."""
        entry.summary, entry.detail = map(_clip, (entry.summary, entry.detail))
        entry.revised = max(time.time(), entry.revised + 1e-6)
        self.recent = _merge(self.recent, [entry])
        self.save()
        return entry

    async def read(self) -> tuple[HistoryEntry, ...]:
        """All entries, from earlier fronts too, oldest first."""
        return _merge(await self._store.from_disk(self._load), self.recent)

    @property
    def last_restart(self) -> HistoryEntry | None:
        return next(
            (one for one in reversed(self.recent) if one.reason and one.kind != EntryKind.PROBLEM), None
        )

    def save(self) -> None:
        if self.recent is not self._saved and not self._is_queued:
            self._is_queued = True
            self._store.disk.submit(self._write)

    # On the disk's thread.

    @property
    def _path(self) -> Path:
        return self._store.folder / f"{self._app}.json"

    def _load(self) -> list[HistoryEntry]:
        """Read the file. What an earlier front left unfinished ends where this front began."""
        try:
            stored = _FILE.validate_python(json.loads(self._path.read_bytes()))
        except (OSError, ValueError):
            return []
        began = self._store.began
        return [
            replace(one, ended=began, result=INTERRUPTED)
            if one.ended is None and one.revised < began
            else one
            for one in stored
        ]

    def _write(self) -> None:
        self._is_queued = False
        store, own = self._store, self.recent
        try:
            store.folder.mkdir(0o700, exist_ok=True)
            with open(store.folder / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                draft = store.folder / "draft"
                draft.write_text(json.dumps([vars(one) for one in _merge(self._load(), own)]))
                os.replace(draft, self._path)
        except OSError as error:
            if not store.is_failing:
                log.warning("history is only in memory, since %s can't be written: %s", store.folder, error)
            store.is_failing = True
        else:
            self._saved, store.is_failing = own, False


def _merge(old: Iterable[HistoryEntry], new: Iterable[HistoryEntry]) -> tuple[HistoryEntry, ...]:
    """Join two lists, oldest first, and drop what is past the bound."""
    kept: dict[str, HistoryEntry] = {}
    counts = Counter[tuple[object, ...]]()
    for one in sorted([*new, *old], key=lambda one: one.revised, reverse=True):
        group = one.kind, one.reason, one.result, one.ended is None
        if one.id not in kept and counts[group] < KEPT:
            kept[one.id] = one
            counts[group] += 1
    return tuple(sorted(kept.values(), key=lambda one: one.time))


def _clip(text: str) -> str:
    """Shorten text, and replace what UTF-8 can't hold."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
