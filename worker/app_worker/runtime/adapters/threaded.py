"""Calls that run whole on one thread of the default pool. A small one needs no task, only a hop each way."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, cast

from app_worker.call import current_call
from app_worker.runtime.adapters.streaming import DuplexCall
from app_worker.runtime.calls import LinkCall


class ThreadedCall(DuplexCall):
    _job: asyncio.Future[bytes] | None = None

    def run_app(self) -> bytes:
        """On the thread. It must call `begin` first."""
        raise NotImplementedError

    def try_to_finish(self, reply: bytes) -> bool:
        """Answer with what `run_app` returned, unless that could mean waiting or failing."""
        return True

    async def finish(self, reply: bytes) -> None:
        """Answer with what `run_app` returned."""

    async def serve(self) -> None:
        try:
            reply = await self.outcome()
        finally:
            if self.cooperates:
                await self.flush()
        await self.finish(reply)

    def outcome(self) -> Awaitable[bytes]:
        job, self._job = self._job, None  # an exception in it would refer back to this call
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
        """Whatever is less simple than a small reply is left to a task, which takes up the job's outcome."""
        error = None if job.cancelled() else job.exception()
        if self.ended or (error is None and not self.cooperates and self.try_to_finish(job.result())):
            self._end()
        else:
            self._job, self._entered = job, False
            super().start()
