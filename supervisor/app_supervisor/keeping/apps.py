"""All the keepers: which apps exist, as apps.toml changes."""

import asyncio
import logging
from collections.abc import Callable

from app_protos.admin_pb2 import ReloadResponse
from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.keeper import Keeper, Outcome, Surroundings
from app_supervisor.keeping.states import State
from app_supervisor.routing.router import Router, unknown_app

log = logging.getLogger("app_supervisor")


class Apps:
    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.router = Router()
        self.keepers: dict[str, Keeper] = {}
        # Removed, but still draining. One that comes back keeps its keys, and stays exclusive.
        self.leaving: dict[str, Keeper] = {}
        self.observers: list[Callable[[], None]] = []  # told of every change of state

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
            else:
                (plan.unchanged if settings == self.keepers[name].settings else plan.changed).append(name)
        return plan

    def apply(self, wanted: dict[str, AppSettings]) -> dict[str, Outcome]:
        """Returns at once, with the starts that it set off."""
        plan, outcomes = self.plan(wanted), {}
        for name in plan.removed:
            self._remove(name)
        for name in plan.added:
            outcomes[name] = self._add(name, wanted[name])
        for name in plan.changed:
            keeper = self.keepers[name]
            if keeper.state is State.IDLE or keeper.closed:
                keeper.settings = keeper.route.settings = wanted[name]
            else:
                outcomes[name] = keeper.restart("config", wanted[name])
        self.keepers = {name: self.keepers[name] for name in wanted}
        self.index_hosts()
        return outcomes

    def index_hosts(self) -> None:
        self.router.hosts = {
            host: keeper.route for keeper in self.keepers.values() for host in keeper.settings.hosts
        }

    async def stop(self) -> None:
        if stops := [keeper.stop("is shutting down", bounded=True) for keeper in self.everyone()]:
            longest = max(keeper.route.settings.drain_timeout for keeper in self.everyone())
            await asyncio.wait(stops, timeout=longest + 2)  # a process in the kernel's hands may never die

    def _add(self, name: str, settings: AppSettings) -> Outcome:
        keeper = self.leaving.pop(name, None) or Keeper(name, settings, self.around, self._changed)
        self.keepers[name], self.router.routes[name] = keeper, keeper.route
        if keeper.closed:
            return keeper.restart("config", settings)
        return keeper.start(lazily=bool(settings.idle_timeout) and not settings.required)

    def _remove(self, name: str) -> None:
        keeper = self.leaving[name] = self.keepers.pop(name)
        del self.router.routes[name]

        def forget(_: object) -> None:
            if self.leaving.get(name) is keeper and keeper.state is State.STOPPED and not keeper.draining:
                del self.leaving[name]
                self.around.logs.forget(name)

        keeper.stop("has been removed").add_done_callback(forget)

    def _changed(self) -> None:
        for observer in self.observers:
            observer()
