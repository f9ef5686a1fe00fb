"""All the keepers: which apps exist, as apps.toml changes."""

import asyncio
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial

import anyio

from app_protos.admin_pb2 import ReloadResponse
from app_protos.report_pb2 import Manifest
from app_supervisor.config.kinds import AppKind
from app_supervisor.config.settings import AppSettings
from app_supervisor.host.services import Services
from app_supervisor.keeping.history import EntryKind, HistoryEntry
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.parts import Parts
from app_supervisor.keeping.plan.app_state import AppState, Canary, Deploy, Release, Reply
from app_supervisor.keeping.retiring import hurry_earlier_fronts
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
        self._parts = Parts(lambda: self.keepers, services)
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
            elif _is_deployed(self.keepers[name].view, settings):
                plan.unchanged.append(name)
            else:
                plan.changed.append(name)
        return plan

    def apply(self, wanted: dict[str, AppSettings]) -> dict[str, Reply]:
        """Add, remove and restart apps to match `wanted`. Returns at once, with a reply for each start."""
        plan, replies = self.plan(wanted), {}
        for name in plan.removed:
            self._admitted.pop(name, None)
            self._parts.forget(name)
            keeper = self.leaving[name] = self.keepers.pop(name)
            keeper.stop("has been removed", patient=keeper.view.release.is_job)
        for name in plan.changed:
            if wanted[name].part_of not in plan.changed:
                replies[name] = self.restart(name, "config", wanted, only_if_started=True)
        for name in plan.changed:
            if (whole := wanted[name].part_of) and whole in plan.changed:
                replies[name] = replies[whole]
        for name in plan.added:
            replies[name] = self._add(name, wanted[name])
            if wanted[name].part_of not in plan.changed:  # or it is told once that deploy has ended
                self._parts.introduce(self.keepers[name], wanted[name].part_of)
        self.put_in_order(wanted)
        return replies

    def put_in_order(self, names: Iterable[str]) -> None:
        self.keepers = {name: self.keepers[name] for name in names}
        self._index()

    def resume(self, states: dict[str, AppState], stopped: Container[str]) -> dict[str, Reply]:
        """Add apps at start-up, each from its given state. Those in `stopped` are left stopped."""
        replies = {}
        for name, state in states.items():
            keeper = self._new_keeper(name, state)
            self._parts.introduce(keeper, state.release.settings.part_of)
            if name in stopped:
                keeper.stop()
            else:
                replies[name] = _start(keeper)
        self._index()
        return replies

    # An operator's commands. An app's parts follow it, and the reply waits for them.

    def restart(
        self,
        name: str,
        reason: str,
        on_disk: Mapping[str, AppSettings],
        force: bool = False,
        only_if_started: bool = False,
        canary: Canary | None = None,
    ) -> Reply:
        """An app or a part that is not `on_disk` keeps its settings."""
        keeper = self.keeper(name)
        settings = on_disk.get(name) or keeper.view.newest_settings
        self._parts.introduce(keeper, settings.part_of)
        self._hurry(keeper, force)
        reply = keeper.restart(Deploy(Release(settings), reason, force, canary), only_if_started)
        return reply if settings.part_of else self._restart_parts_after(keeper, reply, reason, on_disk)

    def start(self, name: str) -> Reply:
        keeper = self.keeper(name)
        view, reply = keeper.view, keeper.start()
        if view.closed and view.release.is_job:
            keeper.history.record(HistoryEntry(EntryKind.START, "an operator resumed its schedule"))
        is_deploy = view.closed and not (view.rolled_back or view.settings.part_of)
        return self._restart_parts_after(keeper, reply, "operator", {}) if is_deploy else reply

    def roll_back(self, name: str) -> Reply:
        def follow() -> dict[str, Reply]:
            for part in (parts := self._parts.of(name)):
                self._hurry(part, force=False)
            return {part.name: part.roll_back(with_app=True) for part in parts}

        keeper = self.keeper(name)
        self._hurry(keeper, force=False)
        return self._parts.after(keeper, keeper.roll_back(), follow)

    async def stop_app(self, name: str, force: bool) -> str:
        """Returns once its processes are gone, or with the reason that they will not be."""
        keeper = self.keeper(name)
        if not keeper.view.closed:
            keeper.history.record(HistoryEntry(EntryKind.STOP, "an operator stopped it"))
        self._hurry(keeper, force)
        if not (error := await keeper.stop(force=force)) and keeper.view.settings.kind is AppKind.COMMAND:
            await hurry_earlier_fronts(name, self.dependencies.locks, force)
        return error

    def _restart_parts_after(
        self, whole: Keeper, deployed: Reply, reason: str, on_disk: Mapping[str, AppSettings]
    ) -> Reply:
        had = {keeper: keeper.view.newest_settings for keeper in self.keepers.values()}

        def follow() -> dict[str, Reply]:
            replies = {}
            for part, before in had.items():  # one that was added meanwhile starts on the new release
                # Settings that a reload has given it meanwhile are newer than ours.
                newest = part.view.newest_settings
                settings = on_disk.get(part.name, newest) if newest is before else newest
                if settings.part_of == whole.name and self.keepers.get(part.name) is part:
                    self._parts.introduce(part, whole.name)
                    self._hurry(part, force=False)
                    deploy = Deploy(Release(settings), reason, with_app=True)
                    replies[part.name] = part.restart(deploy, only_if_started=True)
            return replies

        return self._parts.after(whole, deployed, follow)

    def _hurry(self, keeper: Keeper, force: bool) -> None:
        if keeper.view.settings.kind is AppKind.COMMAND:
            hurry = partial(hurry_earlier_fronts, keeper.name, self.dependencies.locks, force)
            self.services.start(f"wait for an earlier {keeper.name}", hurry)

    # The rest.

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

    def _add(self, name: str, settings: AppSettings) -> Reply:
        if keeper := self.leaving.pop(name, None):
            self.keepers[name] = keeper
            return keeper.restart(Deploy(Release(settings), "config"))
        return _start(self._new_keeper(name, AppState(Release(settings))))

    def _new_keeper(self, name: str, state: AppState) -> Keeper:
        admit, on_change = partial(self.admit, name), partial(self._on_change, name)
        keeper = self.keepers[name] = Keeper(name, state, self.dependencies, admit, on_change)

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
        if name in self.keepers:
            self._parts.on_change(before, view)
        for observer in self.observers:
            observer(name)

    def _index(self) -> None:
        keepers = self.keepers.values()
        self.router.queues = {keeper.name: keeper.queue for keeper in keepers}
        self.most_workers = sum(keeper.view.settings.workers[1] for keeper in keepers)
        self.router.hosts = {host: keeper.queue for keeper in keepers for host in keeper.view.settings.hosts}


def _start(keeper: Keeper) -> Reply:
    settings = keeper.view.settings
    return keeper.start(
        lazily=bool(settings.idle_timeout) and not (settings.required or settings.before_deploy)
    )


def _is_deployed(view: View, settings: AppSettings) -> bool:
    """Whether a reload may leave the app alone. It must not bring back a release that was rolled back."""
    if view.rolled_back and not view.deploys and settings == view.past.undone:
        return True
    return settings == view.newest_settings
