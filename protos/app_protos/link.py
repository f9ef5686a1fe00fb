"""One end of a link: many calls' frames, batched onto one gRPC stream.

A gRPC message costs far more than a frame. So its carrier takes whatever has gathered
since its last write, with no timer: a lone call goes at once, and a busy link batches itself.
"""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable
from io import BytesIO
from typing import Any

from app_protos.link_pb2 import END, OPEN, PART, RELEASE, Batch, Frame, Kind

METHOD = "/app_supervisor.link.Link/Attach"
TOKEN_HEADER = "worker-token"

# What a DATA frame costs in credit beyond its payload, so that empty items are bounded too.
FRAME_COST = 64

# Payload bytes in one batch. A larger payload goes in parts, which take turns with other calls.
_BATCH_BYTES = 256 << 10
# The work in one batch: 24 calls opened or answered, or 240 other frames. If all went together, each end
# would idle while the other worked, and one batch could hold the front's loop for long.
_BATCH_WORK = 240
_CALL_WORK = 10

Read = Callable[[], Awaitable[Any]]
Write = Callable[[bytes], Awaitable[Any]]
Receiver = Callable[[Frame, bytes], None]


class Link:
    """Frames of one call arrive in order. Sending never waits: credit bounds what is queued."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self.flush: Callable[[], None] | None = None  # from a carrier that can write at once
        self._batch = Batch()
        self._work = 0
        self._last: Frame | None = None  # of that batch
        self._full: deque[bytes] = deque()  # batches that go before that one
        self._room = _BATCH_BYTES
        self._backlog: OrderedDict[int, deque[tuple[memoryview, Frame]]] = OrderedDict()
        self._parts: defaultdict[int, BytesIO] = defaultdict(BytesIO)  # whose value needs no copy
        self._on_more: Callable[[], object] | None = None

    def send(self, call: int, kind: Kind, payload: bytes = b"", **fields: Any) -> Frame:
        """Queue a frame. Its other fields may be set until the caller next sends or awaits."""
        if kind == RELEASE and not fields and (last := self._last) and last.call == call and last.kind == END:
            last.lingers = last.working = False  # which says the same, as it does for most web requests
            return Frame()
        if self._work >= _BATCH_WORK:
            self._full.append(self._seal())
            if self.flush:
                self.flush()
        if self._on_more:
            self._on_more()
            self._on_more = None
        if len(payload) > self._room or call in self._backlog:
            frame = Frame(**fields)
            self._backlog.setdefault(call, deque()).append((memoryview(payload), frame))
        else:
            self._room -= len(payload)
            self._work += _CALL_WORK if kind in (OPEN, END) else 1
            frame = self._last = self._batch.frames.add(**fields)
            frame.payload = payload
        frame.call = call
        frame.kind = kind
        return frame

    def discard(self, call: int) -> None:
        """Forget a cancelled call's large payloads, both ways."""
        self._backlog.pop(call, None)
        self._parts.pop(call, None)

    def deliver(self, batch: bytes) -> None:
        parts = self._parts
        for frame in Batch.FromString(batch).frames:
            if frame.kind == PART:
                parts[frame.call].write(frame.payload)
            elif parts and frame.call in parts:
                parts[frame.call].write(frame.payload)
                self.receiver(frame, parts.pop(frame.call).getvalue())
            else:
                self.receiver(frame, frame.payload)

    def take(self, on_more: Callable[[], object]) -> bytes:
        """The next batch. If there is none, `on_more` is called once, as the next frame is being made."""
        if self._full:
            return self._full.popleft()
        self._room = _BATCH_BYTES
        if self._backlog:
            self._take_from_backlog()
        if not self._work:
            self._on_more = on_more
            return b""
        return self._seal()

    def _seal(self) -> bytes:
        batch, self._batch, self._work = self._batch, Batch(), 0
        self._last = None
        return batch.SerializeToString()

    async def run(self, read: Read, write: Write) -> None:
        """Carry frames until the stream ends, which may show as any exception, or as none."""
        writer = asyncio.create_task(self._write(write), name="link writer")
        try:
            while isinstance(batch := await read(), bytes):
                self.deliver(batch)
        finally:
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    async def _write(self, write: Write) -> None:
        while True:
            more = asyncio.Event()
            batch = self.take(more.set)
            await (write(batch) if batch else more.wait())

    def _take_from_backlog(self) -> None:
        room, most_work = _BATCH_BYTES, self._work + _BATCH_WORK
        while self._backlog and room > 0 and self._work < most_work:
            call, queue = self._backlog.popitem(last=False)
            payload, frame = queue.popleft()
            if len(payload) > _BATCH_BYTES:
                queue.appendleft((payload[_BATCH_BYTES:], frame))
                payload, frame = payload[:_BATCH_BYTES], Frame(call=call, kind=PART)
            self._batch.frames.append(frame)
            self._batch.frames[-1].payload = bytes(payload)
            room -= len(payload)
            self._work += 1
            if queue:
                self._backlog[call] = queue
