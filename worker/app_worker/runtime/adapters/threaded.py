"""The base class for calls whose app code runs on a thread, and the input and output of that thread."""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from app_protos import link_pb2 as wire
from app_protos.link_pb2 import Frame
from app_protos.transport.link import FRAME_COST
from app_worker.app_errors import CallEndedError
from app_worker.runtime.adapters.streaming import ReceivingCall
from app_worker.runtime.link_call import CallHost
from app_worker.threads.pool import DEFAULT

T = TypeVar("T")
_Step = Callable[[], Awaitable[None] | None]  # sends some output; the loop awaits what it returns

_AHEAD_BYTES = 256 * 1024  # how far a thread's output may run ahead of the loop
_NOTICE_SECONDS = 0.1  # for a streaming thread to see that its call has ended, before it counts as a strand


class ThreadedCall(ReceivingCall):
    notices_end = False  # the call's thread streams or polls, so it will notice when the call ends
    _outbox: "_Outbox | None" = None

    def __init__(self, host: CallHost, frame: Frame, payload: bytes, route: str = "") -> None:
        super().__init__(host, frame, payload, route)
        self.input_ended = not frame.more_body
        self.threads = host.loop.pools.threads_of(DEFAULT)
        self._inbox: list[tuple[bytes, bool]] = []  # each payload, and whether more follows

    def submit(self, run_app: Callable[[], T]) -> Awaitable[T]:
        """Run the whole call on the default pool. `run_app` must call `begin` first."""
        self.withdraw_if_draining()
        job = self.own_offload = self.threads.submit(self.name, run_app, ())
        return job.result

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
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
        frames, self._inbox = self._inbox, []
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
