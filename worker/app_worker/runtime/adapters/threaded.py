"""Calls that run wholly on one thread of the default pool.

A small call needs no task: it is handed to the thread, and a callback on the loop sends its answer.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, cast

from app_worker.app_call import current_call
from app_worker.runtime.adapters.streaming import DuplexCall
from app_worker.runtime.link_call import LinkCall


class ThreadedCall(DuplexCall):
    _job: asyncio.Future[bytes] | None = None

    def run_app(self) -> bytes:
        """Run the app's code, on the pool's thread. An override must call `begin` first."""
        raise NotImplementedError

    def try_to_finish(self, reply: bytes) -> bool:
        """Answer with what `run_app` returned. False if that could wait or fail, and so needs `finish`."""
        return True

    async def finish(self, reply: bytes) -> None:
        """Answer with what `run_app` returned."""

    async def serve(self) -> None:
        try:
            reply = await self.outcome()
        finally:
            if self.notices_end:
                await self.flush()
        await self.finish(reply)

    def outcome(self) -> Awaitable[bytes]:
        """An awaitable for the result of `run_app`, which this submits to the pool unless it has run."""
        job, self._job = self._job, None  # an exception in the job would form a cycle with this call
        if job is None:
            self.withdraw_if_draining()
            self.own_offload = offload = self.threads.submit(self.name, self.run_app, ())
            job = offload.result
        return job

    def start(self, wrap: Callable[[LinkCall], Coroutine[Any, Any, None]] | None = None) -> None:
        if self.is_threaded and not (wrap or self.host.draining or self.threads.ledger.cap):
            current_call.set(self)
            self._entered = True
            self.task = job = cast("asyncio.Future[bytes]", self.outcome())
            job.add_done_callback(self._on_return)
        else:
            super().start(wrap)

    def _on_return(self, job: asyncio.Future[bytes]) -> None:
        """Send a small reply at once. For anything else, start a task that takes over the job's outcome."""
        error = None if job.cancelled() else job.exception()
        if self.ended or (error is None and not self.notices_end and self.try_to_finish(job.result())):
            self._end()
        else:
            self._job, self._entered = job, False
            super().start()
