"""Run many cases as the apps of one supervisor, and watch them as an operator would."""

import asyncio
import contextlib
import json
import resource
from collections import defaultdict
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

import grpc

from app_protos.admin_pb2 import AppStatus, ListAppsResponse
from app_supervisor.host import folders
from benchmarks import stacks

_STATUS_SECONDS = 0.5


class Supervised:
    def __init__(self, stack: stacks.Stack) -> None:
        self.stack = stack
        self.apps: dict[str, AppStatus] = {}  # the latest status of each
        self.problems: dict[str, dict[str, float]] = defaultdict(dict)  # when each sentence was first seen

    async def incidents(self) -> list[dict[str, Any]]:
        return list(json.loads(await asyncio.to_thread(self.stack.command, "incidents", "--json")))

    async def keep_watching(self) -> None:
        address = folders.admin_address(str(self.stack.folder / ".supervisor"))
        async with grpc.aio.insecure_channel(address) as channel:
            list_apps: Any = channel.unary_unary("/app_supervisor.v1.Admin/ListApps")
            while True:
                self.apps = {app.name: app for app in ListAppsResponse.FromString(await list_apps(b"")).apps}
                for app in self.apps.values():
                    if app.problem:
                        self.problems[app.name].setdefault(app.problem, monotonic())
                await asyncio.sleep(_STATUS_SECONDS)


@contextlib.asynccontextmanager
async def supervised(
    app: str, hang_timeout: float, settings: dict[str, dict[str, Any]]
) -> AsyncIterator[Supervised]:
    """Serve `app` once under each name in `settings`, with that name's keys."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))  # patient callers pile up
    defaults = _toml({"app": app, "directory": str(stacks.ROOT), "hang_timeout": hang_timeout})
    tables = [f"[apps.{name}]\n{_toml(keys)}" for name, keys in settings.items()]
    with stacks.empty() as stack:
        await asyncio.to_thread(stacks.serve, stack, "", defaults, tables)
        supervisor = Supervised(stack)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(supervisor.keep_watching())
            yield supervisor
            watching.cancel()


def _toml(table: dict[str, Any], prefix: str = "") -> str:
    return "\n".join(
        _toml(value, f"{prefix}{key}.") if isinstance(value, dict) else f"{prefix}{key} = {json.dumps(value)}"
        for key, value in table.items()
    )
