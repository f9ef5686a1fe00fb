"""HTTP/1.1, parsed by llhttp through httptools. A connection serves its requests one at a time, in order."""

from collections import deque
from time import monotonic

import httptools

from app_protos.errors import CallError
from app_protos.transport import turns
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.exchange import Serve, content_length
from app_supervisor.doors.net.http1 import heads
from app_supervisor.doors.net.http1.responses import Http1Exchange

_FRAMING = (b"content-length", b"transfer-encoding")
_MOST_UNREAD = 256 << 10


class Http1(ProtocolDriver):
    def __init__(self, connection: Connection, serve: Serve) -> None:
        super().__init__(connection)
        self._serve = serve
        self._parser = self._new_parser()
        self._incoming: Http1Exchange | None = None  # the one that is being parsed
        self._in_body = False
        self._hosts = 0  # Host headers in the head that is being parsed
        self._is_unusual = False  # that head needs a closer look
        self._knows_length = False  # while false, `body_left` counts down from 0
        self._queue: deque[Http1Exchange] = deque()  # parsed requests that wait their turn
        self._current: Http1Exchange | None = None
        self._overhead = 0  # bytes parsed since the last body byte: a head, chunk sizes or trailers
        self._takes_more = True  # false once the last request that will be served has been parsed
        self._has_eof = False

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # Data after the last request is ignored, not served.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _new_exchange(self) -> Http1Exchange:
        exchange = Http1Exchange(self.connection)
        exchange.driver, exchange.headers = self, []
        return exchange

    # Parsing.

    def feed(self, data: bytes) -> None:
        if self.connection.mover and self._takes_more and not (self._overhead or self._incoming):
            # A new request is for the next front, so leave it unread until the last one is answered.
            self.connection.hold()
            self.connection.switch_to(self, data)
            self.connection.move_if_idle()
            return
        self._overhead += len(data)
        while data and self._takes_more:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._on_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError as error:
                self._reject(heads.parser_error(error, data))
        if self._overhead > limits.HEAD_BYTES and self._takes_more:
            why = f"the request's headers are past the limit of {limits.HEAD_BYTES} bytes"
            self._reject(CallError("invalid_request", why))
        if self._in_body and self._incoming and not self._knows_length:
            self._knows_length = True
            self.body_left += content_length(dict(self._incoming.headers)) or 0
        if self._queue and not self._current:
            self._serve_next()
        if self._queue or not self._takes_more or (self._incoming and self._incoming.unread > _MOST_UNREAD):
            self._hold()

    def _hold(self) -> None:
        if self.connection.driver is self:
            self.connection.hold()

    def read_on(self) -> None:
        if self.connection.is_held and self._takes_more and not self._queue:
            self.connection.release()

    def on_url(self, piece: bytes) -> None:
        if self._incoming is None:
            self._incoming = self._new_exchange()
        if not self._in_body:
            self._incoming.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:  # trailers are dropped
            name = name.lower()
            if name == b"host":
                self._hosts += 1
            elif name == b"transfer-encoding" and value != b"chunked":
                self._is_unusual = True
            self._incoming.headers.append((name, value.rstrip(b" \t")))  # type: ignore[union-attr]

    def on_headers_complete(self) -> None:
        exchange, parser = self._incoming, self._parser
        assert exchange
        self._overhead = 0
        if not self._in_body:
            self._in_body = True
            exchange.method = parser.get_method()
            exchange.version = version = parser.get_http_version()
            exchange.keep_alive = version == "1.1" and parser.should_keep_alive()
            if self._hosts > 1 or self._is_unusual or version != "1.1" or exchange.target[:1] != b"/":
                exchange.malformed = heads.check(exchange)
                exchange.keep_alive = exchange.keep_alive and not exchange.malformed
            self._hosts, self._is_unusual = 0, False
            self._queue.append(exchange)

    def on_body(self, piece: bytes) -> None:
        self._overhead = 0
        self.body_left -= len(piece)
        exchange = self._incoming
        assert exchange
        exchange.add_body(piece, False)
        if exchange.closed:  # it was answered early, and its client may read nothing until it has sent all
            self.connection.idle_since = monotonic()

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            exchange, self._incoming, self._in_body, self._overhead = self._incoming, None, False, 0
            assert exchange
            self.body_left, self._knows_length = 0, False
            exchange.add_body(b"", True)
            if exchange.closed and not exchange.keep_alive:
                self.connection.close()

    def _on_upgrade(self, rest: bytes) -> bytes:
        """The parser stops at the head of a request that offers an upgrade. Returns what to parse next."""
        exchange = self._incoming
        assert exchange
        if any(name == b"upgrade" and value.lower() == b"websocket" for name, value in exchange.headers):
            exchange.asks_for_websocket = exchange.complete = True
            exchange.keep_alive = self._takes_more = False
            exchange.after_upgrade, self._incoming = rest, None
            return b""
        # Any other offer, such as h2c, is declined. A new parser reads the body, behind a head that has only
        # the request's framing.
        self._parser = self._new_parser()
        framing = b"".join(b"%b: %b\r\n" % pair for pair in exchange.headers if pair[0] in _FRAMING)
        return b"POST / HTTP/1.1\r\n%b\r\n%b" % (framing, rest)

    def _reject(self, why: CallError) -> None:
        """Stop parsing at a malformed request. The requests before it are still answered."""
        exchange = self._incoming or self._new_exchange()
        exchange.malformed, exchange.keep_alive, self._takes_more = why, False, False
        if not self._in_body:
            self._queue.append(exchange)
        elif exchange.closed:
            self.connection.close()
        exchange.add_body(b"", False)  # wakes its reader
        self._incoming = None

    # Serving.

    def _serve_next(self) -> None:
        if self._queue and not self._current and not self.connection.closing:
            self._current = exchange = self._queue.popleft()
            self.connection.idle_since = 0
            exchange.serve_with(self._serve)

    def _serve_pipelined(self) -> bool:
        self._serve_next()
        self.read_on()
        return False

    def on_writable(self) -> None:
        if exchange := self._current:
            if exchange.ended:
                self.on_answered()
            else:
                exchange.check_output()

    def on_answered(self) -> None:
        exchange, self._current, connection = self._current, None, self.connection
        assert exchange
        connection.has_served, connection.idle_since = True, monotonic()
        exchange.finish()
        if exchange.keep_alive and self._queue:
            turns.later(self._serve_pipelined, connection.group)
        elif self._has_eof or exchange.malformed:
            connection.close()
        elif not exchange.keep_alive:
            if exchange.complete:
                connection.close(
                    peer_is_done=not self._queue and not self._incoming and connection.keeps_alive
                )
            else:  # a client may read nothing until it has sent its whole body, so that is read and dropped
                connection.end_output()
        elif connection.mover:
            connection.move_if_idle()

    # Endings.

    def on_eof(self) -> None:
        """Handle EOF, which means that the client has gone, or has half-closed and still wants answers."""
        self._has_eof = True
        if self._incoming and self._incoming in self._queue:
            self._queue.pop()
        exchange = self._current
        if exchange is None:
            if not self._queue:
                self.connection.close()
        elif exchange.ended or (exchange.complete and not exchange.asks_for_websocket):
            exchange.on_half_close()
        else:
            exchange.cut()

    def on_lost(self) -> None:
        self._queue.clear()
        exchange, self._current, self._incoming, self._takes_more = self._current, None, None, False
        del self._parser  # break the reference cycle between the parser and this object
        if exchange:
            exchange.finish()

    def is_dispensable(self) -> bool:
        return self._current is None or self._current.is_dispensable

    def warn(self, grace: float) -> None:
        if not (grace or self.connection.mover) and self.connection.has_served and not self._incoming:
            self.seal()

    def may_bring_calls(self) -> bool:
        exchange = self._current
        if exchange is None:
            return True
        # Its client was not told that this is the last, and would have nowhere else to go.
        return exchange.started and exchange.keep_alive and not self.connection.mover

    def pending_apps(self) -> list[str]:
        exchange = self._current
        if exchange is None:
            return [""] * bool(self._queue)
        return [exchange.app] * exchange.pending + [""] * bool(self._queue and exchange.keep_alive)

    def is_between_requests(self) -> bool:
        return self._takes_more and not (self._overhead or self._incoming or self._queue or self._current)

    def seal(self) -> None:
        if not self._current:
            self.connection.close()
        elif not self.connection.mover or (self._incoming not in (None, self._current) and not self._queue):
            self._current.keep_alive = False  # otherwise it moves to the next front once it is answered
