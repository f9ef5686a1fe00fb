"""The front's handle on one worker. It is used once, and killing it twice is safe."""

import asyncio
import itertools
from typing import Any, Protocol

from app_protos import link_pb2 as wire
from app_protos.link_pb2 import Assignment, Frame, Report
from app_protos.report_pb2 import Manifest
from app_protos.transport.link import Link
from app_protos.transport.slate import Slate
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.code import Code, Location
from app_supervisor.processes.programs.program import RunProgram


class WorkerHandle:
    """What is the same for a forked worker and for the one that `supervisor dev` embeds.

    `exited` and `gone` are shared futures: wait for them with `asyncio.wait`, which never cancels them.
    """

    slate: Slate
    manifest: Manifest
    code: Code
    described: Manifest | None = None  # with schemas, once someone has asked
    judged = True  # False where a silent loop may be standing at a breakpoint

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.pid = 0
        self.link = Link(self._receive)
        self.report = Report()
        self.exited: asyncio.Future[int] = loop.create_future()
        # Done once all that it started is dead too, and its last frames and output have been read.
        self.gone: asyncio.Future[None] = loop.create_future()
        self._started: asyncio.Future[Manifest | str] = loop.create_future()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._questions = itertools.count(1)

    @property
    def memory(self) -> int:
        """Bytes of the worker and its descendants, as last measured."""
        return 0

    @property
    def cpu_total(self) -> float:
        """CPU seconds of the worker and its descendants, dead ones too. Final once it is `gone`."""
        return 0

    def cpu_seconds(self) -> float:
        """CPU seconds of the worker's own threads, read now."""
        return 0

    def cpu_wait_seconds(self) -> float:
        """How long its threads have been runnable but not running, read now. It never decreases."""
        return 0

    def kill(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Free the slate and all else. Call it once, after `gone`."""
        self.slate.close()

    def catch_up(self) -> None:
        """Bring what it has printed into the log."""

    async def dump_stacks(self, seconds: float) -> str:
        """Return a stack dump.

        Use it only before a kill, as it can crash a busy process, or after a crash.
        """
        return ""

    async def ready(self) -> None:
        await self._wait_for(self._started)
        outcome = self._started.result() if self._started.done() else None
        if isinstance(outcome, str):
            raise StartError(outcome)
        if outcome is None or self.exited.done():
            raise StartError(f"the worker {describe_exit(self.exited.result())} as it started")
        if outcome.routes:
            self.code.routes = Manifest(routes=outcome.routes).SerializeToString()
        else:
            outcome.MergeFromString(self.code.routes)
        self.manifest = outcome

    async def ask(self, kind: wire.Kind, seconds: float, payload: bytes = b"") -> bytes | None:
        """Send the worker a question, and return its answer, or None if its loop does not answer in time."""
        number = next(self._questions)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.link.send(number, kind, payload)
        try:
            await self._wait_for(answer, seconds)
            return answer.result() if answer.done() else None
        finally:
            del self._answers[number]

    async def _wait_for(self, future: asyncio.Future[Any], seconds: float | None = None) -> None:
        """Wait for `future`, or for the worker's exit if that comes first."""
        await asyncio.wait([future, self.exited], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    def _receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.REPORT:
            self.report = Report.FromString(payload)
        elif frame.kind == wire.ANSWER and frame.call in self._answers:
            self._answers[frame.call].set_result(payload)
        elif frame.kind == wire.READY:
            self._started.set_result(Manifest.FromString(payload))
        elif frame.kind == wire.FAILED:
            self._started.set_result(payload.decode())


class Launcher(Protocol):
    run_program: RunProgram

    async def start(
        self,
        name: str,
        settings: AppSettings,
        fresh_after: float | None,
        code: Code | None = None,
        location: Location | None = None,
    ) -> WorkerHandle:
        """Return a ready worker, or raise StartError.

        If this raises or is cancelled, the process and its descendants are gone first.

        The worker runs `code`, or with None what is on disk, at `location` if that is given. Its libraries
        are no older than the monotonic time `fresh_after`. None is a recovery, which takes them as they are,
        and waits in no queue.
        """

    async def measure(self, exactly: bool = False) -> int:
        """Update each worker's `memory` and `cpu_total`, and return the memory of all of our processes.

        That leaves out the front's growth since the first call, which killing a worker would not free.
        If the system refuses, for lack of descriptors say, the last figures stand.
        """

    def keep_only(self, apps: list[tuple[AppSettings, Code | None]]) -> None:
        """Let go of the templates that none of these apps needs. Call it every few seconds."""


def assignment(name: str, settings: AppSettings, code: Code, import_only: bool = False) -> Assignment:
    keys = {field.name for field in Assignment.DESCRIPTOR.fields} - {"directory"}
    fields = settings.model_dump(include=keys)
    if settings.max_memory:  # on tmpfs the spool is the worker's memory, which slow clients must not fill
        fields["max_spooled"] = min(settings.max_spooled, settings.max_memory // 4)
    fields["routes_are_known"] = bool(code.routes)
    return Assignment(name=name, directory=code.directory, import_only=import_only, **fields)


def slots_for(settings: AppSettings) -> int:
    """Return the slate's size. It allows for calls outside max_calls, such as answered ones that linger."""
    return 2 * settings.max_calls + 1024
