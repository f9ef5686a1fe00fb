"""The front, put together: its keepers, its doors, and the order in which they start and stop."""

import asyncio
import gc
import logging
import os
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio
from grpc_reflection.v1alpha import reflection

from app_protos import admin_pb2
from app_protos.errors import CallError
from app_supervisor import folders
from app_supervisor.config import ConfigError
from app_supervisor.config.loading import load
from app_supervisor.config.settings import Config
from app_supervisor.doors import grpc_server, listeners
from app_supervisor.doors.access import Access
from app_supervisor.doors.admin import Admin
from app_supervisor.keeping import rounds
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.states import Reply
from app_supervisor.keeping.surroundings import Surroundings
from app_supervisor.processes.worker import Launcher
from app_supervisor.reporting.incidents import Incidents
from app_supervisor.reporting.logs import Logs
from app_supervisor.reporting.notifying import Notifier
from app_supervisor.reporting.observers import Observers
from app_supervisor.reporting.systemd import Systemd
from app_supervisor.services import Services

if TYPE_CHECKING:
    from app_supervisor.doors.temporal.polling import TemporalDoor

log = logging.getLogger("app_supervisor")

_MIB = 1 << 20


class Front:
    def __init__(
        self, apps_file: str, config: Config, state_dir: str, launcher: Launcher, logs: Logs
    ) -> None:
        self.apps_file = apps_file
        self.config = config  # as it was at the start
        self.access = Access(config.server)
        self.logs = logs
        self._notifier = Notifier(config.server, os.path.dirname(apps_file))
        self.incidents = Incidents(state_dir, config.server.max_incidents, self._notifier.add)
        self.services = Services()
        self._observers = Observers(config.server, logs)
        self.apps = Apps(Surroundings(launcher, logs, self.incidents, self._observers.all), self.services)
        self.listeners: dict[str, str] = {}
        self.stopping = False
        self.reloadable = True
        self.systemd = Systemd()
        self._state_dir = state_dir
        self._receive_limit = _receive_limit(config)
        self._reading = asyncio.Lock()
        self._temporal: TemporalDoor | None = None
        self._temporal_ended = asyncio.Event()

    async def start(self, memory_limit: int | None) -> dict[str, Reply]:
        """Call it within `services.running()`. It returns once it listens, with each app's first start."""
        server, apps = self.config.server, self.apps

        # Every port is taken before any app runs.
        sockets = {key: listeners.bind(key, getattr(server, key)) for key in listeners.KEYS}
        self._doors = listeners.Listeners(
            sockets, server, apps, self.incidents, self.access, lambda: not self.stopping
        )
        self.listeners.update(self._doors.addresses)
        self._admins = [self._admin(over_tcp=False)]
        if server.admin:
            self._admins.append(self._admin(over_tcp=True))
            self.listeners["admin"] = grpc_server.listen(
                self._admins[1], "admin", server.admin, self.access.tls
            )
        self._admins[0].add_insecure_port(folders.admin_address(self._state_dir))
        os.chmod(folders.admin_address(self._state_dir).removeprefix("unix:"), 0o600)

        starts = self._apply(self.config)
        self.services.start("listeners", self._doors.serve)
        for listener in self._admins:
            await listener.start()
        self.services.start("check of apps", partial(rounds.check_apps, apps, self.systemd.alive))
        self.services.start("check of memory", partial(rounds.check_memory, apps, memory_limit))
        self.services.start("on_incident", self._notifier.run)
        gc.freeze()  # all that is imported lives for ever, and need not be walked again
        gc.set_threshold(20_000, 20, 20)
        return starts

    def _admin(self, over_tcp: bool) -> Any:
        server = grpc_server.new_server(self._receive_limit)
        service = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
        grpc_server.add_service(server, service, Admin(self, over_tcp))
        reflection.enable_server_reflection([service.full_name, reflection.SERVICE_NAME], server)
        return server

    def _apply(self, config: Config) -> dict[str, Reply]:
        starts = self.apps.apply(config.apps)
        self._open_temporal(config)
        return starts

    def _open_temporal(self, config: Config) -> None:
        if self._temporal is None and any(app.task_queue for app in config.apps.values()):
            from app_supervisor.doors.temporal.polling import TemporalDoor

            door = self._temporal = TemporalDoor(self.apps, self.config.temporal)

            async def poll() -> None:
                await door.run()
                self._temporal_ended.set()

            self.services.start("Temporal door", poll)

    def check_not_stopping(self) -> None:
        if self.stopping:
            raise CallError("app_unavailable", "the supervisor is shutting down")

    async def read_config(self) -> Config:
        if not self.reloadable:
            raise CallError(
                "invalid_request", "`supervisor dev` loads its app once; press Ctrl-C, and run it again"
            )
        async with self._reading:  # so that an older reading is never applied after a newer one
            return await asyncio.to_thread(load, self.apps_file)

    async def restart(self, name: str, force: bool = False) -> Reply:
        """With the app's settings as they are on disk, unless a mistake there would stand in the way."""
        config = None
        try:
            config = await self.read_config()
            self._open_temporal(config)
        except ConfigError as error:
            log.warning("restarting with the settings that it had:\n%s", error, extra={"app": name})
        self.check_not_stopping()
        keeper = self.apps.keeper(name)
        return keeper.restart(
            "operator", (config and config.apps.get(name)) or keeper.view.newest_settings, force
        )

    async def reload(self, dry_run: bool = False) -> admin_pb2.ReloadResponse:
        """Raises ConfigError, having changed nothing."""
        config = await self.read_config()
        tokens, tls = self.access.read_tokens(), self.access.tls
        identity = await asyncio.to_thread(tls.read) if tls else None
        self.check_not_stopping()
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
            log.warning("these changes need a full restart: %s", ", ".join(plan.needs_full_restart))
        for name, reply in self._apply(config).items():
            if error := await reply:
                plan.failed[name] = error
        return plan

    async def stop(self) -> None:
        """Fail readiness, serve for shutdown_delay more, and then drain."""
        self.stopping = True
        self._doors.stop_keeping_alive()
        self.systemd.stopping()
        if self._temporal:
            self._temporal.close()
        await anyio.sleep(self.config.server.shutdown_delay)
        longest = max((keeper.view.settings.drain_timeout for keeper in self.apps.everyone()), default=0)
        give_up = monotonic() + longest
        await self._doors.drain()
        await self.apps.stop()
        with anyio.move_on_after(max(0.3, give_up - monotonic())):  # slow readers have until then too
            await self._doors.wait_closed()
            if self._temporal:
                await self._temporal_ended.wait()
        await asyncio.gather(
            self.incidents.flush(),
            self._notifier.flush(),
            self._observers.flush(),
            *(admin.stop(0.05) for admin in self._admins),
        )


def _receive_limit(config: Config) -> int:
    """With room to spare, so that a payload a little too large gets our error rather than gRPC's."""
    return max(64 * _MIB, *(app.max_message for app in config.apps.values())) + _MIB
