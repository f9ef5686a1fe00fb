"""A leaked lock that takes only part of an app: one tenant, a stream, or a WebSocket."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.corpus.hangs.case import Case, Row, signature


class _OwnLock(Case):
    row = Row.OWN_LOCK
    waits_on = "a lock"

    @classmethod
    def path(cls, number: int) -> str:
        return "tenants/acme"

    def start(self) -> None:
        self.locks: dict[str, Any] = defaultdict(asyncio.Lock)

    async def work(self, tenant: str = "acme") -> str:
        async with self.locks[tenant]:
            return signature()

    async def trip(self) -> None:
        await self.locks["acme"].acquire()


class OneTenant(_OwnLock):
    """FastAPI: one tenant's lock is leaked, and the same route serves the others"""

    bystander = "tenants/other"

    def add_routes(self, api: Any) -> None:
        api.post("/tenants/{tenant}")(self.work)


class OneTenantThreads(OneTenant):
    """FastAPI `def`: the same, with threads"""

    rate = 1  # so that the pool has room for the other tenants

    def start(self) -> None:
        self.locks = defaultdict(threading.Lock)

    def work(self, tenant: str = "acme") -> Any:
        with self.locks[tenant]:
            return signature()

    def trip(self) -> Any:
        self.locks["acme"].acquire()


class StreamBeforeFirstItem(_OwnLock):
    """FastAPI: a stream of tokens waits for a leaked lock, before its first"""

    tokens_before = 0

    def add_routes(self, api: Any) -> None:
        from fastapi.responses import StreamingResponse

        async def tokens() -> AsyncIterator[str]:
            for _ in range(self.tokens_before):
                yield "data: well\n\n"
            yield f"data: {await self.work()}\n\n"

        async def chat() -> StreamingResponse:
            return StreamingResponse(tokens(), media_type="text/event-stream")

        api.post("/tenants/acme")(chat)


class StreamPartWay(StreamBeforeFirstItem):
    """FastAPI: the same, part-way"""

    tokens_before = 2


class WebSocketAfterAccept(_OwnLock):
    """FastAPI: a WebSocket is accepted, and its first message waits for a leaked lock"""

    over_websocket = True

    def add_routes(self, api: Any) -> None:
        from fastapi import WebSocket

        async def chat(socket: WebSocket) -> None:
            await socket.accept()
            await socket.receive_text()
            await socket.send_text(await self.work())
            await socket.close()

        api.websocket("/tenants/acme")(chat)
