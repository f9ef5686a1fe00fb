"""pygrpc-native's server, as a door needs it. This leans on its insides, so its minor version is pinned."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from pygrpc_native._native import STREAM_FULL, STREAM_SENT
from pygrpc_native.aio import Server

_SPIN_SECONDS = 0.0001
_TURN_SECONDS = 0.0005  # for streams, before other calls have the loop back


class NativeServer(Server):
    def __init__(self, options: list[tuple[str, Any]]) -> None:
        super().__init__(options=options, io_threads=1)
        self._front_args["metrics"] = True
        self._turn_ends = 0.0
        # Each stream whose reader is behind parks a thread of the default executor, made on demand.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1_000_000, "front"))

    async def stop(self, grace: float | None) -> None:
        """Its own `stop` waits for handlers only, and drops the replies that it has yet to write."""
        give_up = monotonic() + (grace or 0)
        while self._unfinished() and monotonic() < give_up:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)  # a call counts as finished once its last frames are queued
        await super().stop(None)

    async def _send(self, call: Any, context: Any, response: Any) -> bool:
        """Its queue holds one item. That is taken in microseconds, far less than a wait on a thread costs."""
        assert self._front
        data, began = response.SerializeToString(), monotonic()
        while (outcome := self._front.stream_try_send(call.call_id, data)) == STREAM_FULL:
            if monotonic() > began + _SPIN_SECONDS:
                return await asyncio.to_thread(self._front.stream_send, call.call_id, data)
            os.sched_yield()
        if began > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + _TURN_SECONDS
        return outcome == STREAM_SENT

    def _unfinished(self) -> bool:
        assert self._front
        counts: Any = self._front.metrics()
        return any(
            method["started"] > sum(status["count"] for status in method["status"].values())
            for method in counts["methods"].values()
        )
