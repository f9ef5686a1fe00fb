"""The driver of an HTTP/2 connection: it opens streams within an allowance, and ends with a GOAWAY."""

import asyncio
import random
from collections import deque
from time import monotonic

from app_protos.transport import turns
from app_protos.transport.http2_session import ErrorCode, Fields
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.connection import Connection
from app_supervisor.doors.net.exchange import Serve
from app_supervisor.doors.net.http2.sending import STREAM_COST, Http2Sender, Http2Stage, Http2Stream

_FIELD_COST = 64
_LOOK_AHEAD = 16 << 10
_MOST_SENT_UNREAD = 64 << 10
_STREAMS_A_STEP = 16
# A client may write a stream's head just behind its answer to our ping.
_STRAGGLER_SECONDS = 0.02


class Http2(Http2Sender):
    # Headers can be a thousand times larger than their compressed form, so slices are kept smaller.
    largest_slice = 32 << 10

    def __init__(
        self, connection: Connection, kind: type[Http2Stream], serve: Serve, max_age: float | None = None
    ) -> None:
        super().__init__(connection)
        self._kind = kind
        self._serve = serve
        self._new: deque[Http2Stream] = deque()  # not yet given to the door
        self._looked_ahead = 0
        self._is_opening = False  # `_new` has streams that wait for a later turn
        self._sent_unread = 0  # bytes, bodies apart, that have come since the connection was blocked
        self._timer: asyncio.TimerHandle | None = None
        if max_age:  # spread out, so that clients which came together don't all leave together
            self._timer = connection.loop.call_later(max_age * random.uniform(0.9, 1.1), self._go_away)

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
                stream.charge(stream.cost + STREAM_COST + head)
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

    def on_writable(self) -> None:
        self._sent_unread = 0
        self._read_on()
        self.flush_soon()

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
        self.stage = Http2Stage.OVER
        self.flush_soon()

    # Endings.

    def _advance_ending(self) -> None:
        if self.stage is Http2Stage.OVER:
            self.connection.close(awaits_peer=self.connection.may_be_far_behind)
        elif self.stage is Http2Stage.INPUT_ENDED:
            self._end_what_needs_input()
        elif self.stage is Http2Stage.WARNING:  # not sooner, since a ping would overtake the GOAWAY
            self.stage = Http2Stage.WARNED
            self._send_ping()

    def on_eof(self) -> None:
        """Answer the requests that have arrived whole, in case the client has only half-closed."""
        self.stage = max(self.stage, Http2Stage.INPUT_ENDED)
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
        if self.stage >= Http2Stage.SEALED or not self.connection.has_served:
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
        if self.stage is Http2Stage.OPEN:
            self.stage = Http2Stage.WARNING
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
        if self.stage is Http2Stage.WARNED and not self.pings:
            self._set_timer(_STRAGGLER_SECONDS)

    def may_bring_calls(self) -> bool:
        return self.stage < Http2Stage.SEALED

    def pending_apps(self) -> list[str]:
        return [one.app for one in self._streams.values() if one.pending and not one.ended]

    def seal(self) -> None:
        if self.stage < Http2Stage.SEALED:
            self.stage = Http2Stage.SEALED
            self.refuse_new_streams()
            self.flush_soon()

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.connection.loop.call_later(seconds, self.seal)
