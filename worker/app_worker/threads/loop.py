"""The event loop that runs an app: uvloop's, if the app's environment has it."""

import asyncio
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from app_worker.threads.ledger import Ledger
from app_worker.threads.pool import DEFAULT, Pools
from app_worker.threads.threads import Threads

if TYPE_CHECKING:
    from asyncio import SelectorEventLoop as Base
else:
    try:
        from uvloop import Loop as Base
    except ImportError:
        from asyncio import SelectorEventLoop as Base


class Loop(Base):
    """Sends `asyncio.to_thread` to the default pool, and name resolution to threads of its own.

    Plain asyncio puts both in one executor, where a stuck driver stops every new connection.
    """

    def __init__(self, pools: Pools) -> None:
        super().__init__()
        self.pools = pools
        self._resolver = Threads(Ledger(quiet=True), "resolver", "resolver", 32)
        self._app_set_executor = False

    def set_default_executor(self, executor: Any) -> None:
        super().set_default_executor(executor)
        self._app_set_executor = True

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is None and not self._app_set_executor:
            return self.pools.threads_of(DEFAULT).submit(func, func, args).result
        return super().run_in_executor(executor, func, *args)

    async def getaddrinfo(
        self, host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        return await self._resolver.submit(
            None, socket.getaddrinfo, (host, port, family, type, proto, flags)
        ).result

    async def getnameinfo(self, sockaddr: Any, flags: int = 0) -> Any:
        return await self._resolver.submit(None, socket.getnameinfo, (sockaddr, flags)).result
