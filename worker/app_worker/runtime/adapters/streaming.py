"""What calls that stream both ways share: credit for what comes in, and streams for code on a thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from app_protos import link_pb2 as wire
from app_protos.link import FRAME_COST
from app_protos.link_pb2 import Frame
from app_worker.errors import CallEndedError
from app_worker.runtime.calls import Host, LinkCall
from app_worker.threads.pool import DEFAULT

T = TypeVar("T")
_Entry = tuple[bytes, dict[str, Any]] | Callable[[], None]  # an item with its fields, or a step

_AHEAD_BYTES = 256 * 1024  # how far a thread's output may run ahead of the loop
_SLOW_CLIENT_SECONDS = 0.25
_NOTICE_SECONDS = 0.1  # for a streaming thread to see that its call has ended, before it counts as a strand


class ReceivingCall(LinkCall):
    """A call whose client may send more after OPEN."""

    invited = False
    _owed = 0

    def invite(self) -> None:
        """The front reads no more from the client until now. So a call that never started can go
        whole to another worker, and `100 Continue` waits for the app to ask."""
        if not self.invited:
            self.invited = True
            self.host.link.send(self.number, wire.CREDIT, size=self.window)

    def consumed(self, cost: int) -> None:
        """The app has taken input that used this much credit."""
        self._owed += cost
        if self._owed > self.window // 2:
            self.host.link.send(self.number, wire.CREDIT, size=self._owed)
            self._owed = 0


class DuplexCall(ReceivingCall):
    """Input and output for app code that runs on the loop, or on a thread of the default pool."""

    cooperates = False  # its thread streams or watches, so it will notice by itself when the call ends
    _thread = 0  # the pool thread that runs the app's code
    _inbox: list[tuple[bytes, bool]] | None = None  # each payload, and whether more follows
    _outbox: "_Outbox | None" = None

    def __init__(self, host: Host, frame: Frame, payload: bytes) -> None:
        LinkCall.__init__(self, host, frame, payload)
        self.input_ended = not frame.more_body
        self.threads = host.loop.pools.threads_of(DEFAULT)

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
            if self._inbox is None:
                self._inbox = []
            self._inbox.append((payload, frame.more_body))
            self.deadline = self.deadline and frame.deadline  # each piece starts the timeout again
        super().receive(frame, payload)

    async def take_input(self) -> list[bytes]:
        """All that has come, once something has. The last frame of the input is included, even if empty."""
        while not self._inbox:
            if self.ended or self.answered:
                raise CallEndedError(f"call {self.call_id} has ended")
            self.invite()
            await self.changed()
        frames, self._inbox = self._inbox, None
        self.input_ended = not frames[-1][1]
        self.consumed(sum(len(payload) + FRAME_COST for payload, _ in frames))
        return [payload for payload, _ in frames]

    def answer(self, payload: bytes = b"", working: bool = False, **fields: Any) -> None:
        LinkCall.answer(self, payload, working, **fields)
        self.wake()  # a reader that the app left behind

    def cancel(self) -> None:
        super().cancel()
        self.wake()

    def interrupt(self) -> None:
        if self.cooperates:
            self.host.loop.call_later(_NOTICE_SECONDS, super().interrupt)
        else:
            super().interrupt()

    async def flush(self) -> None:
        """Wait until all that threads have emitted is on the link."""
        if self._outbox and (sending := self._outbox.sending) and not self.ended:
            await asyncio.wrap_future(sending)

    # For threads.

    def claim_thread(self) -> None:
        self._thread = threading.get_ident()

    def run_on_loop(self, step: Coroutine[Any, Any, T]) -> T:
        self.cooperates = True
        return self._wait(asyncio.run_coroutine_threadsafe(step, self.host.loop))

    def emit_from_thread(self, item: bytes, **fields: Any) -> None:
        """Blocks only while the client is far behind. Raises CallEndedError once the call has ended."""
        if self.ended:
            raise CallEndedError(f"call {self.call_id} has ended")
        if self._outbox is None:
            self.cooperates = True
            self._outbox = _Outbox(self)
        sending = self._outbox.add((item, fields), len(item) + FRAME_COST)
        if self._outbox.bytes > _AHEAD_BYTES:
            self._wait(sending)

    def after_output(self, step: Callable[[], None]) -> None:
        """Have the loop call `step` once it has sent what was emitted."""
        if self._outbox:
            self._outbox.add(step, 0)
        else:
            self.host.loop.call_soon_threadsafe(step)

    def _wait(self, step: Future[T]) -> T:
        """A thread that waits for a slow client lends out its slot, so that such clients can't fill the
        pool. A pool of one thread keeps it: that is how an app says that it is not thread-safe."""
        threads = self.threads
        may_lend = threads.width > 1 and threading.get_ident() == self._thread
        if may_lend and wait([step], _SLOW_CLIENT_SECONDS).not_done:
            threads.pause(lambda job: step.add_done_callback(lambda _: threads.resume(job)))
        return step.result()


class _Outbox:
    """Items on their way from a thread to the link. Those that gather cost one hop between them."""

    def __init__(self, call: LinkCall) -> None:
        self.sending: Future[None] | None = None  # stays set if it fails, for the thread to find
        self.bytes = 0  # added since it was last empty
        self._call = call
        self._entries: deque[_Entry] = deque()
        self._lock = threading.Lock()

    def add(self, entry: _Entry, size: int) -> Future[None]:
        with self._lock:
            self._entries.append(entry)
            self.bytes += size
            if self.sending is None:
                self.sending = asyncio.run_coroutine_threadsafe(self._send(), self._call.host.loop)
            return self.sending

    async def _send(self) -> None:
        while True:
            while self._entries:
                entry = self._entries.popleft()
                if isinstance(entry, tuple):
                    await self._call.emit(entry[0], **entry[1])
                else:
                    entry()
            with self._lock:
                if not self._entries:
                    self.sending, self.bytes = None, 0
                    return
