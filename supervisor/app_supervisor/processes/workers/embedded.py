"""For `supervisor dev`: a worker in the front's own process, on its loop, where a debugger can reach it."""

import asyncio
import os
import socket
from importlib.metadata import entry_points

from app_protos.transport.link_stream import Answering, Dialling
from app_protos.transport.slate import Slate, slate_file
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.code import Code, Location
from app_supervisor.processes.programs.program import Program, RunProgram
from app_supervisor.processes.workers.worker_handle import WorkerHandle, assignment, slots_for


class _EmbeddedWorker(WorkerHandle):
    judged = False
    serving: asyncio.Task[bool]

    def kill(self) -> None:
        if not self.exited.done():
            self.exited.set_result(0)
            self.gone.set_result(None)


async def _refuse_program(*_: object, **__: object) -> Program:
    raise StartError("`supervisor dev` runs no programs; use `supervisor run`, or `supervisor serve`")


class EmbeddedLauncher:
    """The launcher for `dev`. Creating it imports the app. Run the front on its `loop`."""

    def __init__(self, name: str, settings: AppSettings) -> None:
        (entry,) = entry_points(group="app_supervisor", name="embedded_worker")
        self._code = Code(settings.directory)
        with open(slate_file(slots_for(settings)), "rb") as file:
            self._slate = Slate(file.fileno())
            self.loop, self._link, self._serve = entry.load()(
                assignment(name, settings, self._code), settings.loop, file.fileno()
            )
        self._used = False
        self.run_program: RunProgram = _refuse_program

    async def start(
        self,
        name: str,
        settings: AppSettings,
        fresh_after: float | None,
        code: Code | None = None,
        location: Location | None = None,
    ) -> WorkerHandle:
        if self._used:
            raise StartError(
                "`supervisor dev` runs the app in its own process; press Ctrl-C, and run it again"
            )
        self._used = True
        worker = _EmbeddedWorker()
        worker.pid, worker.slate, worker.code = os.getpid(), self._slate, self._code
        worker.link.use_rings(self._slate.to_worker, self._slate.to_front)
        ours, theirs = socket.socketpair()
        _, stream = await self.loop.create_unix_connection(lambda: Answering(worker.link), sock=ours)
        await self.loop.create_unix_connection(lambda: Dialling(self._link), sock=theirs)
        # A plain task, as in a real worker: an anyio scope would change how the app is cancelled.
        worker.serving = asyncio.create_task(self._serve())
        await worker.ready()
        for ending in (worker.serving, stream.closed):
            ending.add_done_callback(lambda _: worker.kill())
        return worker

    async def measure(self, exactly: bool = False) -> int:
        return 0

    def keep_only(self, apps: list[tuple[AppSettings, Code | None]]) -> None:
        """Do nothing, since `dev` has no templates."""
