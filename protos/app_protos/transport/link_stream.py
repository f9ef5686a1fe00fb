"""Either end of a link's one gRPC stream, spoken with ngh2 on the event loop itself.

grpcio passes each message through three threads, which takes longer than all the rest of a small call.
"""

import asyncio
import socket
from collections import deque
from typing import cast

from app_protos.transport import turns
from app_protos.transport.http2_session import GRPC_PREFIX, Fields, Session, grpc_message
from app_protos.transport.link import Link

_STREAM = 1  # the id of a client's first stream, which is a link's only one
_GRPC = (b"content-type", b"application/grpc")
_REQUEST = [
    *((b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"front")),
    *((b":path", b"/app_supervisor.link.Link/Attach"), (b"te", b"trailers"), _GRPC),
]
_WRITE_SIZE = 1 << 20


class LinkStream(Session, asyncio.Protocol):
    """Carries a link over one connection.

    Once the connection has ended and every batch has been delivered, the future `closed` resolves to the
    exception that ended it, or to None.
    """

    def __init__(self, link: Link, dials: bool) -> None:
        super().__init__(dials=dials)
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()
        self._link = link
        # The state of the parser. `_pieces` are of a batch if `_in_batch`, and otherwise of the prefix that
        # gives a batch's length. `_missing` more bytes will complete it.
        self._in_batch = False
        self._pieces: list[bytes] = []
        self._missing = GRPC_PREFIX
        self._batches: deque[bytes] = deque()
        self._paused = False
        self._stalled = False  # the last batch waits for the peer's window

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # A large buffer lets a large batch go in one write, which wakes its reader only once.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _WRITE_SIZE)

    def connection_lost(self, error: Exception | None) -> None:
        try:
            while self._deliver_one():
                pass
        finally:
            self.closed.set_result(error)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush_soon()

    def data_received(self, data: bytes) -> None:
        was_idle = not self._batches
        self.receive(data)
        self._write()
        if self._stalled:
            self._flush()
        if was_idle and self._batches:
            self._deliver()

    def on_data(self, stream: int, data: bytes, ended: bool) -> None:
        is_at_start = not (self._pieces or self._in_batch)
        if is_at_start and len(data) == GRPC_PREFIX + int.from_bytes(data[:GRPC_PREFIX]):
            self._batches.append(data[GRPC_PREFIX:])  # the usual case: exactly one whole message
            data = b""
        while len(data) >= self._missing:
            self._pieces.append(data[: self._missing])
            whole, data = b"".join(self._pieces), data[self._missing :]
            self._pieces.clear()
            self._in_batch = not self._in_batch
            if self._in_batch:
                self._missing = int.from_bytes(whole[1:])
            else:
                self._batches.append(whole)
                self._missing = GRPC_PREFIX
        if data:
            self._pieces.append(data)
            self._missing -= len(data)
        if ended:
            self._transport.abort()

    def on_stream_closed(self, stream: int) -> None:
        self._transport.abort()

    def on_closed(self) -> None:
        self._transport.abort()

    def _deliver(self) -> None:
        while self._deliver_one():
            pass

    def _deliver_one(self) -> bool:
        """Deliver the oldest received batch, and return whether more are waiting."""
        if self._batches:
            try:
                self._link.deliver(self._batches.popleft())
            except Exception:
                self._transport.abort()  # a frame is lost, so the two ends no longer agree
                raise
            return bool(self._batches)
        return False

    def _start_carrying(self) -> None:
        self._link.flush = self._flush
        self._write()
        self._flush()

    def _flush_soon(self) -> None:
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        while not self._paused and not self._transport.is_closing():
            if not self._stalled:
                if not (batch := self._link.take(self._flush_soon)):
                    return
                self.send(_STREAM, None, grpc_message(batch))
            self._write()
            self._stalled = self.unsent(_STREAM) > 0
            if self._stalled:
                return

    def _write(self) -> None:
        while (data := self.output(_WRITE_SIZE)) and not self._transport.is_closing():
            self._transport.write(data)
            if len(data) < _WRITE_SIZE:
                return


class Dialling(LinkStream):
    """The worker's end."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, dials=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.send_request(_REQUEST)
        self._start_carrying()


class Answering(LinkStream):
    """The front's end. The future `attached` resolves once the worker has opened the stream."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, dials=False)
        self.attached: asyncio.Future[None] = self._loop.create_future()

    def on_request(self, stream: int, fields: Fields, ended: bool) -> None:
        self.send(_STREAM, [(b":status", b"200"), _GRPC], b"")
        self._start_carrying()
        self.attached.set_result(None)

    def _deliver(self) -> None:
        turns.take(self._deliver_one, self)
