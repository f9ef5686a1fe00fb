"""The Admin service. On its Unix socket the folder's mode is the credential; over TCP, a token of its own."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

import anyio

from app_protos import admin_pb2 as api
from app_protos.errors import CallError
from app_protos.gateway_pb2 import CallRequest, CallResponse
from app_protos.report_pb2 import Incident, Manifest
from app_supervisor.config import ConfigError
from app_supervisor.doors import openapi
from app_supervisor.doors.access import Access, check_token
from app_supervisor.doors.admin_listener import caller
from app_supervisor.doors.gateway import call_as_admin
from app_supervisor.grpc_errors import set_status
from app_supervisor.keeping.app_state import Reply, State
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.reporting.incidents import Incidents
from app_supervisor.reporting.logs import Line, Logs
from app_supervisor.reporting.status import status
from app_supervisor.routing.router import unknown_app
from app_supervisor.yielding import yield_to_calls

log = logging.getLogger("app_supervisor")


class Front(Protocol):
    """What operators act on."""

    apps: Apps
    access: Access
    logs: Logs
    incidents: Incidents
    listeners: dict[str, str]
    upgrade: Callable[[], Awaitable[api.UpgradeResponse]]

    def check_can_change(self) -> None: ...
    def check_not_upgrading(self) -> None: ...
    async def restart(self, name: str, force: bool) -> Reply: ...
    async def reload(self, dry_run: bool) -> api.ReloadResponse: ...


class Admin:
    def __init__(self, front: Front, over_tcp: bool) -> None:
        self._front = front
        self._apps = front.apps
        self._over_tcp = over_tcp

    @contextlib.asynccontextmanager
    async def _serving(self, context: Any, action: str = "", keeper: str = "") -> AsyncIterator[None]:
        """Check the caller, log an `action`, and turn what goes wrong into a status."""
        who = caller(context.peer()) if self._over_tcp else "the admin socket"
        try:
            if self._over_tcp:
                given = dict(context.invocation_metadata() or ()).get("authorization", "")
                check_token(self._front.access.admin_tokens, given.encode())
            if keeper:
                self._apps.keeper(keeper)
            if action:
                log.info("admin: %s, from %s", action, who, extra={"app": keeper})
            yield
        except (CallError, ConfigError) as error:
            if isinstance(error, ConfigError):
                error = CallError("invalid_config", str(error), code="INVALID_ARGUMENT")
            elif error.reason == "unauthenticated":
                log.warning("admin: refused a request with no valid token, from %s", who)
            await _abort(context, error)

    async def ListApps(self, request: api.ListAppsRequest, context: Any) -> api.ListAppsResponse:
        async with self._serving(context):
            await self._apps.dependencies.launcher.measure()
            response = api.ListAppsResponse(listeners=self._front.listeners, front_pid=os.getpid())
            keepers = [one for one in self._apps.keepers.values() if request.app in ("", one.name)]
            differing = await anyio.to_thread.run_sync(_with_other_code_on_disk, keepers)
            for keeper in keepers:
                response.apps.append(status(keeper, with_routes=bool(request.app)))
                response.apps[-1].code_differs = keeper in differing
                await yield_to_calls()
            return response

    async def RestartApp(self, request: api.AppRequest, context: Any) -> api.AppStatus:
        async with self._serving(context, "restart" + " --force" * request.force, request.app):
            return await self._started(request.app, await self._front.restart(request.app, request.force))

    async def StartApp(self, request: api.AppRequest, context: Any) -> api.AppStatus:
        async with self._serving(context, "start", request.app):
            self._front.check_can_change()
            return await self._started(request.app, self._apps.keeper(request.app).start())

    async def _started(self, app: str, reply: Reply) -> api.AppStatus:
        keeper = self._apps.keeper(app)
        if error := await reply:
            kept = ", and its old worker goes on serving" if keeper.view.serving else ""
            raise CallError(
                "start_failed", f"{app} did not start{kept}:\n{error}", code="FAILED_PRECONDITION"
            )
        return status(keeper)

    async def StopApp(self, request: api.AppRequest, context: Any) -> api.AppStatus:
        async with self._serving(context, "stop" + " --force" * request.force, request.app):
            keeper = self._apps.keeper(request.app)
            self._front.check_not_upgrading()
            if error := await keeper.stop(force=request.force):
                raise CallError("app_unavailable", f"{request.app} did not stop: {error}", code="ABORTED")
            return status(keeper)

    async def Reload(self, request: api.ReloadRequest, context: Any) -> api.ReloadResponse:
        async with self._serving(context, "reload" + " --dry-run" * request.dry_run):
            return await self._front.reload(request.dry_run)

    async def Upgrade(self, _: api.UpgradeRequest, context: Any) -> api.UpgradeResponse:
        async with self._serving(context, "upgrade"):
            return await self._front.upgrade()

    async def DescribeApp(self, request: api.AppRequest, context: Any) -> Manifest:
        async with self._serving(context):
            keeper = self._apps.keeper(request.app)
            if keeper.view.state in (State.IDLE, State.STARTING):
                await keeper.wake()
            if (manifest := await openapi.describe(keeper)) is None:
                raise _no_worker(keeper)
            return manifest

    async def GetStacks(self, request: api.AppRequest, context: Any) -> Incident:
        async with self._serving(context, "stacks", request.app):
            keeper = self._apps.keeper(request.app)
            if not keeper.view.serving:
                raise _no_worker(keeper)
            return await keeper.view.serving[0].inspector.look()

    async def ListStacks(self, request: api.AppRequest, context: Any) -> AsyncIterator[Incident]:
        async with self._serving(context, "stacks", request.app):
            keeper = self._apps.keeper(request.app)
            workers = [one.worker for one in keeper.view.workers if not one.worker.stopping]
            if not workers:
                raise _no_worker(keeper)
            workers.sort(key=lambda worker: worker not in keeper.view.serving)
            for view in await asyncio.gather(*(worker.inspector.look() for worker in workers)):
                yield view

    async def ListIncidents(self, request: api.AppRequest, context: Any) -> AsyncIterator[Incident]:
        async with self._serving(context):
            incidents = self._front.incidents
            if request.app and request.app not in self._apps.keepers and request.app not in incidents.apps:
                raise unknown_app(request.app)
            async for incident in incidents.read(request.app):
                yield incident

    async def ReadLogs(self, request: api.ReadLogsRequest, context: Any) -> None:
        async with self._serving(context, keeper=request.app):
            with self._front.logs.follow(request.app, request.call_id) as follower:
                await context.write(_log_lines(self._front.logs.history(request.app, request.call_id)))
                while request.follow:
                    await context.write(_log_lines(await follower.read()))

    async def CallApp(self, request: CallRequest, context: Any) -> AsyncIterator[CallResponse]:
        async with self._serving(context, "call", request.app):
            async for response in call_as_admin(self._apps.router, request, context):
                yield response


async def _abort(context: Any, error: CallError) -> None:
    # Our own commands take larger trailers than a door's callers do, and a traceback needs them.
    set_status(context, error, limit=100_000 if error.reason in ("start_failed", "invalid_config") else 0)
    await context.abort(context.code(), context.details(), context.trailing_metadata())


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
