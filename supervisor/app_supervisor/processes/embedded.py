"""For `supervisor dev`: a worker in the front's own process, on its loop, where a debugger can reach it."""

import asyncio
import os
import tempfile
from importlib.metadata import entry_points

from app_protos.slate import Slate
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.worker import Worker, assignment, slots_for
from app_supervisor.tasks import spawn


class _EmbeddedWorker(Worker):
    judged = False

    def kill(self) -> None:
        if not self.exited.done():
            self.exited.set_result(0)
            self.gone.set_result(None)


class EmbeddedLauncher:
    """Making one imports the app. Run the front on its `loop`."""

    def __init__(self, name: str, settings: AppSettings) -> None:
        (entry,) = entry_points(group="app_supervisor", name="embedded_worker")
        with tempfile.TemporaryFile() as file:
            self._slate = Slate.create(file.fileno(), slots_for(settings))
            self.loop, self._link, self._serve = entry.load()(
                assignment(name, settings, settings.env), file.fileno()
            )
        self._used = False

    async def start(self, name: str, settings: AppSettings, as_of: float | None) -> Worker:
        if self._used:
            raise StartError(
                "`supervisor dev` runs the app in its own process; press Ctrl-C, and run it again"
            )
        self._used = True
        worker = _EmbeddedWorker()
        worker.pid, worker.slate = os.getpid(), self._slate
        down, up = asyncio.Queue[bytes](), asyncio.Queue[bytes]()
        spawn(worker.link.run(up.get, down.put)).set_name("link")
        spawn(self._link.run(down.get, up.put)).set_name("link")
        serving = spawn(self._serve())
        await worker.ready()
        serving.add_done_callback(lambda _: worker.kill())
        return worker

    async def measure(self, exactly: bool = False) -> int:
        return 0

    def keep_only(self, apps: list[AppSettings]) -> None:
        """It has nothing to let go of."""
