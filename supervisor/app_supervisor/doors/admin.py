"""The Admin service. On its Unix socket the folder's mode is the credential; over TCP, a token of its own."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from app_protos import admin_pb2 as api
from app_protos.errors import CallError
from app_protos.gateway_pb2 import CallRequest, CallResponse
from app_protos.report_pb2 import Incident, Manifest
from app_supervisor.config import ConfigError
from app_supervisor.doors import openapi
from app_supervisor.doors.access import check_token
from app_supervisor.doors.gateway import call_as_admin
from app_supervisor.keeping.keeper import Keeper, Outcome
from app_supervisor.keeping.states import State
from app_supervisor.keeping.verdicts import Verdict
from app_supervisor.reporting.logs import Line
from app_supervisor.reporting.status import status
from app_supervisor.routing.router import unknown_app
from app_supervisor.statuses import set_status
from app_supervisor.tasks import give_way

if TYPE_CHECKING:
    from app_supervisor.front import Front

log = logging.getLogger("app_supervisor")


class Admin:
    def __init__(self, front: "Front", over_tcp: bool) -> None:
        self._front = front
        self._apps = front.apps
        self._around = front.apps.around
        self._over_tcp = over_tcp

    @contextlib.asynccontextmanager
    async def _serving(self, context: Any, action: str = "", keeper: str = "") -> AsyncIterator[None]:
        """Check the caller, log an `action`, and turn what goes wrong into a status."""
        who = context.peer() if self._over_tcp else "the admin socket"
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

    async def ListApps(self, _: api.ListAppsRequest, context: Any) -> api.ListAppsResponse:
        async with self._serving(context):
            await self._around.launcher.measure()
            response = api.ListAppsResponse(listeners=self._front.listeners)
            for keeper in list(self._apps.keepers.values()):
                response.apps.append(status(keeper))
                await give_way()
            return response

    async def RestartApp(self, request: api.AppRequest, context: Any) -> api.AppStatus:
        async with self._serving(context, "restart" + " --force" * request.force, request.app):
            return await self._started(request.app, await self._front.restart(request.app, request.force))

    async def StartApp(self, request: api.AppRequest, context: Any) -> api.AppStatus:
        async with self._serving(context, "start", request.app):
            self._front.check_not_stopping()
            return await self._started(request.app, self._apps.keeper(request.app).start())

    async def _started(self, app: str, outcome: Outcome) -> api.AppStatus:
        keeper = self._apps.keeper(app)
        if error := await outcome:
            kept = ", and its old worker goes on serving" if keeper.serving else ""
            raise CallError(
                "start_failed", f"{app} did not start{kept}:\n{error}", code="FAILED_PRECONDITION"
            )
        return status(keeper)

    async def StopApp(self, request: api.AppRequest, context: Any) -> api.AppStatus:
        async with self._serving(context, "stop" + " --force" * request.force, request.app):
            keeper = self._apps.keeper(request.app)
            await asyncio.shield(keeper.stop(force=request.force))
            return status(keeper)

    async def Reload(self, request: api.ReloadRequest, context: Any) -> api.ReloadResponse:
        async with self._serving(context, "reload" + " --dry-run" * request.dry_run):
            return await self._front.reload(request.dry_run)

    async def DescribeApp(self, request: api.AppRequest, context: Any) -> Manifest:
        async with self._serving(context):
            keeper = self._apps.keeper(request.app)
            if keeper.state in (State.IDLE, State.STARTING):
                await keeper.start()
            if (manifest := await openapi.describe(keeper)) is None:
                raise _no_worker(keeper)
            return manifest

    async def GetStacks(self, request: api.AppRequest, context: Any) -> Incident:
        async with self._serving(context, "stacks", request.app):
            keeper = self._apps.keeper(request.app)
            if keeper.serving is None:
                raise _no_worker(keeper)
            view = await keeper.serving.inspect(Verdict("", "nothing is stranded", kill=False))
            if not view.stacks and any("loop did not answer" in what for what in view.missing):
                view.summary = (
                    "the loop is not answering; if that lasts for hang_timeout, its incident will say where"
                )
            return view

    async def ListIncidents(self, request: api.AppRequest, context: Any) -> AsyncIterator[Incident]:
        async with self._serving(context):
            incidents = self._around.incidents
            if request.app and request.app not in self._apps.keepers and request.app not in incidents.recent:
                raise unknown_app(request.app)
            async for incident in incidents.read(request.app):
                yield incident

    async def ReadLogs(self, request: api.ReadLogsRequest, context: Any) -> None:
        async with self._serving(context, keeper=request.app):
            with self._around.logs.follow(request.app, request.call_id) as follower:
                await context.write(_log_lines(self._around.logs.history(request.app, request.call_id)))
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


def _no_worker(keeper: Keeper) -> CallError:
    return CallError("app_unavailable", f"{keeper.name} has no worker: it is {keeper.state}")


def _log_lines(lines: list[Line]) -> api.LogLines:
    fields = [field.name for field in api.LogLine.DESCRIPTOR.fields]
    return api.LogLines(lines=[{name: getattr(line, name) for name in fields} for line in lines])
