"""Every job's record, shared by the fronts of one supervisor.

The records are in a file in memory that the parent keeps, so an upgrade or a recovery needs no disk. A copy
in the state folder serves only the next full start.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from app_protos.process.memory_files import memory_file
from app_supervisor.keeping.jobs.job_record import JobRecord
from app_supervisor.routing.admission.locks import Locks
from app_supervisor.text.units import timestamp

log = logging.getLogger("app_supervisor")

_RECORDS = TypeAdapter(dict[str, JobRecord])
_LOCKS = "(jobs)"  # in place of an app's name. Its keys are the jobs' names, and "" for the file.


class LedgerBusyError(Exception):
    """Another front is editing the records."""


class JobLedger:
    def __init__(self, fd: int | None, locks: Locks, state_dir: str) -> None:
        """With no `fd`, the records are shared with no other front."""
        self._fd = memory_file("jobs") if fd is None else fd
        self._locks = locks
        self._copy = Path(state_dir, "jobs.json")
        self._disk = ThreadPoolExecutor(1, "jobs")  # so that a slow disk delays no run
        self._can_write = True
        self._contents = b""
        self.records: dict[str, JobRecord] = {}  # as they were after the last `edit`
        self.incident_ids: dict[str, str] = {}  # by job, from when a run here fails until its end is recorded

    def job(self, name: str) -> JobRecord:
        return self.records.get(name) or JobRecord()

    @contextlib.contextmanager
    def edit(self) -> Iterator[dict[str, JobRecord]]:
        """Yield the newest records, to be changed in place with no await. Raises LedgerBusyError."""
        if not self._locks.take_key(_LOCKS, ""):
            raise LedgerBusyError
        try:
            contents = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
            shared = self.records if contents and contents == self._contents else _parse(contents)
            records = self._read_copy() if shared is None else dict(shared)
            try:
                yield records
            finally:  # after an error too, since a run may have been started
                if records != shared:
                    # Padded rather than truncated, so that a kill can't come between two writes.
                    contents = _RECORDS.dump_json(records).ljust(len(contents))
                    os.pwrite(self._fd, contents, 0)
                known, self._contents, self.records = self.records, contents, records
                if records != known:
                    self._disk.submit(self._write_copy)
        finally:
            self._locks.release_key(_LOCKS, "")

    def take_run(self, name: str) -> bool:
        """Lock the job for a run. False if another front has it, as a lost one does until its run is dead."""
        return self._locks.take_key(_LOCKS, name)

    def release_run(self, name: str) -> None:
        self._locks.release_key(_LOCKS, name)

    async def flush(self) -> None:
        """Wait briefly for the copy, with one more try if the disk refused it."""
        if self.records:
            written = self._disk.submit(lambda: None if self._can_write else self._write_copy())
            await asyncio.wait([asyncio.wrap_future(written)], timeout=1)

    def _read_copy(self) -> dict[str, JobRecord]:
        """Read what the last supervisor left. As in cron, times that have passed since then are not run."""
        try:
            stored = _parse(self._copy.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError:
            stored = None
        if stored is None:
            log.warning("%s can't be read, so the jobs' earlier runs are unknown", self._copy)
            return {}
        for name, record in stored.items():
            if 0 < record.next_run <= time.time():
                message = "skipped the run of %s, and any since, because no supervisor was running"
                log.warning(message, timestamp(record.next_run), extra={"app": name})
        return {name: replace(record, schedule=None, next_run=0) for name, record in stored.items()}

    def _write_copy(self) -> None:
        path = self._copy
        draft = path.with_suffix(f".{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                file.write(self._contents)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            self._can_write = True
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if self._can_write:
                log.error("the jobs' record is only in memory, since %s can't be written: %s", path, error)
            self._can_write = False


def _parse(contents: bytes) -> dict[str, JobRecord] | None:
    try:
        return _RECORDS.validate_json(contents)
    except ValidationError:
        return None
