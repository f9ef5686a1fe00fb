"""The Admin service: what each of an operator's commands does. A failure is a CallError or a ConfigError."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

import anyio

from app_protos import admin_pb2 as api
from app_protos.errors import CallError
from app_protos.gateway_pb2 import CallRequest, CallResponse
from app_protos.report_pb2 import Incident, Manifest
from app_protos.transport import turns
from app_supervisor.doors.admin.progress import with_progress
from app_supervisor.doors.grpc.gateway import call_as_admin
from app_supervisor.doors.http import openapi
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.doors.sockets.app_listeners import AppListeners
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.history import Histories
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import PART_FAILED, Canary, Reply, State
from app_supervisor.reporting.events import events
from app_supervisor.reporting.incidents.store import Incidents
from app_supervisor.reporting.log.logs import Line, Logs
from app_supervisor.reporting.status.app_status import status
from app_supervisor.routing.router import unknown_app

log = logging.getLogger("app_supervisor")

_CANARY_SECONDS = 120


class FrontForAdmin(Protocol):
    """What operators act on."""

    apps: Apps
    logs: Logs
    incidents: Incidents
    histories: Histories
    listeners: dict[str, str]
    app_listeners: AppListeners
    upgrade: Callable[[], Awaitable[api.UpgradeResponse]]

    async def restart(self, name: str, force: bool = False, canary: Canary | None = None) -> Reply: ...
    async def start_app(self, name: str) -> Reply: ...
    async def stop_app(self, name: str, force: bool) -> str: ...
    def roll_back(self, name: str) -> Reply: ...
    async def reload(self, dry_run: bool) -> api.ReloadResponse: ...


class Admin:
    def __init__(self, front: FrontForAdmin) -> None:
        self._front = front
        self._apps = front.apps

    def _begin(self, rpc: Rpc, action: str, app: str | None = None) -> None:
        """Check that the app exists, and log the action."""
        if app is not None:
            self._apps.keeper(app)
        log.info("admin: %s, from %s", action, caller(rpc), extra={"app": app or ""})

    async def ListApps(self, request: api.ListAppsRequest, rpc: Rpc) -> api.ListAppsResponse:
        await self._apps.dependencies.launcher.measure()
        response = api.ListAppsResponse(listeners=self._front.listeners, front_pid=os.getpid())
        keepers = [one for one in self._apps.keepers.values() if request.app in ("", one.name)]
        differing = await anyio.to_thread.run_sync(_with_other_code_on_disk, keepers)
        for keeper in keepers:
            response.apps.append(status(keeper.view, with_routes=bool(request.app)))
            response.apps[-1].code_differs = keeper in differing
            response.apps[-1].listen.extend(self._front.app_listeners.addresses(keeper.name))
            await turns.wait(turns.REPORTS)
        return response

    async def RestartApp(self, request: api.AppRequest, rpc: Rpc) -> api.AppStatus:
        self._begin(rpc, "restart" + " --force" * request.force, request.app)
        return await self._started(request.app, await self._front.restart(request.app, request.force))

    async def StartApp(self, request: api.AppRequest, rpc: Rpc) -> api.AppStatus:
        self._begin(rpc, "start", request.app)
        return await self._started(request.app, await self._front.start_app(request.app))

    async def _try_canary(self, request: api.CanaryRequest, rpc: Rpc) -> api.AppStatus:
        if not (0 < request.percent < 100 and 0 <= request.seconds < math.inf):
            raise CallError(
                "invalid_request", "a canary takes more than 0% and less than 100%, for a finite time"
            )
        self._begin(rpc, f"restart --canary {request.percent:g}", request.app)
        canary = Canary(request.percent, request.seconds or _CANARY_SECONDS)
        reply = await self._front.restart(request.app, canary=canary)
        return await self._started(request.app, reply, "was not deployed")

    async def RollbackApp(self, request: api.AppRequest, rpc: Rpc) -> api.AppStatus:
        self._begin(rpc, "rollback", request.app)
        return await self._started(request.app, self._front.roll_back(request.app), "was not rolled back")

    async def _started(self, app: str, reply: Reply, failure: str = "did not start") -> api.AppStatus:
        keeper = self._apps.keeper(app)
        if not (error := await asyncio.shield(reply)):  # others may wait for the same reply
            return status(keeper.view)
        kept = ", and its old worker goes on serving" if keeper.view.serving else ""
        lead = f"{app}: " if error.startswith(PART_FAILED) else f"{app} {failure}{kept}:\n"
        raise CallError("start_failed", lead + error, code="FAILED_PRECONDITION")

    async def CallOffCanary(self, request: api.AppRequest, rpc: Rpc) -> api.AppStatus:
        self._begin(rpc, "call off the canary", request.app)
        keeper = self._apps.keeper(request.app)
        if error := await keeper.call_off_canary():
            raise CallError("invalid_request", f"{request.app}: {error}", code="FAILED_PRECONDITION")
        return status(keeper.view)

    async def StopApp(self, request: api.AppRequest, rpc: Rpc) -> api.AppStatus:
        self._begin(rpc, "stop" + " --force" * request.force, request.app)
        keeper = self._apps.keeper(request.app)
        if error := await self._front.stop_app(request.app, request.force):
            raise CallError("app_unavailable", f"{request.app} did not stop: {error}", code="ABORTED")
        return status(keeper.view)

    async def Reload(self, request: api.ReloadRequest, rpc: Rpc) -> api.ReloadResponse:
        self._begin(rpc, "reload" + " --dry-run" * request.dry_run)
        return await self._front.reload(request.dry_run)

    def Deploy(self, request: api.DeployRequest, rpc: Rpc) -> AsyncIterator[api.DeployProgress]:
        if not (action := request.WhichOneof("action")):
            raise CallError("invalid_request", "give one of restart, start, reload and canary")

        async def work() -> api.DeployProgress:
            if action == "reload":
                return api.DeployProgress(reload=await self.Reload(request.reload, rpc))
            if action == "start":
                return api.DeployProgress(app=await self.StartApp(request.start, rpc))
            if action == "canary":
                return api.DeployProgress(app=await self._try_canary(request.canary, rpc))
            return api.DeployProgress(app=await self.RestartApp(request.restart, rpc))

        def concerns(name: str) -> bool:
            keeper = self._apps.keepers.get(name)
            whole = keeper and keeper.view.newest_settings.part_of
            return action == "reload" or getattr(request, action).app in (name, whole)

        return with_progress(work(), self._apps.dependencies.followers, concerns)

    async def Upgrade(self, _: api.UpgradeRequest, rpc: Rpc) -> api.UpgradeResponse:
        self._begin(rpc, "upgrade")
        return await self._front.upgrade()

    async def DescribeApp(self, request: api.AppRequest, rpc: Rpc) -> Manifest:
        keeper = self._apps.keeper(request.app)
        if keeper.view.state in (State.IDLE, State.STARTING):
            await keeper.wake()
        if (manifest := await openapi.describe(keeper)) is None:
            raise _no_worker(keeper)
        return manifest

    async def GetStacks(self, request: api.AppRequest, rpc: Rpc) -> Incident:
        self._begin(rpc, "stacks", request.app)
        keeper = self._apps.keeper(request.app)
        if not keeper.view.serving:
            raise _no_worker(keeper)
        return await keeper.view.serving[0].look()

    async def ListStacks(self, request: api.AppRequest, rpc: Rpc) -> AsyncIterator[Incident]:
        self._begin(rpc, "stacks", request.app)
        keeper = self._apps.keeper(request.app)
        workers = [one.worker for one in keeper.view.workers if not one.worker.stopping]
        if not workers:
            raise _no_worker(keeper)
        workers.sort(key=lambda worker: worker not in keeper.view.serving)
        for view in await asyncio.gather(*(worker.look() for worker in workers)):
            yield view

    async def ListIncidents(self, request: api.AppRequest, rpc: Rpc) -> AsyncIterator[Incident]:
        incidents = self._front.incidents
        if request.app and request.app not in self._apps.keepers and request.app not in incidents.apps:
            raise unknown_app(request.app)
        async for incident in incidents.read(request.app):
            yield incident

    async def ListHistory(self, request: api.AppRequest, rpc: Rpc) -> AsyncIterator[api.Event]:
        histories = self._front.histories
        if (
            request.app
            and request.app not in self._apps.keepers
            and request.app not in await histories.apps()
        ):
            raise unknown_app(request.app)
        for event in await events(histories, request.app):
            yield event

    async def ReadLogs(self, request: api.ReadLogsRequest, rpc: Rpc) -> AsyncIterator[api.LogLines]:
        if request.app:
            self._apps.keeper(request.app)
        with self._front.logs.follow(request.app, request.call_id) as follower:
            yield _log_lines(self._front.logs.history(request.app, request.call_id))
            while request.follow:
                yield _log_lines(await follower.read())

    def CallApp(self, request: CallRequest, rpc: Rpc) -> AsyncIterator[CallResponse]:
        self._begin(rpc, "call", request.app)
        return call_as_admin(self._apps.keeper(request.app).queue, request, rpc)


def caller(rpc: Rpc) -> str:
    host, port = rpc.connection.client
    if not port:
        return "the admin socket"
    return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"


def _with_other_code_on_disk(keepers: list[Keeper]) -> set[Keeper]:
    found = set()
    with contextlib.suppress(OSError):  # out of descriptors, say; the rest of the status is still of use
        for keeper in keepers:
            if (code := keeper.view.code) and code.differs_from_disk():
                found.add(keeper)
    return found


def _no_worker(keeper: Keeper) -> CallError:
    return CallError("app_unavailable", f"{keeper.name} has no worker: it is {keeper.view.state}")


def _log_lines(lines: list[Line]) -> api.LogLines:
    fields = [field.name for field in api.LogLine.DESCRIPTOR.fields]
    return api.LogLines(lines=[{name: getattr(line, name) for name in fields} for line in lines])
