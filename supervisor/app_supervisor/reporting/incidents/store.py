"""Incident reports on disk: `incidents/APP/TIME-REASON.json` in the state folder, each also a log record."""

import asyncio
import json
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from app_protos.report_pb2 import Incident
from app_supervisor.reporting.plain import plain
from app_supervisor.reporting.text import format_evidence

log = logging.getLogger("app_supervisor")

FORMAT = 1
_ID_TIME = "%Y%m%dT%H%M%S.%fZ"
_NAME = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-(\w+)\.json")


class Incidents:
    def __init__(self, state_dir: str, keep: int, on_report: Callable[[dict[str, Any]], None]) -> None:
        self._folder = Path(state_dir, "incidents")
        self._keep = keep
        self._on_report = on_report
        # One thread, so that a slow disk delays no recovery, and a listing sees every earlier report.
        self._disk = ThreadPoolExecutor(1, "incidents")
        self._unwritten: dict[Path, str] = {}  # the reports that the disk refused; only that thread uses it
        self.apps = {path.parent.name for path in self._paths("")}  # those with incidents, even if removed

    def add(self, incident: Incident) -> None:
        incident.format = FORMAT
        incident.id = f"{datetime.now(UTC).strftime(_ID_TIME)}-{incident.reason}"
        self.apps.add(incident.app)
        report = plain(incident)
        text = f"incident ({incident.reason}): {incident.summary}\n{format_evidence(incident)}".rstrip()
        log.error("%s", text, extra={"app": incident.app, "incident": report})
        self._disk.submit(self._write, self._folder / incident.app / f"{incident.id}.json", report)
        self._on_report(report)

    async def read(self, app: str) -> AsyncIterator[Incident]:
        """Yield the app's incidents, newest first. An empty `app` means all apps."""
        loop = asyncio.get_running_loop()
        for path in await loop.run_in_executor(self._disk, self._paths, app):
            try:
                stored = json.loads(await loop.run_in_executor(self._disk, self._read, path))
                yield ParseDict(stored, Incident(), ignore_unknown_fields=True)
            except FileNotFoundError:  # it was pruned after the listing
                pass
            except (OSError, ValueError, TypeError, ParseError) as error:
                summary = f"{path} can't be read ({type(error).__name__})"
                yield Incident(
                    id=path.stem, app=path.parent.name, reason=path.stem.split("-")[1], summary=summary
                )

    async def flush(self) -> None:
        await asyncio.wait([asyncio.wrap_future(self._disk.submit(lambda: None))], timeout=1)

    def _paths(self, app: str) -> list[Path]:
        found = [path for path in self._folder.glob(f"{app or '*'}/*.json") if _NAME.fullmatch(path.name)]
        found += [path for path in self._unwritten if app in ("", path.parent.name)]
        return sorted(found, key=lambda path: path.name, reverse=True)

    def _read(self, path: Path) -> str | bytes:
        return self._unwritten.get(path) or path.read_bytes()

    def _write(self, path: Path, report: object) -> None:
        # Prune before writing, so that the new report survives even if the clock has been set back.
        pruned = self._paths(path.parent.name)[self._keep - 1 :]
        pruned = [old for old in pruned if not self._unwritten.pop(old, None)]
        try:
            for folder in (self._folder, path.parent):
                folder.mkdir(0o700, exist_ok=True)
            for old in pruned + list(path.parent.glob("*.part")):
                old.unlink()
            with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".part", delete=False) as file:
                file.write(json.dumps(report))
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)
        except OSError as error:
            self._unwritten[path] = json.dumps(report)
            log.error("an incident is only in memory, since %s can't be written: %s", path, error)
