"""One attempt to start a worker: what was asked for, and what the attempt holds so far."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from app_protos.link_pb2 import Assignment
from app_protos.process.shared_frameworks import CANNOT_SHARE
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError
from app_supervisor.processes.children.child import Child
from app_supervisor.processes.code import Code
from app_supervisor.processes.templates.template_handle import TemplateHandle, TemplateStage
from app_supervisor.processes.workers.forked import ForkedWorker
from app_supervisor.processes.workers.worker_handle import assignment

_FORK_SECONDS = 2  # a template that takes longer over a fork that we have given up is killed
_DUMP_SECONDS = 0.2


@dataclass
class StartAttempt:
    name: str
    settings: AppSettings
    fresh_after: float | None
    code: Code
    pinned: bool  # `code` has started before, so the disk must not replace it
    import_only: bool
    frameworks: frozenset[str] | None = None  # the frameworks to share, once that is decided
    failures: int = 0
    worker: ForkedWorker | None = None
    template: TemplateHandle | None = None  # the template that the attempt used last
    templates: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # that it uses

    def use(self, template: TemplateHandle) -> None:
        if not template.failure:
            self.templates.enter_context(template.in_use())
        self.template = template

    async def wait_for_setup(self, template: TemplateHandle) -> None:
        self.use(template)
        if not template.setup_ended.done():
            await asyncio.wait([template.setup_ended])

    async def wait_for(self, template: TemplateHandle) -> None:
        """Use a template, and wait until it is ready."""
        await self.wait_for_setup(template)
        if template.failure:
            raise StartError(template.failure)

    def assignment(self) -> Assignment:
        return assignment(self.name, self.settings, self.code, self.import_only)

    @property
    def importer(self) -> Child | None:
        """The process that is importing the app, if the attempt has got that far."""
        process = self.worker or (self.template if self.template and self.template.app else None)
        return process.child if process else None

    @property
    def could_not_share(self) -> bool:
        return bool(
            (child := self.importer) and child.exited.done() and child.exited.result() == CANNOT_SHARE
        )

    @property
    def failed_by_accident(self) -> bool:
        """A spare or a template that had started well has died, before the app had any part in it."""
        if self.worker:
            return not self.worker.has_begun
        template = self.template
        return bool(
            template
            and (template.stage is TemplateStage.READY or (template.parent and not template.child.pid))
        )

    async def abandon(self, error: BaseException) -> BaseException:
        """End all that the attempt made, and return what to raise. Shield this from cancellation."""
        try:
            return await self._explain(error)
        finally:
            await self._end_worker()
            self.templates.close()
            await self._end_template(isinstance(error, TimeoutError))
            self.worker = self.template = None

    async def _explain(self, error: BaseException) -> BaseException:
        """Add the stacks of a process that hung or crashed."""
        if not isinstance(error, StartError | OSError):
            return error
        problem, dump = str(error), ""
        if timed_out := isinstance(error, TimeoutError):
            problem = f"it was not ready within the start_timeout of {self.settings.start_timeout:g} s"
        elif isinstance(error, OSError):
            problem = f"the front can't open what a worker needs: {error}"
        if child := self.importer:
            child.output.catch_up()
            if timed_out or child.exited.done():
                dump = await child.dump_stacks(_DUMP_SECONDS)
        elif timed_out and self.settings.preload:
            problem += "; check `preload`"
        own = [line for line in dump.splitlines() if "/app_worker/" not in line and "<frozen" not in line]
        return StartError("\n".join([problem, *own]).strip())

    async def _end_worker(self) -> None:
        if (worker := self.worker) and self.template:
            worker.kill()
            await asyncio.wait([worker.exited], timeout=_FORK_SECONDS)
            if not worker.pid and not worker.exited.done():
                self.template.retire("the template stopped answering")
            await asyncio.wait([worker.gone])
            worker.close()

    async def _end_template(self, timed_out: bool) -> None:
        if not (template := self.template):
            return
        if timed_out and template.setup_ended.done() and not self.worker:
            template.retire("the template stopped answering")
        if not template.users:
            importing = not template.setup_ended.done()
            if (importing and timed_out) or (template.app and (importing or not self.pinned)):
                template.retire()
            if template.failure:
                await asyncio.wait([template.gone])
