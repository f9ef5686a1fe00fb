"""HTTP/2 for callers: many streams on one connection, none of which can hold back another."""

import asyncio
import functools
import random
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from app_protos.formats.headers import Headers
from app_protos.transport import turns
from app_protos.transport.http2_session import INITIAL_WINDOW, LARGEST_WINDOW, ErrorCode, Fields, Session
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.connection import WRITE_SIZE, Connection, ProtocolDriver
from app_supervisor.doors.net.exchange import Exchange, Serve, date

_STREAM_COST = 1024
_FIELD_COST = 64
_FRAME_SIZE = 16 << 10
_LOOK_AHEAD = 16 << 10
_MOST_SENT_UNREAD = 64 << 10
_STREAMS_A_STEP = 16
_RESET_STEP = 1024
_MOST_QUEUED_FOR_RESETS = 2 << 20
# A client may write a stream's head just behind its answer to our ping.
_STRAGGLER_SECONDS = 0.02
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
_FIELD_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")


@functools.lru_cache(512)
def _is_copied(name: bytes) -> bool:
    """Whether to pass on an app's header. HTTP/2 clients reject a reply for names that HTTP/1.1 tolerates."""
    return name not in _HOP_BY_HOP and name != b"content-length" and bool(_FIELD_NAME.fullmatch(name))


@dataclass(slots=True, eq=False, repr=False)
class Stream(Exchange):
    """One HTTP/2 stream. `cost` is its share of the connection's allowance, until an app's caps cover it."""

    session: "Http2" = field(init=False)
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
        if self.session.warned:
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


@dataclass(slots=True, eq=False, repr=False)
class HttpStream(Stream):
    """A stream of the HTTP door, with its head as HTTP/1.1 would have it."""

    _has_body: bool = True

    def read_head(self) -> None:
        given = dict(fields := self.fields)
        self.method, self.target = given[b":method"], given.get(b":path", b"")
        self.headers = [(b"host", given.get(b":authority") or given.get(b"host", b""))]
        self.headers += [
            pair for pair in fields if pair[0][:1] != b":" and pair[0] not in (b"host", b"cookie")
        ]
        if b"cookie" in given:  # HTTP/2 splits them, and apps read only one
            self.headers.append((b"cookie", b"; ".join(value for name, value in fields if name == b"cookie")))

    def start(self, status: int, headers: Headers) -> None:
        self.started = True
        self._has_body = self.method != b"HEAD" and status not in (204, 304)
        self._head = head = [(b":status", b"%d" % status)]
        head += [(name, value.strip(b" \t")) for name, value in headers if _is_copied(name)]
        given = dict(headers)
        # HTTP/2 clients reject a length that is repeated, that is no number, or that is of no body.
        if (length := given.get(b"content-length", b"").strip()).isdigit() and status not in (204, 304):
            head.append((b"content-length", length))
        if b"date" not in given:
            head.append((b"date", date()))
        if status < 200:
            self.cut()

    def write(self, data: bytes) -> None:
        self._send(data if self._has_body else b"", False)

    def end(self, data: bytes = b"") -> None:
        if not self.complete:  # some releases of curl go on sending, and read no more window updates
            self.discard_body()
            self.widen(LARGEST_WINDOW)
        self._send(data if self._has_body else b"", True)

    def on_answered_early(self) -> None:
        """Discard the body for a while before resetting: some releases of curl lose a response otherwise."""
        self.finish()
        self.connection.loop.call_later(limits.CLOSING_SECONDS, self._reset_if_open)

    def _reset_if_open(self) -> None:
        if not self.complete:
            Stream.on_answered_early(self)


class Http2(Session, ProtocolDriver):
    # Headers can be a thousand times larger than their compressed form, so slices are kept smaller.
    largest_slice = 32 << 10

    def __init__(
        self, connection: Connection, kind: type[Stream], serve: Serve, max_age: float | None = None
    ) -> None:
        # A head past `max_head` ends the whole connection, so it is set above HEAD_BYTES, which fails only
        # the one stream.
        Session.__init__(self, max_streams=limits.STREAMS, max_head=2 * limits.HEAD_BYTES)
        ProtocolDriver.__init__(self, connection)
        self.allowance = limits.STREAM_ALLOWANCE_BYTES
        self.written: list[Stream] = []  # since the last flush
        self._kind = kind
        self._serve = serve
        self._streams: dict[int, Stream] = {}
        self._new: deque[Stream] = deque()  # not yet given to the door
        self._looked_ahead = 0
        self._is_opening = False  # `_new` has streams that wait for a later turn
        self._sent_unread = 0  # bytes, bodies apart, that have come since the connection was blocked
        self._backed_up: set[Stream] = set()
        self._will_flush = False
        self._is_over = False
        self._has_eof = False
        self.pings: deque[int] = deque()  # for each unanswered ping, the bytes written before it
        self._answered_at = 0.0  # when a ping was last answered
        self.warned = False
        self._owes_ping = False
        self._sealed = False
        self._timer: asyncio.TimerHandle | None = None
        if max_age:  # spread out, so that clients which came together don't all leave together
            self._timer = connection.loop.call_later(max_age * random.uniform(0.9, 1.1), self._go_away)

    # Receiving.

    def feed(self, data: bytes) -> None:
        self.receive(data)
        if self.connection.blocked:
            self._sent_unread += len(data)
            self._read_on()
        if self._new:
            # Look ahead for bodies before opening streams, since a request that has its body needs no task.
            # Clients often write many heads first, and then the bodies.
            self._looked_ahead += len(data)
            connection = self.connection
            if self._looked_ahead > _LOOK_AHEAD or not connection.has_unread or connection.is_held:
                self._looked_ahead = 0
                if self._open_some():
                    self._is_opening = True
                    self.connection.hold()
                    turns.later(self._open_the_rest, self.connection.group)
        self.flush_soon()

    def _open_some(self) -> bool:
        new = self._new
        for _ in range(min(len(new), _STREAMS_A_STEP)):
            stream = new.popleft()
            if stream.closed:  # cancelled already
                continue
            if self.allowance < 0:
                self.reset(stream.number, ErrorCode.REFUSED_STREAM)  # which a client may safely try again
                self.flush_soon()
                stream.finish()
                continue
            stream.serve_with(self._serve)
            if (stream.pending or stream.on_drain) and not stream.closed:
                head = sum(len(name) + len(value) + _FIELD_COST for name, value in stream.fields)
                stream.charge(stream.cost + _STREAM_COST + head)
        return bool(new)

    def _open_the_rest(self) -> bool:
        self._is_opening = self._open_some()
        self._read_on()
        return self._is_opening

    def _read_on(self) -> None:
        """Pause or resume reading. A client that reads nothing is paused, or its answers would pile up."""
        if self._sent_unread > _MOST_SENT_UNREAD:
            self.connection.hold()
        elif not self._is_opening:
            self.connection.release()

    def on_request(self, stream: int, fields: Fields, ended: bool) -> None:
        self._streams[stream] = opened = self._kind(self.connection)
        opened.session, opened.number, opened.fields, opened.complete = self, stream, fields, ended
        opened.read_head()
        self._new.append(opened)
        self.connection.idle_since = 0

    def on_data(self, stream: int, data: bytes, ended: bool) -> None:
        if self.connection.blocked:
            self._sent_unread -= len(data)
        if opened := self._streams.get(stream):
            opened.add_body(data, ended)
        else:
            self.acknowledge(stream, len(data))

    def on_stream_closed(self, stream: int) -> None:
        if closed := self._streams.pop(stream, None):
            self.allowance += closed.cost
            closed.cost = 0
            if self._backed_up:
                self._backed_up.discard(closed)
            closed.finish()
            if not self._streams:
                connection = self.connection
                connection.has_served, connection.idle_since = True, monotonic()
                connection.idle_limit = limits.HTTP2_IDLE_SECONDS

    def on_closed(self) -> None:
        self._is_over = True
        self.flush_soon()

    # Sending.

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

    def on_writable(self) -> None:
        self._sent_unread = 0
        self._read_on()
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
        if has_all_left and self._is_over:
            self._close()
        elif has_all_left and self._has_eof:
            self._end_what_needs_input()
        elif has_all_left and self._owes_ping:  # not sooner, since a ping would overtake the GOAWAY
            self._owes_ping = False
            self._send_ping()
        return not has_all_left and not connection.blocked

    def _check_streams(self, has_all_left: bool) -> None:
        written, self.written = self.written, []
        for stream in written:
            if not stream.closed:
                if stream.ended:  # its call has ended, so max_calls no longer bounds it
                    stream.charge(max(stream.cost, _STREAM_COST))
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

    # Endings.

    def _close(self) -> None:
        self.connection.close(awaits_peer=self.connection.may_be_far_behind)

    def on_eof(self) -> None:
        """Answer the requests that have arrived whole, in case the client has only half-closed."""
        self._has_eof = self.warned = self._sealed = True  # no new stream can come
        if self._streams and self.connection.watch_for_hang_up():
            self.ping()  # a client that has gone resets the connection at this
        self._end_endless_streams()
        self.flush_soon()

    def _end_what_needs_input(self) -> None:
        """After EOF no body can be finished, and no window opened."""
        if all(stream.closed for stream in self._streams.values()):
            self.connection.close()
        for stream in list(self._streams.values()):
            if self.unsent(stream.number) or not (stream.complete or stream.ended):
                stream.cut(ErrorCode.CANCEL)

    def on_idle(self) -> None:
        if self._sealed or not self.connection.has_served:
            self.seal()
            self.connection.loop.call_soon(self.connection.close)  # behind the GOAWAY
        else:
            self._go_away()

    def on_lost(self) -> None:
        self._set_timer(None)
        for stream in list(self._streams):
            self.on_stream_closed(stream)
        self.written.clear()

    def is_dispensable(self) -> bool:
        return all(one.is_dispensable for one in self._streams.values())

    def warn(self, grace: float) -> None:
        self._go_away(max(grace, limits.CLOSING_SECONDS))

    def _go_away(self, patience: float = limits.CLOSING_SECONDS) -> None:
        if not self.warned:
            self.warned = self._owes_ping = True
            self.announce_shutdown()
            self.flush_soon()
            self._set_timer(patience)
            self._end_endless_streams()

    def _end_endless_streams(self) -> None:
        for stream in list(self._streams.values()):
            if stream.on_drain and not stream.closed:
                stream.on_drain()

    def on_pong(self) -> None:
        if self.pings:
            self.connection.confirmed, self._answered_at = self.pings.popleft(), monotonic()
        if self.warned and not (self._sealed or self._owes_ping or self.pings):
            self._set_timer(_STRAGGLER_SECONDS)

    def may_bring_calls(self) -> bool:
        return not self._sealed

    def pending_apps(self) -> list[str]:
        return [one.app for one in self._streams.values() if one.pending and not one.ended]

    def seal(self) -> None:
        if not self._sealed:
            self.warned = self._sealed = True
            self.refuse_new_streams()
            self.flush_soon()

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.connection.loop.call_later(seconds, self.seal)
