"""One end of a link: many calls' frames, batched onto one gRPC stream.

A gRPC message costs far more than a frame. So the carrier (the code that reads and writes the stream) takes
all the frames that have gathered since its last write, with no timer. A lone call goes at once, and a busy
link sends large batches.
"""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable
from io import BytesIO
from typing import Any

from app_protos.link_pb2 import END, OPEN, PART, Batch, Frame, Kind

METHOD = "/app_supervisor.link.Link/Attach"
TOKEN_HEADER = "worker-token"

# What a DATA frame costs in credit beyond its payload, so that empty items are bounded too.
FRAME_COST = 64

# Payload bytes in one batch. A larger payload goes in parts, which take turns with other calls.
BATCH_BYTES = 256 << 10
# The most work in one batch: 24 calls opened or answered, or 240 other frames. Without a limit, each end
# would idle while the other worked, and one batch could hold the front's loop for a long time.
_BATCH_WORK = 240
_CALL_WORK = 10
_WHOLE_CALL = (OPEN, END)

Read = Callable[[], Awaitable[Any]]
Write = Callable[[bytes], Awaitable[Any]]
Receiver = Callable[[Frame, bytes], None]


class Link:
    """Frames of one call arrive in order. Sending never waits: credit bounds what is queued."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self.flush: Callable[[], None] | None = None  # set by a carrier that can write without awaiting
        self._batch = Batch()
        self._add_frame = self._batch.frames.add
        self._work = 0
        self._last: Frame | None = None  # the last frame of `_batch`
        self._full: deque[bytes] = deque()  # serialized batches, which are sent before `_batch`
        self._room = BATCH_BYTES
        # By call: the frames whose payloads did not fit in a batch, and the frames queued behind those.
        self._backlog: OrderedDict[int, deque[tuple[bytes | memoryview, Frame]]] = OrderedDict()
        self._parts: defaultdict[int, BytesIO] = defaultdict(BytesIO)  # `getvalue` makes no copy
        self._on_more: Callable[[], object] | None = None

    def send(self, call: int, kind: Kind, payload: bytes = b"", **fields: Any) -> Frame:
        """Queue a frame. Its other fields may be set until the caller next sends or awaits."""
        size = len(payload)
        if self._work >= _BATCH_WORK or (self._room < size <= BATCH_BYTES and self._work):
            self._full.append(self._seal())
            if self.flush:
                self.flush()
        if self._on_more:
            self._on_more()
            self._on_more = None
        if size > self._room or call in self._backlog:
            frame = Frame(**fields)
            self._backlog.setdefault(call, deque()).append((payload, frame))
        else:
            self._room -= size
            self._work += _CALL_WORK if kind in _WHOLE_CALL else 1
            # A call with `**` is slow even if it passes nothing, and this runs twice for each small call.
            frame = self._last = self._add_frame(**fields) if fields else self._add_frame()
            frame.payload = payload
        frame.call = call
        frame.kind = kind
        return frame

    def stop_lingering(self, call: int) -> bool:
        """Make the call's END its RELEASE too, if that was the last frame and has not left."""
        if (last := self._last) is None or last.call != call or last.kind != END:
            return False
        last.lingers = last.working = False
        return True

    def discard(self, call: int) -> None:
        """Drop a cancelled call's large payloads, whether partly sent or partly received."""
        self._backlog.pop(call, None)
        self._parts.pop(call, None)

    def deliver(self, batch: bytes) -> None:
        """Pass each frame of a received batch to `receiver`, joining the payloads that came in parts."""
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
        """Take the next batch to send, or b"" if there is none.

        In that case the next `send` calls `on_more`, once, before it has queued its frame.
        """
        if self._full:
            return self._full.popleft()
        self._room = BATCH_BYTES
        if self._backlog:
            self._take_from_backlog()
        if not self._work:
            self._on_more = on_more
            return b""
        return self._seal()

    def _seal(self) -> bytes:
        batch, self._batch, self._work = self._batch, Batch(), 0
        self._add_frame, self._last = self._batch.frames.add, None
        return batch.SerializeToString()

    async def run(self, read: Read, write: Write) -> None:
        """Carry frames until the stream ends. Depending on `read`, this then returns or raises."""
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
        room, most_work = BATCH_BYTES, self._work + _BATCH_WORK
        while self._backlog and room > 0 and self._work < most_work:
            call, queue = self._backlog.popitem(last=False)
            payload, frame = queue.popleft()
            if len(payload) > BATCH_BYTES:
                payload = memoryview(payload)
                queue.appendleft((payload[BATCH_BYTES:], frame))
                payload, frame = payload[:BATCH_BYTES], Frame(call=call, kind=PART)
            self._batch.frames.append(frame)
            self._batch.frames[-1].payload = bytes(payload)
            room -= len(payload)
            self._work += 1
            if queue:
                self._backlog[call] = queue
