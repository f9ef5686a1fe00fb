"""One end of a link: many calls' frames, batched onto one gRPC stream.

A gRPC message costs far more than a frame. So the carrier (the code that reads and writes the stream) takes
all the frames that have gathered since its last write, with no timer. A lone call goes at once, and a busy
link sends large batches. Large payloads go beside the stream, through a ring of shared memory each way.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from io import BytesIO
from typing import Any

from app_protos.link_pb2 import END, OPEN, PART, Batch, Frame, Kind
from app_protos.transport.link_ring import Ring

# What a DATA frame costs in credit beyond its payload, so that empty items are bounded too.
FRAME_COST = 64

# Payload bytes in one batch, and in one part of a larger payload. Parts take turns with other calls.
BATCH_BYTES = 256 << 10
# A payload of this size or more goes through the ring. A smaller one is quicker to copy.
_LARGE = 32 << 10
_RING_DISCOUNT = 4  # bytes in the ring take so many times less of a batch's room, as they do of the loop
# The most work in one batch: 24 calls opened or answered, or 240 other frames. Without a limit, each end
# would idle while the other worked, and one batch could hold the front's loop for a long time.
_BATCH_WORK = 240
_CALL_WORK = 10
_WHOLE_CALL = (OPEN, END)

Payload = bytes | memoryview  # a view must be of bytes that will not change
Receiver = Callable[[Frame, bytes], None]


@functools.cache
def _keep_freed_memory() -> None:
    """Make glibc keep freed blocks, since large payloads otherwise spend most of their time on page faults.

    Once it has seen a block freed, it keeps up to twice that size for reuse.
    """
    bytes(8 << 20)


class Link:
    """Frames of one call arrive in order. Sending never waits: credit bounds what is queued."""

    _outgoing: Ring
    _incoming: Ring

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self.flush: Callable[[], None] = lambda: None  # the carrier sets this, to write what is queued
        self._batch = Batch()
        self._add_frame = self._batch.frames.add
        self._work = 0
        self._last: Frame | None = None  # the last frame of `_batch`
        self._full: deque[bytes] = deque()  # serialized batches, which are sent before `_batch`
        self._room = BATCH_BYTES
        # By call: the frames whose payloads did not fit in a batch, and the frames queued behind those.
        self._backlog: OrderedDict[int, deque[tuple[Payload, Frame]]] = OrderedDict()
        self._parts: defaultdict[int, BytesIO] = defaultdict(BytesIO)  # `getvalue` makes no copy
        self._on_more: Callable[[], object] | None = None

    def use_rings(self, outgoing: Ring, incoming: Ring) -> None:
        """Call this before the first call. Frames of no call never use the rings, so they may come sooner."""
        self._outgoing, self._incoming = outgoing, incoming

    def send(self, call: int, kind: Kind, payload: Payload = b"", **fields: Any) -> Frame:
        """Queue a frame. Its other fields may be set until the caller next sends or awaits."""
        size = len(payload)
        by_ring = size >= _LARGE and call != 0
        weight = size // _RING_DISCOUNT if by_ring else size
        if self._work >= _BATCH_WORK or (self._room < weight and size <= BATCH_BYTES and self._work):
            self._full.append(self._seal())
            self.flush()
        if self._on_more:
            self._wake_carrier()
        if weight > self._room or call in self._backlog or (by_ring and not self._add_whole(call, payload)):
            frame = Frame(**fields)
            self._backlog.setdefault(call, deque()).append((payload, frame))
        else:
            self._room -= weight
            self._work += _CALL_WORK if kind in _WHOLE_CALL else 1
            frame = self._last = self._add_frame(**fields)
            if not by_ring:
                frame.payload = payload if type(payload) is bytes else bytes(payload)
        frame.call = call
        frame.kind = kind
        return frame

    def _add_whole(self, call: int, payload: Payload) -> bool:
        """Put a payload in the ring now, unless it needs several parts, or others wait for room there."""
        return len(payload) <= BATCH_BYTES and not self._backlog and self._add_part(call, payload)

    def _add_part(self, call: int, piece: Payload) -> bool:
        """Add a piece of the payload of the call's next frame. Returns False if the ring has no room yet."""
        _keep_freed_memory()
        if (at := self._outgoing.put(piece)) is not None:
            self._add_frame(call=call, kind=PART, slot=at, size=len(piece))
        return at is not None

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

    def deliver(self, serialized: bytes) -> None:
        """Pass each frame of a received batch to `receiver`, joining the payloads that came in parts."""
        parts, batch = self._parts, Batch.FromString(serialized)
        if batch.freed:
            self._outgoing.free(batch.freed)
            if self._backlog:
                self._wake_carrier()
        for frame in batch.frames:
            if frame.kind == PART:
                self._receive_part(frame)
            elif parts and frame.call in parts:
                parts[frame.call].write(frame.payload)
                self.receiver(frame, parts.pop(frame.call).getvalue())
            else:
                self.receiver(frame, frame.payload)

    def _receive_part(self, frame: Frame) -> None:
        _keep_freed_memory()
        self._incoming.copy_out(frame.slot, frame.size, self._parts[frame.call])
        self._batch.freed += 1
        self._work += 1
        self._wake_carrier()

    def _wake_carrier(self) -> None:
        if self._on_more:
            self._on_more()
            self._on_more = None

    def take(self, on_more: Callable[[], object]) -> bytes:
        """Take the next batch to send, or b"" if there is none.

        In that case `on_more` is called once, when there is about to be more.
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

    def _take_from_backlog(self) -> None:
        room, most_work = BATCH_BYTES, self._work + _BATCH_WORK
        while self._backlog and room > 0 and self._work < most_work:
            call, queue = next(iter(self._backlog.items()))
            payload, frame = queue[0]
            if len(payload) < _LARGE or not call:
                frame.payload, rest = bytes(payload), None
                room -= len(payload)
            else:
                piece, rest = memoryview(payload)[:BATCH_BYTES], memoryview(payload)[BATCH_BYTES:]
                if not self._add_part(call, piece):
                    return
                room -= len(piece) // _RING_DISCOUNT
            self._work += 1
            if rest:
                queue[0] = rest, frame
            else:
                self._batch.frames.append(queue.popleft()[1])
            if queue:
                self._backlog.move_to_end(call)
            else:
                del self._backlog[call]
