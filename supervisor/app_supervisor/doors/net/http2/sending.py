"""An HTTP/2 stream, and the sender that writes the output of all of a connection's streams."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from time import monotonic

from app_protos.transport import turns
from app_protos.transport.http2_session import INITIAL_WINDOW, ErrorCode, Fields, Session
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.exchange import Exchange
from app_supervisor.doors.net.wire.writer import WRITE_SIZE

STREAM_COST = 1024
_FRAME_SIZE = 16 << 10
_RESET_STEP = 1024
_MOST_QUEUED_FOR_RESETS = 2 << 20


class Http2Stage(IntEnum):
    """How far a connection is towards its end. It may skip stages, but never goes back."""

    OPEN = auto()
    WARNING = auto()  # a GOAWAY that still allows new streams is queued
    WARNED = auto()  # it has left, with a ping behind it, whose answer shows that the client has read it
    SEALED = auto()  # new streams are refused
    INPUT_ENDED = auto()  # the client has half-closed, or gone
    OVER = auto()  # the session has ended, and the connection closes once its output is written


@dataclass(slots=True, eq=False, repr=False)
class Http2Stream(Exchange):
    """One HTTP/2 stream. `cost` is its share of the connection's allowance, until an app's caps cover it."""

    session: "Http2Sender" = field(init=False)
    number: int = field(init=False)
    fields: Fields = field(init=False)
    version: str = "2"
    window: int = INITIAL_WINDOW
    cost: int = 0
    on_drain: Callable[[], None] | None = None
    _head: Fields | None = None
    _interleaved: bool = False
    _queued: int = 0  # total bytes given to the session
    _sent: int = 0  # how many of those had left it at the last look
    _sent_at: float = 0.0
    _has_pinged: bool = False

    def read_head(self) -> None:
        """Fill in the request from `fields`."""
        raise NotImplementedError

    def charge(self, cost: int) -> None:
        self.session.allowance -= cost - self.cost
        self.cost = cost

    def admitted(self) -> None:
        self.pending = False
        if self.cost:
            self.charge(0)

    def end_at_drain(self, end: Callable[[], None]) -> None:
        """Call `end` after a drain's GOAWAY. This is for endless streams that are no app's call."""
        self.pending, self.on_drain = False, end
        if self.session.stage is not Http2Stage.OPEN:
            end()

    def widen(self, window: int) -> None:
        if window > self.window and not self.complete:
            self.window = window
            self.session.widen(self.number, window)
            self.session.flush_soon()

    def cut(self, code: ErrorCode = ErrorCode.INTERNAL_ERROR) -> None:
        if self.closed:
            return
        if self.session.reset_now(self.number, code):
            self.finish()
        else:  # the output is freed only once the reset is sent, so it counts against the app until then
            self.ended = True
            self.check_output()

    def evict(self) -> None:
        self.cut(ErrorCode.CANCEL)
        if not self.closed:
            self.connection.abort(reset=True)
            self.finish()

    def on_answered_early(self) -> None:
        """Tell the client to stop sending its request, since the whole response has been sent."""
        self.session.reset(self.number, ErrorCode.NO_ERROR)
        self.session.flush_soon()

    def _send(self, data: bytes, end: bool, trailers: Fields | None = None) -> None:
        if self.closed or self.ended:
            return
        session, head, self._head, self.ended = self.session, self._head, None, end
        if not self._interleaved and (not end or len(data) > _FRAME_SIZE):
            self._interleaved = True
            session.interleave(self.number)
        session.send(self.number, head, data, end, trailers)
        self._queued += len(data)
        session.written.append(self)
        session.flush_soon()

    def _acknowledge(self, size: int) -> None:
        self.session.acknowledge(self.number, size)
        if not self.complete:
            self.session.flush_soon()

    def _send_continue(self) -> None:
        self.session.send_continue(self.number)
        self.session.flush_soon()

    def _is_backed_up(self) -> bool:
        return self.ended or self.session.unsent(self.number) > 0

    def _on_caught_up(self) -> None:
        """Only a ping tells a quiet stream's client from one that has stopped."""
        self._has_pinged = False
        if self.call:
            self._watch, self._is_quiet = self.connection.loop.call_later(self.patience, self._ping), True

    def _ping(self) -> None:
        self._has_pinged = True
        self.session.ping_unless_answered_within(self.patience)
        self.check_output()

    def _is_owed_output(self) -> bool:
        return (self._has_pinged and bool(self.session.pings)) or Exchange._is_owed_output(self)

    def _took_at(self) -> float:
        unsent = self.session.unsent(self.number)
        if not unsent or self.session.has_window(self.number):  # it may be waiting behind other streams
            return self.connection.took_at()
        if self._queued - unsent != self._sent:
            self._sent, self._sent_at = self._queued - unsent, monotonic()
        return self._sent_at


class Http2Sender(Session, ProtocolDriver):
    """The half of `Http2` that its streams use."""

    def __init__(self, connection: Connection) -> None:
        # A head past `max_head` ends the whole connection, so it is set above HEAD_BYTES, which fails only
        # the one stream.
        Session.__init__(self, max_streams=limits.STREAMS, max_head=2 * limits.HEAD_BYTES)
        ProtocolDriver.__init__(self, connection)
        self.allowance = limits.STREAM_ALLOWANCE_BYTES
        self.written: list[Http2Stream] = []  # since the last flush
        self.stage = Http2Stage.OPEN
        self.pings: deque[int] = deque()  # for each unanswered ping, the bytes written before it
        self._answered_at = 0.0  # when a ping was last answered
        self._streams: dict[int, Http2Stream] = {}
        self._backed_up: set[Http2Stream] = set()
        self._will_flush = False

    def _advance_ending(self) -> None:
        """Called when all output has left, in any stage but OPEN."""
        raise NotImplementedError

    def flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self.connection.loop.call_soon(self._flush)

    def reset_now(self, stream: int, code: ErrorCode) -> bool:
        """Reset a stream, and return whether its output is as good as freed.

        The session frees that as it sends the reset. So if the connection is blocked, this takes the reset
        from the session, with the rest of any frame that is ahead of it.
        """
        self.reset(stream, code)
        self.flush_soon()
        connection = self.connection
        if not connection.blocked:
            return True
        taken = bytearray()
        if connection.queued < _MOST_QUEUED_FOR_RESETS:
            while stream in self._streams and (piece := self.output(_RESET_STEP)):
                taken += piece
            connection.write(bytes(taken))
        return stream not in self._streams

    def ping_unless_answered_within(self, seconds: float) -> None:
        if not self.pings and monotonic() > self._answered_at + seconds:
            self._send_ping()

    def _send_ping(self) -> None:
        self.pings.append(self.connection.written)
        self.ping()
        self.flush_soon()

    def _flush(self) -> None:
        """Write pending output. The first write takes no turn, since the work that made it already did."""
        if self._write_some():
            turns.later(self._write_some, self.connection.group)

    def _write_some(self) -> bool:
        connection = self.connection
        if connection.closing:
            return False
        has_all_left = False
        if not connection.blocked:
            data = self.output(WRITE_SIZE)
            if data:
                connection.write(data)
            has_all_left = len(data) < WRITE_SIZE
        self._will_flush = not has_all_left and not connection.blocked
        self._check_streams(has_all_left)
        if has_all_left and self.stage is not Http2Stage.OPEN:
            self._advance_ending()
        return not has_all_left and not connection.blocked

    def _check_streams(self, has_all_left: bool) -> None:
        written, self.written = self.written, []
        for stream in written:
            if not stream.closed:
                if stream.ended:  # its call has ended, so max_calls no longer bounds it
                    stream.charge(max(stream.cost, STREAM_COST))
                stream.check_output()
                if not (stream.ended and stream.complete):  # otherwise `on_stream_closed` follows
                    self._backed_up.add(stream)
        for stream in (
            [one for one in self._backed_up if not self.unsent(one.number)] if self._backed_up else ()
        ):
            if not stream.ended:
                self._backed_up.remove(stream)
                stream.check_output()
            elif has_all_left and not stream.complete:
                self._backed_up.remove(stream)
                stream.on_answered_early()
