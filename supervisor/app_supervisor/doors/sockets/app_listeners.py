"""Keep each app's own listeners in step with its `listen` setting.

A deploy reserves its new addresses before its worker starts. They serve once it has succeeded, and the old
ones then drain. If it fails, the new ones are closed and the old ones go on.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from app_supervisor.config.addresses import HTTPS, as_url
from app_supervisor.config.settings import AppSettings
from app_supervisor.doors.net.listener import Listener
from app_supervisor.doors.sockets.bound import BoundSocket
from app_supervisor.doors.sockets.table import Sockets, binding
from app_supervisor.host.folders import InUseError
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import State
from app_supervisor.keeping.plan.modes import on_address_freed
from app_supervisor.processes import StartError

log = logging.getLogger("app_supervisor")

_OWNER = "apps."
_RETRY_SECONDS = 1

Owner = Callable[[], Keeper]
"""Returns the app that has an address now. Open connections follow their address to another app."""

MakeListener = Callable[[Owner, socket.socket, bool], Listener]
"""Builds an app's listener, on a socket that it is to close, with TLS or without."""


class _Use(NamedTuple):
    bound: BoundSocket
    scheme: str  # "https://" or ""


@dataclass(eq=False)
class _Open:
    keeper: Keeper
    listener: Listener = field(init=False)


class AppListeners:
    """Call `open`, and then run `serve`. A deploy may `reserve` addresses even before those."""

    def __init__(self, sockets: Sockets, apps: Apps) -> None:
        self._sockets = sockets
        self._apps = apps
        self._make: MakeListener | None = None
        self._in_use: dict[_Use, _Open] = {}
        self._serving: dict[Listener, asyncio.Task[None]] = {}  # with those that are draining
        self._tasks: asyncio.TaskGroup | None = None
        self._seen: dict[str, tuple[tuple[str, ...], ...]] = {}  # each app's addresses, in force and next
        self._changed = asyncio.Event()
        self._problems: dict[str, str] = {}
        self._is_closed = False
        apps.observers.append(self._on_view)

    def all(self) -> list[Listener]:
        return list(dict.fromkeys([*self.current(), *self._serving]))

    def current(self) -> list[Listener]:
        return [one.listener for one in self._in_use.values()]

    def addresses(self, name: str) -> list[str]:
        return [
            use.scheme + use.bound.shown() for use, one in self._in_use.items() if one.keeper.name == name
        ]

    def reserve(self, name: str, settings: AppSettings) -> None:
        """Bind the addresses that a deploy needs. Raises StartError."""
        try:
            for address in () if self._is_closed else settings.listen:
                self._socket_for(name, address, settings)
        except InUseError as error:
            raise StartError(str(error)) from None

    def open(self, make: MakeListener) -> None:
        """Build the listeners without accepting, so that they can adopt the previous front's connections."""
        self._make = make
        self.update()

    async def serve(self) -> None:
        """Accept, and follow the apps' settings, until cancelled."""
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                self._changed.clear()
                self.update()
                with anyio.move_on_after(_RETRY_SECONDS if self._problems else None):
                    await self._changed.wait()

    def close(self) -> None:
        """Stop following the settings. Each socket now closes when its listener drains."""
        self._is_closed = True
        for bound in self._sockets.others:
            bound.socket.close()

    def update(self) -> dict[str, str]:
        """Open and close listeners to match the settings. Returns why any app lacks one of its addresses."""
        if self._is_closed or not self._make:
            return {}
        known, self._in_use, problems = self._in_use, {}, dict[str, str]()
        for name, keeper in self._apps.keepers.items():
            for address in keeper.view.settings.listen:
                try:
                    use = self._use(keeper, address)
                    with binding(f"{_OWNER}{name}.listen", address):
                        known[use] = self._in_use[use] = known.get(use) or self._open(use, keeper)
                    known[use].keeper = keeper
                except InUseError as error:
                    if address in keeper.view.newest_settings.listen:  # otherwise it has passed that on
                        problems[name] = str(error)
                        self._report(keeper, str(error))
        for name in (self._problems.keys() - problems.keys()) & self._apps.keepers.keys():
            self._apps.keepers[name].tell(on_address_freed)
        self._problems = problems
        if self._tasks:  # until then, another front may be serving, and may go on doing so
            self._start_and_stop(self._tasks, {use: known[use] for use in known.keys() - self._in_use.keys()})
        return problems

    def _start_and_stop(self, tasks: asyncio.TaskGroup, unused: dict[_Use, _Open]) -> None:
        for use, one in self._in_use.items():
            if one.listener not in self._serving:
                self._serving[one.listener] = tasks.create_task(one.listener.serve())
                url = as_url(use.scheme + use.bound.shown())
                log.info("listening on %s", url, extra={"app": one.keeper.name})
        keepers = [one for one in self._apps.keepers.values() if any(_addresses(one))]
        unwanted = [
            bound
            for bound in self._sockets.others
            if not any(_wants(keeper, bound, in_force=True) for keeper in keepers)
        ]
        for use, one in unused.items():
            if use.bound in unwanted:
                one.listener.accept_backlog()
            tasks.create_task(self._drain(one.listener))
        for bound in unwanted:
            self._sockets.remove(bound)

    async def _drain(self, listener: Listener) -> None:
        await listener.drain()
        await listener.wait_closed()
        with contextlib.suppress(KeyError):
            self._serving.pop(listener).cancel()

    def _use(self, keeper: Keeper, address: str) -> _Use:
        bound = self._socket_for(keeper.name, address, keeper.view.settings)
        self._sockets.give(bound, _OWNER + keeper.name, address)
        return _Use(bound, HTTPS if address.startswith(HTTPS) else "")

    def _open(self, use: _Use, keeper: Keeper) -> _Open:
        def owner() -> Keeper:
            if self._changed.is_set():  # a request can come before `serve` has had its turn
                self._changed.clear()
                self.update()
            return opened.keeper

        assert self._make
        use.bound.listen()
        opened = _Open(keeper)
        opened.listener = self._make(owner, use.bound.socket.dup(), use.scheme == HTTPS)
        return opened

    def _socket_for(self, name: str, address: str, settings: AppSettings) -> BoundSocket:
        """Find or bind a socket that the app may have. Raises InUseError."""
        owner, sockets = _OWNER + name, self._sockets
        refusal = f"{owner}.listen: can't listen on {address}"
        if address.startswith(HTTPS) and not sockets.server.tls_cert:
            raise InUseError(f"{refusal}: the new server.tls_cert needs `supervisor upgrade`")
        for key, taken in sockets.of_server.items():
            if taken.fits(owner, address):
                raise InUseError(f"{refusal}: it is server.{key} until `supervisor upgrade` moves that")
        if bound := sockets.find(owner, address):
            if bound.owner != owner and self._is_staying(bound):
                raise InUseError(f"{refusal}: it is in use by {bound.owner}")
            if not bound.has_lost_its_file:
                return bound
            sockets.remove(bound)
            self._changed.set()
        with binding(f"{owner}.listen", address):
            leaving = [one for one in sockets.others if not self._is_staying(one)]
            return sockets.add(owner, address, settings.listen, leaving)

    def _is_staying(self, bound: BoundSocket) -> bool:
        keeper = self._apps.keepers.get(bound.owner.removeprefix(_OWNER))
        return keeper is not None and bound.owner.startswith(_OWNER) and _wants(keeper, bound, in_force=False)

    def _report(self, keeper: Keeper, problem: str) -> None:
        """Make sure that the operator hears of it. An app that has yet to start fails, and says why."""
        view = keeper.view
        if view.state is State.IDLE and not view.code:
            keeper.wake()
        elif (view.code or view.closed) and self._problems.get(keeper.name) != problem:
            log.error("%s; trying again each second", problem, extra={"app": keeper.name})

    def _on_view(self, name: str) -> None:
        keeper = self._apps.keepers.get(name)
        now = _addresses(keeper) if keeper else ()
        before = self._seen.pop(name, ())
        if any(now):
            self._seen[name] = now
        if name in self._problems or (now != before and (any(now) or before)):
            self._changed.set()


def _addresses(keeper: Keeper) -> tuple[tuple[str, ...], ...]:
    return keeper.view.settings.listen, keeper.view.newest_settings.listen


def _wants(keeper: Keeper, bound: BoundSocket, in_force: bool) -> bool:
    """Whether the app's newest settings name the socket. With `in_force`, those that it runs count too."""
    addresses = keeper.view.newest_settings.listen + (keeper.view.settings.listen if in_force else ())
    return any(bound.fits(_OWNER + keeper.name, address) for address in addresses)
