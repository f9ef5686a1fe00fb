"""All the keepers: which apps exist, as apps.toml changes."""

import asyncio
from collections.abc import Callable, Container
from functools import partial
from time import monotonic

import anyio

from app_protos.admin_pb2 import ReloadResponse
from app_protos.report_pb2 import Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.host.services import Services
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import Release, Reply
from app_supervisor.keeping.view import View
from app_supervisor.keeping.workers.dependencies import Dependencies
from app_supervisor.keeping.workers.health_check import why_not_checkable
from app_supervisor.routing.endpoints.catalog import Catalog
from app_supervisor.routing.grpc_services import conflict
from app_supervisor.routing.router import Router, unknown_app


class Apps:
    def __init__(self, dependencies: Dependencies, services: Services) -> None:
        self.dependencies = dependencies
        self.router = Router()
        self.keepers: dict[str, Keeper] = {}
        # Apps that were removed and are still draining. If one is added again, its keeper is reused, so that
        # its keys and `exclusive` still hold.
        self.leaving: dict[str, Keeper] = {}
        self.most_workers = 0  # the sum of every app's largest number of workers
        self.observers: list[Callable[[str], None]] = []  # given an app's name when it has a new view
        self.services = services
        self._admitted: dict[str, Catalog] = {}  # of each app's newest worker, if that has gRPC services
        self._scopes: dict[str, anyio.CancelScope] = {}

    def keeper(self, name: str) -> Keeper:
        if name not in self.keepers:
            raise unknown_app(name)
        return self.keepers[name]

    def everyone(self) -> list[Keeper]:
        return [*self.keepers.values(), *self.leaving.values()]

    def plan(self, wanted: dict[str, AppSettings]) -> ReloadResponse:
        plan = ReloadResponse(removed=[name for name in self.keepers if name not in wanted])
        for name, settings in wanted.items():
            if name not in self.keepers:
                plan.added.append(name)
            elif settings == self.keepers[name].view.newest_settings:
                plan.unchanged.append(name)
            else:
                plan.changed.append(name)
        return plan

    def apply(self, wanted: dict[str, AppSettings]) -> dict[str, Reply]:
        """Add, remove and restart apps to match `wanted`. Returns at once, with a reply for each start."""
        plan, replies = self.plan(wanted), {}
        for name in plan.removed:
            self._admitted.pop(name, None)
            self.leaving[name] = self.keepers.pop(name)
            self.leaving[name].stop("has been removed")
        for name in plan.added:
            replies[name] = self._add(name, wanted[name])
        for name in plan.changed:
            replies[name] = self.keepers[name].restart("config", wanted[name], only_if_started=True)
        self.keepers = {name: self.keepers[name] for name in wanted}
        self._index()
        return replies

    def resume(self, releases: dict[str, Release], stopped: Container[str]) -> dict[str, Reply]:
        """Add apps at start-up, each from its given release. Those in `stopped` are left stopped."""
        replies = {}
        for name, release in releases.items():
            keeper = self._new_keeper(name, release)
            if name in stopped:
                keeper.stop()
            else:
                replies[name] = _start(keeper)
        self._index()
        return replies

    def admit(self, name: str, settings: AppSettings, manifest: Manifest) -> str:
        """Admit a worker that has just started. Returns why it may not serve, or "" if it may."""
        if problem := why_not_checkable(settings, manifest):
            return problem
        if not manifest.methods:
            self._admitted.pop(name, None)
            return ""
        catalog = Catalog(manifest, settings, None)
        # Another app's worker may have been admitted, and be about to serve.
        others = [(other, self._admitted.get(other)) for other in self.keepers]
        others += [(other, keeper.queue.catalog) for other, keeper in self.keepers.items()]
        if not (problem := conflict(name, catalog, others)):
            self._admitted[name] = catalog
        return problem

    async def stop(self) -> None:
        if stops := [keeper.stop("is shutting down", bounded=True) for keeper in self.everyone()]:
            longest = max(keeper.view.settings.drain_timeout for keeper in self.everyone())
            await asyncio.wait(stops, timeout=longest + 2)  # a process in uninterruptible sleep may never die

    async def retire(self, urgent: Container[str], pending_apps: Callable[[], set[str]]) -> None:
        """Stop every app after an upgrade, each as soon as its own calls allow.

        Admitted calls may take as long as they need, except in `urgent` apps, which get drain_timeout. An app
        may become urgent meanwhile. `pending_apps` names those with a request still arriving, and has "" for
        one whose app is unknown. Such requests have drain_timeout too.
        """
        began, running = monotonic(), set(self.everyone())
        stops: dict[Keeper, Reply] = {}
        unbounded: set[Keeper] = set()
        while running or not all(stop.done() for stop in stops.values()):
            pending = pending_apps() if running else set()
            for keeper in list(running):
                is_urgent = keeper.name in urgent
                expects_call = keeper.name in pending or ("" in pending and not is_urgent)
                if expects_call and monotonic() < began + keeper.view.settings.drain_timeout:
                    continue
                # A stop allows calls only drain_timeout to start, and one may wait longer for its key.
                if is_urgent or keeper.queue.all_calls_started():
                    running.remove(keeper)
                    unbounded.add(keeper)
                    stops[keeper] = keeper.stop("is being upgraded")
            for keeper in [keeper for keeper in unbounded if keeper.name in urgent]:
                unbounded.remove(keeper)
                stops[keeper] = keeper.stop("is being upgraded", bounded=True)
            await anyio.sleep(0.02)

    def _add(self, name: str, settings: AppSettings) -> Reply:
        if keeper := self.leaving.pop(name, None):
            self.keepers[name] = keeper
            return keeper.restart("config", settings)
        return _start(self._new_keeper(name, Release(settings)))

    def _new_keeper(self, name: str, release: Release) -> Keeper:
        admit, on_change = partial(self.admit, name), partial(self._on_change, name)
        keeper = self.keepers[name] = Keeper(name, release, self.dependencies, admit, on_change)

        async def keep() -> None:
            with anyio.CancelScope() as self._scopes[name]:
                await keeper.run()

        self.services.start(f"keeper of {name}", keep)
        return keeper

    def _on_change(self, name: str, before: View, view: View) -> None:
        if name in self.leaving and self.leaving[name].has_nothing_to_do:
            del self.leaving[name]
            self._scopes.pop(name).cancel()
            self.dependencies.logs.forget(name)
        if (view.settings.hosts, view.settings.workers) != (before.settings.hosts, before.settings.workers):
            self._index()
        for observer in self.observers:
            observer(name)

    def _index(self) -> None:
        keepers = self.keepers.values()
        self.router.queues = {keeper.name: keeper.queue for keeper in keepers}
        self.most_workers = sum(keeper.view.settings.workers[1] for keeper in keepers)
        self.router.hosts = {host: keeper.queue for keeper in keepers for host in keeper.view.settings.hosts}


def _start(keeper: Keeper) -> Reply:
    settings = keeper.view.settings
    return keeper.start(lazily=bool(settings.idle_timeout) and not settings.required)
