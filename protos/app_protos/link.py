"""One end of a link: many calls' frames, batched onto one gRPC stream.

A gRPC message costs about as much as a dozen frames. So one writer sends whatever has gathered
since its last write, with no timer: a lone call goes at once, and a busy link batches itself.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from typing import Any

from app_protos.link_pb2 import PART, Batch, Frame, Kind

METHOD = "/app_supervisor.link.Link/Attach"
TOKEN_HEADER = "worker-token"
GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # Its probes are pings, which a peer that is stopped or starved of CPU would fail to answer.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]

# What a DATA frame costs in credit beyond its payload, so that empty items are bounded too.
FRAME_COST = 64

# Payload bytes in one batch. A larger payload goes in parts, which take turns with other calls.
_BATCH_BYTES = 1 << 20

Read = Callable[[], Awaitable[Any]]
Write = Callable[[bytes], Awaitable[Any]]
Receiver = Callable[[Frame, bytes], None]


class Link:
    """Frames of one call arrive in order. Sending never waits: credit bounds what is queued."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._batch = Batch()
        self._room = _BATCH_BYTES
        self._backlog: OrderedDict[int, deque[tuple[memoryview, Frame]]] = OrderedDict()
        self._parts: dict[int, list[bytes]] = {}
        self._idle: asyncio.Future[None] | None = None

    def frame(self, call: int, kind: Kind, payload: bytes = b"") -> Frame:
        """Queue a frame. Its other fields may be set until the caller next awaits."""
        if self._idle is not None:
            if not self._idle.done():
                self._idle.set_result(None)
            self._idle = None
        if len(payload) > self._room or call in self._backlog:
            frame = Frame()
            self._backlog.setdefault(call, deque()).append((memoryview(payload), frame))
        else:
            self._room -= len(payload)
            frame = self._batch.frames.add()
            frame.payload = payload
        frame.call = call
        frame.kind = kind
        return frame

    def send(self, call: int, kind: Kind, payload: bytes = b"", **fields: Any) -> None:
        frame = self.frame(call, kind, payload)
        if fields:
            frame.MergeFrom(Frame(**fields))

    def discard(self, call: int) -> None:
        """Forget a cancelled call's large payloads, both ways."""
        self._backlog.pop(call, None)
        self._parts.pop(call, None)

    async def run(self, read: Read, write: Write) -> None:
        """Carry frames until the stream ends, which may show as any exception, or as none."""
        writer = asyncio.create_task(self._write(write), name="link writer")
        try:
            while isinstance(data := await read(), bytes):
                self._deliver(data)
        finally:
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    def _deliver(self, data: bytes) -> None:
        parts = self._parts
        for frame in Batch.FromString(data).frames:
            if frame.kind == PART:
                parts.setdefault(frame.call, []).append(frame.payload)
            elif parts and frame.call in parts:
                self.receiver(frame, b"".join([*parts.pop(frame.call), frame.payload]))
            else:
                self.receiver(frame, frame.payload)

    async def _write(self, write: Write) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if self._backlog:
                self._take_from_backlog()
            if self._batch.frames:
                batch, self._batch, self._room = self._batch, Batch(), _BATCH_BYTES
                await write(batch.SerializeToString())
            else:
                self._idle = loop.create_future()
                await self._idle

    def _take_from_backlog(self) -> None:
        room = _BATCH_BYTES
        while self._backlog and room > 0:
            call, queue = self._backlog.popitem(last=False)
            payload, frame = queue.popleft()
            if len(payload) > _BATCH_BYTES:
                queue.appendleft((payload[_BATCH_BYTES:], frame))
                payload, frame = payload[:_BATCH_BYTES], Frame(call=call, kind=PART)
            self._batch.frames.append(frame)
            self._batch.frames[-1].payload = bytes(payload)
            room -= len(payload) + FRAME_COST
            if queue:
                self._backlog[call] = queue
