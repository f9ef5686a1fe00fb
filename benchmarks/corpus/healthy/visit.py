"""The callers' side of a healthy case. It keeps every reply, in the order in which the calls were made."""

import asyncio
import math
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # every app imports this file, and should start without these
    import aiohttp

    from benchmarks.corpus.dependencies import Postgres

GAVE_UP, FAILED = "gave up", "failed"
_STEP = 0.25  # times hang_timeout


@dataclass
class Visit:
    port: int
    prefix: str
    hang_timeout: float
    http: "aiohttp.ClientSession"
    database: "Postgres | None"
    calls: list[asyncio.Task[str]] = field(default_factory=list)

    def url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.port}{self.prefix}{path}"

    def start(self, call: Coroutine[Any, Any, object], patience: float | None = None) -> asyncio.Task[str]:
        """Start a call, whose result is kept. Await it only if the next step must wait for it."""

        async def reply() -> str:
            try:
                async with asyncio.timeout(patience and patience * self.hang_timeout):
                    return str(await call)
            except TimeoutError:
                return GAVE_UP
            except Exception as error:
                return f"{FAILED}: {error!r}"

        self.calls.append(asyncio.create_task(reply()))
        return self.calls[-1]

    def get(self, path: str, patience: float | None = None) -> asyncio.Task[str]:
        return self.start(self._request("GET", path, None), patience)

    def post(self, path: str, patience: float | None = None, body: Any = None) -> asyncio.Task[str]:
        return self.start(self._request("POST", path, body), patience)

    async def _request(self, method: str, path: str, body: Any) -> str:
        async with self.http.request(method, self.url(path), data=body, allow_redirects=False) as response:
            return f"{response.status} {(await response.text()).strip()}"

    async def pause(self, hang_timeouts: float) -> None:
        await asyncio.sleep(hang_timeouts * self.hang_timeout)

    async def steps(self, hang_timeouts: float) -> AsyncIterator[int]:
        """Count for this long, four times in each hang_timeout, so that new calls keep coming."""
        began = monotonic()
        for number in range(math.ceil(hang_timeouts / _STEP)):
            yield number
            until = min(hang_timeouts, (number + 1) * _STEP)
            await asyncio.sleep(began + until * self.hang_timeout - monotonic())
