"""Either end of a link's one gRPC stream, spoken with h2 on the event loop itself.

grpcio passes each message through three threads, which takes longer than all the rest of a small call.
The wire is the same, so a worker whose environment has no h2 dials the same front with grpcio.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import cast

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ConnectionTerminated, DataReceived, RequestReceived, StreamEnded, StreamReset
from h2.settings import SettingCodes

from app_protos.link import FRAME_SIZE, METHOD, TOKEN_HEADER, Link

_STREAM = 1  # a client's first, and here its only one
_WINDOW = 1 << 30  # the link has credit of its own, for each call
_PREFIX = 5  # before each gRPC message: a flag for compression, and its length
_GRPC = ("content-type", "application/grpc")
_LARGE = 64 << 10


@functools.cache
def _keep_freed_memory() -> None:
    """Or most of a large payload's time goes on page faults. Once glibc has seen a block freed, it keeps
    up to twice that size for reuse, rather than give it back to the kernel each time."""
    bytes(8 << 20)


class Stream(asyncio.Protocol):
    """`closed` gets the exception that ended it, if one did."""

    def __init__(self, dials: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()
        self._h2 = H2Connection(H2Configuration(client_side=dials))
        self._link: Link | None = None
        self._unread = bytearray()
        self._unacknowledged = 0
        self._unsent = memoryview(b"")
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW, SettingCodes.MAX_FRAME_SIZE: FRAME_SIZE}
        )
        self._h2.increment_flow_control_window(_WINDOW)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(error)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._flush_soon()

    def data_received(self, data: bytes) -> None:
        if len(data) > _LARGE:
            _keep_freed_memory()
        for event in self._h2.receive_data(data):
            if isinstance(event, DataReceived) and self._link:
                self._unread += event.data
                self._unacknowledged += event.flow_controlled_length
            elif isinstance(event, RequestReceived):
                self._requested(event)
            elif isinstance(event, StreamEnded | StreamReset | ConnectionTerminated):
                self._transport.abort()
        if self._unacknowledged > FRAME_SIZE:
            self._h2.acknowledge_received_data(self._unacknowledged, _STREAM)
            self._unacknowledged = 0
        self._write()
        if self._link:
            self._deliver(self._link)
        if self._unsent:  # the window may have opened
            self._flush()

    def _requested(self, request: RequestReceived) -> None:
        raise NotImplementedError

    def _carry(self, link: Link, headers: list[tuple[str, str]]) -> None:
        self._link, link.flush = link, self._flush
        self._h2.send_headers(_STREAM, headers)
        self._write()
        self._flush()

    def _deliver(self, link: Link) -> None:
        unread = self._unread
        while len(unread) >= (end := _PREFIX + int.from_bytes(unread[1:_PREFIX])):
            message = bytes(memoryview(unread)[_PREFIX:end])
            del unread[:end]
            link.deliver(message)

    def _flush_soon(self) -> None:
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        while self._link and not self._paused and not self._transport.is_closing():
            if not self._unsent:
                if not (batch := self._link.take(self._flush_soon)):
                    return
                if len(batch) > _LARGE:
                    _keep_freed_memory()
                self._unsent = memoryview(len(batch).to_bytes(_PREFIX) + batch)
            room = min(self._h2.local_flow_control_window(_STREAM), self._h2.max_outbound_frame_size)
            if room <= 0:
                return
            self._h2.send_data(_STREAM, self._unsent[:room])
            self._unsent = self._unsent[room:] or memoryview(b"")  # an empty slice would keep the batch
            self._write()

    def _write(self) -> None:
        if (data := self._h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)


class Dialling(Stream):
    """The worker's end."""

    def __init__(self, link: Link, token: str) -> None:
        super().__init__(dials=True)
        self._mine, self._token = link, token

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        request = [(":method", "POST"), (":scheme", "http"), (":authority", "front"), (":path", METHOD)]
        self._carry(self._mine, [*request, _GRPC, ("te", "trailers"), (TOKEN_HEADER, self._token)])


class Answering(Stream):
    """The front's end. `attach` gives the link that a token stands for, or None to hang up."""

    def __init__(self, attach: Callable[[str, Stream], Link | None]) -> None:
        super().__init__(dials=False)
        self._attach = attach

    def _requested(self, request: RequestReceived) -> None:
        token = dict(request.headers).get(TOKEN_HEADER.encode(), b"").decode("latin-1")
        if request.stream_id == _STREAM and (link := self._attach(token, self)):
            self._carry(link, [(":status", "200"), _GRPC])
        else:
            self._transport.abort()
