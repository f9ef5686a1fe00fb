"""Start workers: find the app's template, take a blank worker from it, and assign it the app."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from functools import partial
from time import monotonic
from typing import Self

import anyio

from app_supervisor.config.settings import AppSettings
from app_supervisor.host.folders import RunFolder
from app_supervisor.host.services import background_tasks
from app_supervisor.processes import StartError
from app_supervisor.processes.children import memory
from app_supervisor.processes.children.child_output import LineSink
from app_supervisor.processes.children.children import Children
from app_supervisor.processes.code import Code, Location
from app_supervisor.processes.programs.program import RunProgram
from app_supervisor.processes.programs.starter import run_program
from app_supervisor.processes.templates.start_attempt import StartAttempt
from app_supervisor.processes.templates.template_handle import TemplateHandle
from app_supervisor.processes.templates.template_tree import TemplateTree
from app_supervisor.processes.workers.forked import ForkedWorker
from app_supervisor.processes.workers.worker_handle import WorkerHandle

_SPARE_DELAY = 0.05  # so that making the next spare does not slow the start that used the last
_TURN_SECONDS = 5
_MOST_ACCIDENTS = 3


class ForkingLauncher(anyio.AsyncContextManagerMixin):
    """Enter it with `async with`. Leaving the block kills every process that it started."""

    def __init__(
        self, folder: RunFolder, inherited: Mapping[str, str], logs: LineSink, import_only: bool = False
    ) -> None:
        self._folder = folder
        self._inherited = inherited
        self._logs = logs
        self._import_only = import_only
        # A forked and linked worker for each template, which takes most of the time out of a recovery.
        self._spares: dict[TemplateHandle, ForkedWorker] = {}
        self._turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)) + 2)

    @contextlib.asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with background_tasks() as self._tasks:
            self._children = Children(self._tasks, self._folder, self._inherited, self._logs)
            self._templates = TemplateTree(self._tasks, self._children)
            self._meter = memory.MemoryMeter(self._children)
            self.run_program: RunProgram = partial(run_program, self._tasks, self._children)
            try:
                yield self
            finally:
                self.kill_all()

    def kill_all(self) -> None:
        """Blocks until every template, worker and program is dead, with all that they started."""
        self._children.kill_all()
        for child in self._children.by_mark.values():
            child.output.catch_up()

    async def start(
        self,
        name: str,
        settings: AppSettings,
        fresh_after: float | None,
        code: Code | None = None,
        location: Location | None = None,
    ) -> WorkerHandle:
        pinned = code is not None
        code = code or Code(settings.directory, location=location)
        start = StartAttempt(name, settings, fresh_after, code, pinned, self._import_only)
        while True:
            try:
                worker = await self._try(start)
                break
            except BaseException as error:
                again = isinstance(error, StartError | ConnectionError) and self._may_try_again(start)
                with anyio.CancelScope(shield=True):
                    failure = await start.abandon(error)
                if not again:
                    raise failure from None
        worker.resources.enter_context(start.templates)
        if not pinned:
            self._templates.supersede(name, worker.code)
        return worker

    async def measure(self, exactly: bool = False) -> int:
        return await self._meter.measure(exactly)

    def keep_only(self, apps: list[tuple[AppSettings, Code | None]]) -> None:
        self._templates.keep_only(apps)
        with contextlib.suppress(OSError):  # the next start that needs the files says what is wrong
            self._folder.restore()

    def _may_try_again(self, start: StartAttempt) -> bool:
        if start.could_not_share:
            return self._templates.share_less(start)
        start.failures += 1
        return start.failed_by_accident and start.failures < _MOST_ACCIDENTS

    async def _try(self, start: StartAttempt) -> ForkedWorker:
        settings, began = start.settings, monotonic()
        if start.fresh_after is not None:
            self._folder.restore()
        with anyio.fail_after(settings.start_timeout):
            template = await self._templates.find(start)
        time_left = settings.start_timeout - (monotonic() - began)  # the wait for a turn does not count
        async with self._turn(start):
            with anyio.fail_after(time_left):
                if settings.preload_app:
                    template = await self._templates.preload_app(template, start)
                worker = start.worker = self._take_spare(template, settings) or self._fork(template)
                try:
                    await self._assign(worker, start, start.pinned)
                    worker.begin()
                    await worker.ready()
                finally:
                    self._tasks.start_soon(self._prepare_for_recovery, template, start)
        return worker

    async def _assign(self, worker: ForkedWorker, start: StartAttempt, pinned: bool) -> None:
        await worker.wait_until_linked()
        if worker.settings is None:
            worker.assign(start.assignment(), start.settings, start.code, pinned)

    @contextlib.asynccontextmanager
    async def _turn(self, start: StartAttempt) -> AsyncIterator[None]:
        """Limit how many apps import at once.

        Hundreds together would all outlast start_timeout, and starve the apps that serve. An import that is
        blocked, rather than running, gives up its turn.
        """

        async def hold() -> None:
            with anyio.move_on_after(_TURN_SECONDS):
                # Poll, since nothing signals that a process has blocked.
                while not ended.done() and (not start.importer or start.importer.is_runnable()):
                    await asyncio.wait([ended], timeout=0.1)
            self._turns.release()

        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if start.fresh_after is not None:
            await self._turns.acquire()
            self._tasks.start_soon(hold)
        try:
            yield
        finally:
            ended.set_result(None)

    def _take_spare(self, template: TemplateHandle, settings: AppSettings) -> ForkedWorker | None:
        spare = self._spares.get(template)
        if spare and spare.settings not in (None, settings):
            spare.kill()
            return None
        return self._spares.pop(template, None)

    async def _prepare_for_recovery(self, template: TemplateHandle, start: StartAttempt) -> None:
        """After a start, keep as much ready for the next as is worth its memory."""
        await anyio.sleep(_SPARE_DELAY)
        if template in self._spares or template.failure or self._import_only:
            return
        if template.app or not self._templates.shares_nothing(start):
            await self._keep_spare(template, start)
        elif self._templates.is_dispensable(template, start):
            template.retire()

    async def _keep_spare(self, template: TemplateHandle, start: StartAttempt) -> None:
        """Keep a spare worker until it is taken or dies. A preloaded app's spare is assigned in advance."""
        try:
            spare = self._spares[template] = self._fork(template)
        except OSError:  # the next start forks for itself, and says what is wrong
            return
        with contextlib.suppress(StartError, OSError):
            await spare.wait_until_linked()
            if template.app and self._spares.get(template) is spare:
                await self._assign(spare, start, pinned=True)
            await asyncio.wait([spare.exited, template.child.exited], return_when=asyncio.FIRST_COMPLETED)
        if self._spares.get(template) is spare:
            del self._spares[template]
            spare.kill()
            await asyncio.wait([spare.gone])
            spare.close()

    def _fork(self, template: TemplateHandle) -> ForkedWorker:
        worker = ForkedWorker(self._children, template.recipe.user, template.fork)
        self._tasks.start_soon(worker.run)
        return worker
