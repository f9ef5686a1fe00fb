"""Calls that run on one thread of the default pool, and the input and output of that thread.

A small call needs no task: it is handed to the thread, and a callback on the loop sends its answer.
"""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from app_protos import link_pb2 as wire
from app_protos.link_pb2 import Frame
from app_protos.transport.link import FRAME_COST
from app_worker.app_call import current_call
from app_worker.app_errors import CallEndedError
from app_worker.runtime.adapters.streaming import ReceivingCall
from app_worker.runtime.link_call import CallHost, LinkCall
from app_worker.threads.pool import DEFAULT

T = TypeVar("T")
_Step = Callable[[], Awaitable[None] | None]  # sends some output; the loop awaits what it returns

_AHEAD_BYTES = 256 * 1024  # how far a thread's output may run ahead of the loop
_NOTICE_SECONDS = 0.1  # for a streaming thread to see that its call has ended, before it counts as a strand


class ThreadedCall(ReceivingCall):
    notices_end = False  # the call's thread streams or polls, so it will notice when the call ends
    _inbox: list[tuple[bytes, bool]] | None = None  # each payload, and whether more follows
    _outbox: "_Outbox | None" = None
    _job: asyncio.Future[bytes] | None = None

    def __init__(self, host: CallHost, frame: Frame, payload: bytes, route: str = "") -> None:
        super().__init__(host, frame, payload, route)
        self.input_ended = not frame.more_body
        self.threads = host.loop.pools.threads_of(DEFAULT)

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

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
            if self._inbox is None:
                self._inbox = []
            self._inbox.append((payload, frame.more_body))
            self.deadline = self.deadline and frame.deadline  # each piece starts the timeout again
        super().receive(frame, payload)

    async def take_input(self) -> list[bytes]:
        """Wait for input, and return all that has come. The input's last frame is included, even if empty."""
        while not self._inbox:
            if self.ended or self.answered:
                raise CallEndedError(f"call {self.call_id} has ended")
            self.request_input()
            await self.wait_for_change()
        frames, self._inbox = self._inbox, None
        self.input_ended = not frames[-1][1]
        self.consumed(sum(len(payload) + FRAME_COST for payload, _ in frames))
        return [payload for payload, _ in frames]

    def cancel(self) -> None:
        super().cancel()
        self.wake()

    def interrupt(self) -> None:
        if self.notices_end:
            self.host.loop.call_later(_NOTICE_SECONDS, super().interrupt)
        else:
            super().interrupt()

    async def flush(self) -> None:
        """Wait until all that threads have emitted is on the link."""
        if self._outbox and (sending := self._outbox.sending) and not self.ended:
            await asyncio.wrap_future(sending)

    # The rest is called from the app's threads.

    def run_on_loop(self, step: Coroutine[Any, Any, T]) -> T:
        self.notices_end = True
        return asyncio.run_coroutine_threadsafe(step, self.host.loop).result()

    def emit_from_thread(self, item: bytes, **fields: Any) -> None:
        """Queue an item, blocking only if the client is far behind. Raises CallEndedError after the end."""
        if self.ended:
            raise CallEndedError(f"call {self.call_id} has ended")
        outbox = self._open_outbox()
        sending = outbox.add(functools.partial(self.emit, item, **fields), len(item) + FRAME_COST)
        if outbox.bytes > _AHEAD_BYTES:
            sending.result()

    def send_in_turn(self, step: Callable[[], Awaitable[None]]) -> None:
        """Have the loop await `step`, after what was emitted and before what will be."""
        self._open_outbox().add(step, 0)

    def after_output(self, step: Callable[[], None]) -> None:
        """Have the loop call `step` once it has sent what was emitted."""
        if self._outbox:
            self._outbox.add(step, 0)
        else:
            self.host.loop.post(step)

    def _open_outbox(self) -> "_Outbox":
        if self._outbox is None:
            self.notices_end = True
            self._outbox = _Outbox(self.host.loop)
        return self._outbox


class _Outbox:
    """Items on their way from a thread to the link. Those that gather share one wake-up of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.sending: Future[None] | None = None  # stays set if it fails, for the thread to find
        self.bytes = 0  # added since it was last empty
        self._loop = loop
        self._entries: deque[_Step] = deque()
        self._lock = threading.Lock()

    def add(self, entry: _Step, size: int) -> Future[None]:
        with self._lock:
            self._entries.append(entry)
            self.bytes += size
            if self.sending is None:
                self.sending = asyncio.run_coroutine_threadsafe(self._send(), self._loop)
            return self.sending

    async def _send(self) -> None:
        while True:
            while self._entries:
                if (sending := self._entries.popleft()()) is not None:
                    await sending
            with self._lock:
                if not self._entries:
                    self.sending, self.bytes = None, 0
                    return
