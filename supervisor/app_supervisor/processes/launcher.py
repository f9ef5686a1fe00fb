"""Start workers: find or make the app's template, take a blank worker from it, and assign it the app."""

import asyncio
import contextlib
import logging
import os
import pwd
import shutil
from collections.abc import AsyncIterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

from app_protos import marks
from app_supervisor.config.settings import AppSettings
from app_supervisor.processes import StartError, memory
from app_supervisor.processes.environment import Recipe
from app_supervisor.processes.forked import ForkedWorker
from app_supervisor.processes.links import Links
from app_supervisor.processes.output import Output
from app_supervisor.processes.reaper import Reaper
from app_supervisor.processes.template import Template
from app_supervisor.processes.worker import Worker, describe_exit
from app_supervisor.reporting.logs import Logs
from app_supervisor.tasks import first_of, spawn

log = logging.getLogger("app_supervisor")

_SPARE_DELAY = 0.05  # so that making the next spare does not slow the start that used the last
_TURN_SECONDS = 5


class ForkingLauncher:
    def __init__(self, run_folder: Path, inherited: Mapping[str, str], logs: Logs, import_only: bool) -> None:
        self._import_only = import_only
        self._folder = run_folder
        self._inherited = inherited
        self._logs = logs
        self._reaper = Reaper()
        self._links = Links()
        self._marks = marks.new_range()
        self._next_marks = iter(self._marks)
        self._meter = memory.Meter(self._marks)
        self._templates: dict[Recipe, Template] = {}
        # A forked and linked worker for each template, which takes most of the time out of a recovery.
        self._spares: dict[Template, asyncio.Task[ForkedWorker | StartError]] = {}
        self._workers: set[ForkedWorker] = set()
        self._by_app: dict[str, set[ForkedWorker]] = {}
        self._turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)) + 2)
        self._closed = False

    async def open(self) -> None:
        # A copy, so that no other package of ours is on an app's path, and an upgrade on disk
        # can't give this front a worker from another release.
        for package in ("app_worker", "app_protos"):
            spec = find_spec(package)
            assert spec and spec.origin
            shutil.copytree(os.path.dirname(spec.origin), self._folder / "lib" / package)
        for path in [self._folder / "lib", *(self._folder / "lib").rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        await self._links.start()

    async def close(self) -> None:
        self._closed = True
        self.keep_only([])
        for worker in self._workers:
            worker.kill()
        if self._workers:
            await asyncio.wait([worker.gone for worker in self._workers], timeout=1)
        await asyncio.to_thread(marks.kill, self._marks, patience=1)

    async def start(self, name: str, settings: AppSettings, as_of: float | None) -> Worker:
        if settings.exclusive:  # even one whose start failed, or was given up, must be gone first
            while earlier := self._by_app.get(name):
                await asyncio.wait([worker.gone for worker in earlier])
        template = await asyncio.shield(spawn(self._template_for(settings, as_of)))
        if isinstance(template, StartError):
            raise template
        worker = None
        try:
            async with self._turn(as_of is not None) as turn, asyncio.timeout(settings.start_timeout):
                worker = await self._take(template, settings.start_timeout)
                self._by_app.setdefault(name, set()).add(worker)
                worker.gone.add_done_callback(lambda _: self._by_app[name].discard(worker))
                worker.assign(name, settings, self._import_only)
                turn.append(worker)
                await worker.ready()
                return worker
        except BaseException as error:
            if worker is None:
                raise _explain(error, settings, "") from None
            try:
                dump = (
                    await worker.dump_stacks(0.2)
                    if isinstance(error, TimeoutError) or worker.exited.done()
                    else ""
                )
            finally:
                worker.catch_up()
                worker.kill()
            raise _explain(error, settings, dump) from None
        finally:
            asyncio.get_running_loop().call_later(
                _SPARE_DELAY, self._make_spare, template, settings.start_timeout
            )

    async def measure(self, exactly: bool = False) -> int:
        others = [os.getpid(), *(template.pid for template in self._templates.values())]
        living = [worker for worker in self._workers if worker.pid and not worker.exited.done()]
        return await self._meter.measure(living, others, exactly)

    def keep_only(self, apps: list[AppSettings]) -> None:
        for recipe in self._templates.keys() - set(map(Recipe.of, apps)):
            self._discard(self._templates[recipe])

    @contextlib.asynccontextmanager
    async def _turn(self, queued: bool) -> AsyncIterator[list[ForkedWorker]]:
        """Hundreds of imports at once would all outlast start_timeout, and starve the apps that serve.
        So they take turns, but one that is waiting for something gives its turn up."""
        workers: list[ForkedWorker] = []

        async def hold() -> None:
            give_up = monotonic() + _TURN_SECONDS
            while monotonic() < give_up and all(worker.is_runnable() for worker in workers):
                await asyncio.sleep(0.1)

        if not queued:
            yield workers
            return
        await self._turns.acquire()
        holding = spawn(hold())
        holding.add_done_callback(lambda _: self._turns.release())
        try:
            yield workers
        finally:
            holding.cancel()

    async def _template_for(self, settings: AppSettings, as_of: float | None) -> Template | StartError:
        recipe = Recipe.of(settings)
        while template := self._templates.get(recipe):
            if not template.failure and (
                as_of is None or await template.is_current(as_of, settings.start_timeout)
            ):
                return template
            self._discard(template)
        setup = {
            "link": self._links.name,
            "front": os.getpid(),
            "marks": [self._marks.start, self._marks.stop],
        }
        boot = self._folder / "lib/app_worker/runtime/boot.py"
        try:
            template = Template(recipe, boot, self._inherited, setup, self._reaper, Output(self._logs, ""))
        except StartError as error:
            return error
        self._templates[recipe] = template
        return template

    def _discard(self, template: Template) -> None:
        template.retire("the template was retired")
        if self._templates.get(template.recipe) is template:
            del self._templates[template.recipe]
        if spare := self._spares.pop(template, None):
            spare.add_done_callback(_kill_unwanted)

    def _make_spare(self, template: Template, seconds: float) -> None:
        if template not in self._spares and not template.failure and not self._closed:
            self._spares[template] = spawn(self._fork(template, seconds))

    async def _take(self, template: Template, seconds: float) -> ForkedWorker:
        spare = self._spares.pop(template, None)
        forking = spare or spawn(self._fork(template, seconds))
        try:
            worker = await asyncio.shield(forking)
        except asyncio.CancelledError:
            forking.add_done_callback(_kill_unwanted)
            raise
        if spare and (isinstance(worker, StartError) or worker.exited.done()):
            return await self._take(template, seconds)
        if isinstance(worker, StartError):
            raise worker
        return worker

    async def _fork(self, template: Template, seconds: float) -> ForkedWorker | StartError:
        mark, asked = next(self._next_marks), monotonic()
        try:
            tmp = self._folder / str(mark - self._marks.start)
            worker = ForkedWorker(mark, Output(self._logs, ""), tmp, self._reaper.watched)
        except OSError as error:
            return StartError(f"the front can't open what a worker needs: {error.strerror}")
        self._workers.add(worker)
        self._links.expected[worker.token] = worker
        worker.gone.add_done_callback(lambda _: self._workers.remove(worker))
        try:
            try:
                if user := template.recipe.user:  # or it could not open /dev/stdout
                    os.fchown(worker.output.write_end, pwd.getpwnam(user).pw_uid, -1)
                worker.pid = worker.output.pid = await template.fork(worker.token, mark, worker.fds, seconds)
            except StartError:
                worker.on_exit(1)
                raise
            finally:
                os.close(worker.output.write_end)
            self._reaper.watch(worker.pid, asked, worker.on_exit)
            await first_of(worker.linked, worker.exited, timeout=seconds)
            if not worker.linked.done():
                worker.kill()
                how = describe_exit(worker.exited.result()) if worker.exited.done() else "was still silent"
                raise StartError(f"the new worker {how} before it had reached the front; see the log")
        except StartError as error:
            return error
        finally:
            self._links.expected.pop(worker.token, None)
        worker.blank_memory = memory.resident(template.pid)
        return worker


def _kill_unwanted(forking: asyncio.Task[ForkedWorker | StartError]) -> None:
    if not forking.cancelled() and isinstance(worker := forking.result(), ForkedWorker):
        worker.kill()


def _explain(error: BaseException, settings: AppSettings, dump: str) -> BaseException:
    own = "\n".join(
        line for line in dump.splitlines() if "/app_worker/" not in line and "<frozen" not in line
    )
    if isinstance(error, TimeoutError):
        return StartError(
            f"it was not ready within the start_timeout of {settings.start_timeout:g} s\n{own}".strip()
        )
    if isinstance(error, StartError | OSError):
        return StartError(f"{error}\n{own}".strip())
    return error
