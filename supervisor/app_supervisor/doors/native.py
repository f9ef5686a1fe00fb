"""pygrpc-native's server, as a door needs it. This leans on its insides, so its minor version is pinned."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from pygrpc_native.aio import Server


class NativeServer(Server):
    def __init__(self, options: list[tuple[str, Any]]) -> None:
        super().__init__(options=options, io_threads=1)
        self._front_args["metrics"] = True
        # Each stream whose reader is behind parks a thread of the default executor, made on demand.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1_000_000, "front"))

    async def stop(self, grace: float | None) -> None:
        """Its own `stop` waits for handlers only, and drops the replies that it has yet to write."""
        give_up = monotonic() + (grace or 0)
        while self._unfinished() and monotonic() < give_up:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)  # a call counts as finished once its last frames are queued
        await super().stop(None)

    def _unfinished(self) -> bool:
        assert self._front
        counts: Any = self._front.metrics()
        return any(
            method["started"] > sum(status["count"] for status in method["status"].values())
            for method in counts["methods"].values()
        )
