"""Run the `on_incident` command. A recovery only queues its report here, and waits for nothing."""

import asyncio
import contextlib
import json
import logging
import os
import signal
from subprocess import PIPE, STDOUT, Popen
from typing import IO, Any

import anyio

from app_supervisor.config.settings import ServerSettings

log = logging.getLogger("app_supervisor")

_AT_ONCE = 4
_QUEUED = 200
_OUTPUT_BYTES = 2000


class Notifier:
    def __init__(self, server: ServerSettings, folder: str) -> None:
        self._command = server.on_incident or ()
        self._timeout = server.on_incident_timeout
        self._folder = folder
        self._reports: asyncio.Queue[dict[str, Any]] = asyncio.Queue(_QUEUED)

    def add(self, report: dict[str, Any]) -> None:
        if self._reports.full():
            _warn(report, f"was not run: {_QUEUED} reports already wait for it")
        elif self._command:
            self._reports.put_nowait(report)

    async def run(self) -> None:
        """Run the command for each queued report until cancelled. Cancellation kills running commands."""
        async with anyio.create_task_group() as tasks:
            for _ in range(_AT_ONCE):
                tasks.start_soon(self._take_reports)

    async def flush(self) -> None:
        """Before the front exits, give the last commands a moment."""
        with anyio.move_on_after(min(self._timeout, 3)):
            await self._reports.join()

    async def _take_reports(self) -> None:
        while True:
            report = await self._reports.get()
            try:
                await self._notify(report)
            except OSError as error:
                _warn(report, f"could not be run: {error}")
            self._reports.task_done()

    async def _notify(self, report: dict[str, Any]) -> None:
        # Imported late, since `supervisor dev` may not need it.
        from app_supervisor.processes.children.reaper import exit_code

        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": STDOUT, "bufsize": 0}
        process = Popen(self._command, cwd=self._folder, process_group=0, **pipes)
        assert process.stdin and process.stdout
        output = bytearray()
        with process.stdin, process.stdout:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_write, process.stdin, f"{json.dumps(report)}\n".encode())
                tasks.start_soon(_read_end, process.stdout, output)
                try:
                    with anyio.move_on_after(self._timeout):
                        await exit_code(process)
                finally:
                    if (code := process.returncode) is None:  # not yet reaped, so the id is still its own
                        with contextlib.suppress(ProcessLookupError):
                            os.killpg(process.pid, signal.SIGKILL)
                # Something that it left running may keep the pipes open.
                tasks.cancel_scope.deadline = anyio.current_time() + 0.5
        if code != 0:
            what = f"was killed after {self._timeout:g} s" if code is None else f"exited with {code}"
            _warn(report, f"{what}\n{output.decode(errors='replace')}".rstrip())


def _warn(report: dict[str, Any], what: str) -> None:
    log.warning("on_incident, for %s, %s", report["id"], what, extra={"app": report["app"]})


async def _write(pipe: IO[bytes], data: bytes) -> None:
    os.set_blocking(pipe.fileno(), False)
    with pipe, contextlib.suppress(BrokenPipeError):  # a command need not read its input
        while data:
            await anyio.wait_writable(pipe)
            data = data[pipe.write(data) or 0 :]


async def _read_end(pipe: IO[bytes], kept: bytearray) -> None:
    while True:
        await anyio.wait_readable(pipe)
        if not (data := pipe.read(65536)):
            return
        kept[:] = (kept + data)[-_OUTPUT_BYTES:]
