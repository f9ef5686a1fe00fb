"""The front's handle on one worker. It is used once, and killing it twice is safe."""

import asyncio
import itertools
import signal
from typing import Protocol

from app_protos import link_pb2 as wire
from app_protos.link import Link
from app_protos.link_pb2 import Assignment, Frame, Report
from app_protos.report_pb2 import Manifest
from app_protos.slate import Slate
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.tasks import first_of


class Worker:
    """What is the same for a forked worker and for the one that `supervisor dev` embeds."""

    slate: Slate
    manifest: Manifest
    described: Manifest | None = None  # with schemas, once someone has asked
    judged = True
    memory = 0  # bytes, as last measured

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.pid = 0
        self.link = Link(self._receive)
        self.report = Report()
        self.exited: asyncio.Future[int] = loop.create_future()
        # So has all that it started, and its last frames and output have been read.
        self.gone: asyncio.Future[None] = loop.create_future()
        self._started: asyncio.Future[Manifest | str] = loop.create_future()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._questions = itertools.count(1)

    def kill(self) -> None:
        raise NotImplementedError

    def catch_up(self) -> None:
        """Bring what it has printed into the log."""

    def cpu_seconds(self) -> float:
        return 0

    async def dump_stacks(self, seconds: float) -> str:
        """Only before a kill, since it can crash a busy process. After a fault, what the fault wrote."""
        return ""

    async def ready(self) -> None:
        await first_of(self._started, self.exited)
        outcome = self._started.result() if self._started.done() else None
        if isinstance(outcome, str):
            raise StartError(outcome)
        if outcome is None or self.exited.done():
            raise StartError(f"the worker {describe_exit(self.exited.result())} as it started")
        self.manifest = outcome

    async def ask(self, kind: wire.Kind, seconds: float) -> bytes | None:
        """None if its loop does not answer in time."""
        number = next(self._questions)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.link.send(number, kind)
        try:
            await first_of(answer, self.exited, timeout=seconds)
            return answer.result() if answer.done() else None
        finally:
            del self._answers[number]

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
    async def start(self, name: str, settings: AppSettings, as_of: float | None) -> Worker:
        """Returns a worker that is ready, or raises StartError. Cancelling it kills the worker.

        The worker's libraries are no older than the monotonic time `as_of`. None is a recovery,
        which takes them as they are, and waits in no queue.
        """

    async def measure(self, exactly: bool = False) -> int:
        """Set each worker's `memory`, and return what all of our processes use together."""

    def keep_only(self, apps: list[AppSettings]) -> None:
        """Let go of what no app needs any more."""


def assignment(
    name: str, settings: AppSettings, env: dict[str, str], import_only: bool = False
) -> Assignment:
    keys = {field.name for field in Assignment.DESCRIPTOR.fields} - {"env"}
    return Assignment(name=name, env=env, import_only=import_only, **settings.model_dump(include=keys))


def slots_for(settings: AppSettings) -> int:
    """Calls that were given up keep their slots while they linger, but don't count towards max_calls."""
    return 2 * settings.max_calls + 1024


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
