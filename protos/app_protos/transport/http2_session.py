"""HTTP/2, for the link and the doors. This is the only module that uses ngh2, a binding of libnghttp2."""

import contextlib
from collections.abc import Sequence
from typing import Any

import ngh2
from ngh2 import DataReceived, ErrorCode, RequestReceived, Setting, StreamClosed

__all__ = [
    "GRPC_PREFIX",
    "INITIAL_WINDOW",
    "LARGEST_WINDOW",
    "ErrorCode",
    "Fields",
    "Session",
    "grpc_message",
]

Fields = Sequence[tuple[bytes, bytes]]

INITIAL_WINDOW = 65_535  # what a peer may send on a stream before it has heard from us
GRPC_PREFIX = 5  # bytes before each gRPC message: a flag for compression, and its length

LARGEST_WINDOW = (1 << 31) - 1
# ngh2 parses all the frames that it is given before it reports the first. So a stream, or the whole session,
# may have ended by the time that we send on it. These errors are safe to ignore, because `on_stream_closed`
# or `on_closed` is about to be called.
_ALREADY_CLOSED = (ngh2.StreamProtocolError, ngh2.ConnectionStateError)
_TAKES_TURNS = ngh2.Priority(3, True)


def grpc_message(message: bytes) -> bytes:
    return len(message).to_bytes(GRPC_PREFIX) + message


class Session:
    """One end of a connection. It does no I/O: pass bytes in with `receive`, and take them from `output`.

    Both of those call the `on_` methods, which a subclass overrides. The sending methods only queue data.
    """

    def __init__(self, *, dials: bool = False, max_streams: int = 1, max_head: int = 65_536) -> None:
        """With `max_streams` above one, a stream's sender is held back until `acknowledge` is called."""
        shared = max_streams > 1
        configuration = ngh2.Configuration(
            auto_window_update=not shared,
            max_inbound_header_list_size=max_head,
            max_send_header_block_length=max_head,
            # The defaults would close the connection of a client that cancels a few thousand calls.
            stream_reset_rate_limit=(1_000_000, 100_000),
            glitch_rate_limit=(100_000, 10_000),
        )
        self._h2 = ngh2.Connection(ngh2.Role.CLIENT if dials else ngh2.Role.SERVER, configuration)
        self._h2.initiate_connection(
            {
                Setting.MAX_CONCURRENT_STREAMS: max_streams,
                Setting.INITIAL_WINDOW_SIZE: INITIAL_WINDOW if shared else LARGEST_WINDOW // 2,
                Setting.NO_RFC7540_PRIORITIES: 1,  # which `interleave` needs
            }
        )
        # Apply flow control to streams only, so that a stream that waits can't stop the others.
        self._h2.set_local_window_size(LARGEST_WINDOW)

    def on_request(self, stream: int, fields: Fields, ended: bool) -> None:
        """The peer has opened a stream."""

    def on_data(self, stream: int, data: bytes, ended: bool) -> None:
        """A piece of the peer's body, which may be empty. Trailers come as an empty last piece."""

    def on_stream_closed(self, stream: int) -> None:
        """Both sides have ended the stream, or one has reset it."""

    def on_pong(self) -> None:
        """The peer has read all that was sent before `ping`."""

    def on_closed(self) -> None:
        """The session is over, perhaps for a protocol error. Write what `output` gives, and hang up."""

    def receive(self, data: bytes | memoryview) -> None:
        try:
            self._h2.receive_data(data)
        except ngh2.NGH2Error:
            self.on_closed()
        else:
            self._dispatch(self._h2.events())

    def output(self, limit: int) -> bytes:
        """Take up to `limit` bytes to write. Fewer means that nothing else can be sent now."""
        try:
            data = self._h2.data_to_send(limit)
        except ngh2.NGH2Error:
            self.on_closed()
            return b""
        if events := self._h2.events():
            self._dispatch(events)
        return data

    def _dispatch(self, events: list[Any]) -> None:
        for event in events:
            kind = type(event)
            if kind is DataReceived:
                self.on_data(event.stream_id, event.data, event.end_stream)
            elif kind is RequestReceived:
                self.on_request(event.stream_id, event.headers, event.end_stream)
            elif kind is StreamClosed:
                self.on_stream_closed(event.stream_id)
            elif kind is ngh2.TrailersReceived:
                self.on_data(event.stream_id, b"", True)
            elif kind is ngh2.PingAcknowledged:
                self.on_pong()
            elif kind is ngh2.ConnectionClosed:
                self.on_closed()

    # Sending. The methods on every call's path use `try`, since `contextlib.suppress` costs more than the
    # send itself.

    def send_request(self, fields: Fields) -> int:
        return self._h2.send_request(fields)

    def send_continue(self, stream: int) -> None:
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.send_informational_response(stream, [(b":status", b"100")])

    def send(
        self, stream: int, head: Fields | None, data: bytes, end: bool = False, trailers: Fields | None = None
    ) -> None:
        """Queue any of a response's head, a piece of its body, and its end. `trailers` need `end`."""
        h2 = self._h2
        try:
            if head:
                if end and not data and not trailers:
                    h2.send_response(stream, head, end_stream=True)
                    return
                h2.send_response(stream, head)
            h2.send_data(stream, data, end_stream=end and not trailers)
            if trailers:
                h2.send_trailers(stream, trailers)
        except _ALREADY_CLOSED:
            return

    def unsent(self, stream: int) -> int:
        """How many bytes of the stream's body still wait for the peer's window, or for `output`."""
        return self._h2.queued_body_size(stream)

    def has_window(self, stream: int) -> bool:
        """Whether the peer would take more of this stream now."""
        try:
            return self._h2.stream_remote_window_size(stream) > 0
        except _ALREADY_CLOSED:
            return False

    def interleave(self, stream: int) -> None:
        """Have a long body share the connection. By default, the oldest stream goes first until it ends."""
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.set_stream_priority(stream, _TAKES_TURNS, ignore_client_signal=True)

    def acknowledge(self, stream: int, size: int) -> None:
        """Let the peer send `size` more bytes. Call this for all data received, even on a closed stream."""
        try:
            self._h2.acknowledge_received_data(size, stream)
        except _ALREADY_CLOSED:
            return

    def widen(self, stream: int, window: int) -> None:
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.set_local_window_size(window, stream_id=stream)

    def reset(self, stream: int, code: ErrorCode) -> None:
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.reset_stream(stream, code)

    def announce_shutdown(self) -> None:
        """Send the first GOAWAY, which still admits the streams that are on their way."""
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.send_shutdown_notice()

    def ping(self) -> None:
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.ping()

    def refuse_new_streams(self) -> None:
        """Send the final GOAWAY. The session closes once its open streams have closed."""
        with contextlib.suppress(*_ALREADY_CLOSED):
            self._h2.send_goaway()
