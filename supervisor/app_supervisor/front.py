"""The front, put together: its keepers, its doors, and the order in which they start and stop."""

import asyncio
import gc
import logging
import os
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import anyio

from app_protos import admin_pb2
from app_protos.errors import CallError
from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load
from app_supervisor.config.settings import Config
from app_supervisor.doors import listeners
from app_supervisor.doors.access import Access, Credentials
from app_supervisor.doors.admin.admin_listener import AdminListener
from app_supervisor.doors.admin.operations import Admin
from app_supervisor.doors.sockets.app_listeners import AppListeners
from app_supervisor.doors.sockets.table import ADMIN_SOCKET, Sockets
from app_supervisor.host.heap_trimming import give_back_memory
from app_supervisor.host.services import Services
from app_supervisor.keeping import periodic
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.history import Histories
from app_supervisor.keeping.jobs.job_ledger import JobLedger
from app_supervisor.keeping.plan.app_state import COULD_NOT_START, Canary, Reply
from app_supervisor.keeping.retiring import retire
from app_supervisor.keeping.scheduler import Scheduler
from app_supervisor.keeping.view import View
from app_supervisor.keeping.workers.dependencies import Dependencies
from app_supervisor.processes.workers.worker_handle import Launcher
from app_supervisor.reporting.incidents.notifying import Notifier
from app_supervisor.reporting.incidents.store import Incidents
from app_supervisor.reporting.log.logs import Logs
from app_supervisor.reporting.observers import Observers
from app_supervisor.reporting.status.problems.recording import ProblemRecorder
from app_supervisor.routing.admission.locks import Locks

if TYPE_CHECKING:
    from app_supervisor.doors.temporal.polling import TemporalDoor

log = logging.getLogger("app_supervisor")

_MIB = 1 << 20


class FrontSetup(NamedTuple):
    apps_file: str
    state_dir: str
    sockets: Sockets
    last_credentials: Credentials | None = None
    jobs_file: int | None = None  # the jobs' records, which all fronts share


class Front:
    """The front's parts.

    Inside `services.running()`, start `apps`, call `open` and `accept`, and end with `stop` or `retire`.
    """

    def __init__(
        self, setup: FrontSetup, config: Config, launcher: Launcher, logs: Logs, locks: Locks
    ) -> None:
        # All that is imported lives for ever, and need not be walked again. This must come before any app
        # starts, or its first worker could never be collected.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        apps_file, state_dir, sockets, last_credentials, jobs_file = setup
        self.apps_file, self.state_dir, self.sockets = apps_file, state_dir, sockets
        self.config = config  # as it was at the start
        self.access = Access(sockets.server, last_credentials)
        self.logs = logs
        self._notifier = Notifier(config.server, os.path.dirname(apps_file))
        self.incidents = Incidents(state_dir, config.server.max_incidents, self._notifier.add)
        self.services = Services()
        self._observers = Observers(config.server, logs)
        self.histories = Histories(state_dir)
        ledger = JobLedger(jobs_file, locks, state_dir)
        self.apps = Apps(
            Dependencies(
                launcher,
                logs,
                self.incidents,
                self._observers.all,
                locks,
                lambda name, settings: self.app_listeners.reserve(name, settings),
                self.histories,
                ledger,
                apps_file,
            ),
            self.services,
        )
        self._scheduler = Scheduler(ledger, lambda: self.apps.keepers, self.incidents.add, self.histories)
        self._problems = ProblemRecorder(self._view_of, lambda: self.upgrading)
        self.apps.observers += [self._scheduler.on_change, self._problems.on_new_view]
        self.listeners = {key: bound.shown() for key, bound in sockets.of_server.items()}
        self.app_listeners = AppListeners(sockets, self.apps)
        self.stopping = False
        self.reloadable = True
        self.upgrading = False
        self.upgrade: Callable[[], Awaitable[admin_pb2.UpgradeResponse]] = _refuse_upgrade
        self.memory_limit: int | None = None
        self._doors: listeners.Listeners | None = None
        self._admins: list[AdminListener] = []
        self._is_accepting = False
        self._receive_limit = _receive_limit(config)
        self._reading = asyncio.Lock()
        self._temporal: TemporalDoor | None = None

    def _view_of(self, name: str) -> View | None:
        keeper = self.apps.keepers.get(name)
        return keeper.view if keeper else None

    async def open(self) -> None:
        """Build the listeners without accepting, so that any failure comes before the old front retires."""
        server, sockets, apps = self.sockets.server, self.sockets.by_key, self.apps
        self._doors = listeners.Listeners(
            self.sockets, self.app_listeners, apps, self.access, lambda: not self.stopping
        )
        limit = self._receive_limit
        self._admins.append(AdminListener(sockets[ADMIN_SOCKET], Admin(self), limit, None))
        if server.admin:
            self._admins.append(AdminListener(sockets["admin"], Admin(self), limit, self.access))
        self._make_temporal_door(self.config)
        self.services.start("check of apps", partial(periodic.check_apps, apps))
        self.services.start("check of memory", partial(periodic.check_memory, apps, self.memory_limit))
        self.services.start("return of memory", partial(give_back_memory, self._buffered, self._restarts))
        self.services.start("on_incident", self._notifier.run)

    def accept(self) -> None:
        assert self._doors
        self._is_accepting = True
        self.services.start("listeners", self._doors.serve)
        self.services.start("scheduler", self._scheduler.run)
        self.services.start("record of problems", self._problems.run)
        for admin in self._admins:
            self.services.start("admin listener", admin.serve)
        if self._temporal:
            self.services.start("Temporal door", self._temporal.run)

    def replace_admin_socket(self) -> None:
        """Raises InUseError."""
        self.sockets.replace_admin_socket(self.state_dir)
        admin = AdminListener(self.sockets.by_key[ADMIN_SOCKET], Admin(self), self._receive_limit, None)
        self._admins.append(admin)
        self.services.start("admin listener", admin.serve)

    def adopt(self, connection: int) -> None:
        assert self._doors
        self._doors.adopt(connection)

    def _make_temporal_door(self, config: Config) -> None:
        if self._temporal is None and any(app.task_queue for app in config.apps.values()):
            from app_supervisor.doors.temporal.polling import TemporalDoor

            self._temporal = TemporalDoor(self.apps, self.config.temporal)
            if self._is_accepting:
                self.services.start("Temporal door", self._temporal.run)

    def check_can_change(self) -> None:
        if self.stopping:
            raise CallError("app_unavailable", "the supervisor is shutting down")
        self.check_not_upgrading()

    def check_not_upgrading(self) -> None:
        """Refuse a change during an upgrade: the new front has already read the apps, and would miss it."""
        if self.upgrading:
            raise CallError("app_unavailable", "an upgrade is under way; try again when it has ended")

    def _buffered(self) -> int:
        return sum(queue.buffer.used for queue in self.apps.router.queues.values())

    def _restarts(self) -> int:
        return sum(queue.figures.restarts.total() for queue in self.apps.router.queues.values())

    async def read_config(self) -> Config:
        if not self.reloadable:
            raise CallError(
                "invalid_request", "`supervisor dev` loads its app once; press Ctrl-C, and run it again"
            )
        async with self._reading:  # so that an older reading is never applied after a newer one
            return await asyncio.to_thread(load, self.apps_file)

    async def restart(self, name: str, force: bool = False, canary: Canary | None = None) -> Reply:
        """Restart an app with its settings from disk, or with its current ones if the file is invalid."""
        config = None
        try:
            config = await self.read_config()
            self._make_temporal_door(config)
        except ConfigError as error:
            log.warning("restarting with the settings that it had:\n%s", error, extra={"app": name})
        self.check_can_change()
        return self.apps.restart(name, "operator", config.apps if config else {}, force, canary=canary)

    async def start_app(self, name: str) -> Reply:
        """Start an app that is stopped. A job is also run now."""
        self.check_can_change()
        keeper, reply = self.apps.keeper(name), self.apps.start(name)
        if keeper.view.release.is_job and not await asyncio.shield(reply):
            run = await self._scheduler.run_now(name)
            while not (run.done() or keeper.view.serving):
                await keeper.next_view()
            if run.done() and run.result() == COULD_NOT_START:
                return run
        return reply

    async def stop_app(self, name: str, force: bool) -> str:
        self.check_not_upgrading()
        return await self.apps.stop_app(name, force)

    def roll_back(self, name: str) -> Reply:
        self.check_can_change()
        return self.apps.roll_back(name)

    async def reload(self, dry_run: bool = False) -> admin_pb2.ReloadResponse:
        """Apply apps.toml, tokens and certificates from disk. On ConfigError, nothing has changed."""
        config = await self.read_config()
        tokens, tls = self.access.read_tokens(), self.access.tls
        identity = await asyncio.to_thread(tls.read) if tls else None
        self.check_can_change()
        plan = self.apps.plan(config.apps)
        for table in ("server", "temporal"):
            old, new = (getattr(which, table) for which in (self.config, config))
            plan.needs_full_restart.extend(
                f"{table}.{key}" for key, value in new if value != getattr(old, key)
            )
        if dry_run:
            return plan
        if self._temporal:
            self._temporal.connection.read_key_again()
        self.access.door_tokens, self.access.admin_tokens = tokens
        if tls and identity:
            tls.use(identity)
        counts = (f"{len(getattr(plan, kind))} {kind}" for kind in ("added", "changed", "removed"))
        log.info("reloading: %s", ", ".join(counts))
        if plan.needs_full_restart:
            log.warning("these changes need `supervisor upgrade`: %s", ", ".join(plan.needs_full_restart))
        self._make_temporal_door(config)
        for name, reply in self.apps.apply(config.apps).items():
            if error := await asyncio.shield(reply):  # an app and its parts share one
                plan.failed[name] = error
        # A stopped app has no start to fail, so its listeners' problems are added here.
        for name, problem in self.app_listeners.update().items():
            if name not in plan.unchanged:
                plan.failed.setdefault(name, problem)
        return plan

    async def stop(self) -> None:
        """Fail readiness, serve for shutdown_delay more, and then drain."""
        self.stopping = True
        self._scheduler.close()
        if self._temporal:
            self._temporal.close()
        if self._doors and self._is_accepting:
            self._doors.stop_keeping_alive()
            await anyio.sleep(self.config.server.shutdown_delay)
            self.sockets.remove_files()
        give_up = monotonic() + self._longest_drain()
        if self._doors:
            await self._doors.drain()
        await self.apps.stop()
        await self._deliver_replies(max(0.3, give_up - monotonic()))
        await self.close()

    async def retire(
        self, urgent: Collection[str], pass_on: Callable[[int], None], on_sealed: Callable[[], None]
    ) -> None:
        """Drain after another front has taken over. Call `close` afterwards.

        That front can't start the `urgent` apps until this one's workers are gone. `pass_on` gives it a
        connection, and `on_sealed` is called once every new request goes there.
        """
        assert self._doors
        self.upgrading = True
        self._scheduler.close()
        if self._temporal:
            self._temporal.close()
        await asyncio.gather(
            self._doors.drain(self._longest_drain(), pass_on), *(admin.drain() for admin in self._admins)
        )
        on_sealed()
        if self._temporal:  # a poll that was open may yet bring an activity
            with anyio.move_on_after(0.5):
                await self._temporal.ended.wait()
        await retire(self.apps.everyone(), self.apps.dependencies.locks, urgent, self._doors.pending_apps)
        while True:  # an upgrade is in no hurry, so it cuts only clients that have stopped reading
            since = monotonic()
            await self._deliver_replies(max(1, self._longest_drain()))
            if not self._doors.has_clients_since(since):
                return

    def _longest_drain(self) -> float:
        return max((keeper.view.settings.drain_timeout for keeper in self.apps.everyone()), default=0)

    async def _deliver_replies(self, seconds: float) -> None:
        """Wait up to `seconds` for clients to read their last replies."""
        if self._doors and self._is_accepting:
            with anyio.move_on_after(seconds):
                await self._doors.wait_closed()
                if self._temporal:
                    await self._temporal.ended.wait()

    async def close(self, patience: float = 0.05) -> None:
        """Flush reports, once the operators' open commands have had `patience` seconds to finish."""
        with anyio.move_on_after(patience):
            for admin in self._admins:
                await admin.wait_closed()
        await self._scheduler.flush()
        stores = (self.incidents, self.histories, self._notifier, self._observers)
        await asyncio.gather(*(store.flush() for store in stores))


async def _refuse_upgrade() -> admin_pb2.UpgradeResponse:
    raise CallError("invalid_request", "`supervisor dev` can't be upgraded; press Ctrl-C, and run it again")


def _receive_limit(config: Config) -> int:
    """Return the Admin service's message limit.

    It is above max_message, so that a payload that is slightly too large gets the error that names it.
    """
    return max(64 * _MIB, *(app.max_message for app in config.apps.values())) + _MIB
