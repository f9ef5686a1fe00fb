"""HTTP/1.1, parsed by llhttp through httptools. A connection serves its requests one at a time, in order."""

from collections import deque
from dataclasses import dataclass, field
from http import HTTPStatus
from time import monotonic

import httptools

from app_protos.errors import CallError
from app_protos.formats.headers import Headers
from app_protos.transport import turns
from app_supervisor.doors.net import heads, limits
from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.exchange import Exchange, Serve, content_length, date

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {code: b"HTTP/1.1 %d %b" % (code, _PHRASES.get(code, b"")) for code in range(100, 1000)}
_FRAMING = (b"content-length", b"transfer-encoding")
_JOINED = 64 << 10  # a body up to this size goes in one write with its head
_MOST_UNREAD = 256 << 10


@dataclass(slots=True, eq=False, repr=False)
class Http1Exchange(Exchange):
    driver: "Http1" = field(init=False)
    keep_alive: bool = False
    after_upgrade: bytes = b""  # what came behind a WebSocket's handshake
    owes_pong: bool = False  # a WebSocket's ping may lie unread, even if all output has arrived
    _head: bytes = b""
    _has_body: bool = True
    _is_chunked: bool = False
    _is_event_stream: bool = False

    def start(self, status: int, headers: Headers) -> None:
        self.started = True
        given = dict(headers)
        if b"transfer-encoding" in given:
            headers = [pair for pair in headers if pair[0] != b"transfer-encoding"]
        lines = [_STATUS_LINES[status], *map(b": ".join, headers)]
        if b"date" not in given:
            lines.append(b"date: " + date())
        is_sized, says_close = b"content-length" in given, b"connection" in given and _says_close(headers)
        if says_close or status < 200 or not self.connection.keeps_alive:
            self.keep_alive = False
        elif not (self.complete or self._invited) and any(name == b"expect" for name, _ in self.headers):
            self.keep_alive = False  # the body may never come, and the next request would be mistaken for it
        if not self.keep_alive and not says_close and status != 101:
            lines.append(b"connection: close")
        if self.method == b"HEAD" or status < 200 or status in (204, 304):
            self._has_body = False
        elif self.version == "1.0" and not is_sized:  # the connection's end is the body's
            self.connection.reset_on_close(True)
            self._is_event_stream = given.get(b"content-type", b"").startswith(b"text/event-stream")
        elif not is_sized:
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked")
        lines.append(b"\r\n")
        self._head = b"\r\n".join(lines)

    def write(self, data: bytes) -> None:
        if not self.closed:
            self._send(data, b"")
            self.check_output()

    def end(self, data: bytes = b"") -> None:
        if self.closed:
            return
        self.ended = True
        self._send(data, b"0\r\n\r\n" if self._is_chunked else b"")
        if self.connection.blocked:
            self.check_output()
        else:
            self.driver.on_answered()

    def _send(self, data: bytes, after: bytes) -> None:
        before, self._head = self._head, b""
        if not self._has_body:
            data = b""
        elif self._is_chunked and data:
            before, after = b"%b%x\r\n" % (before, len(data)), b"\r\n" + after
        if len(data) < _JOINED:
            self.driver.write(before + data + after)
        else:
            for part in (before, data, after):
                self.driver.write(part)

    def cut(self) -> None:
        if not self.closed:
            self.connection.cut()
            self.finish()

    def evict(self) -> None:
        self.connection.abort(reset=True)
        self.finish()

    def on_half_close(self) -> None:
        """Find out whether the client still reads, by writing whatever can be written ahead of time."""
        if not self.connection.watch_for_hang_up() or self.ended:
            return
        if not self.started:  # every response begins with this
            self.driver.send_ahead(b"H")
        elif self._is_chunked:  # a chunk's size may have leading zeros
            self.connection.reset_on_close(True)  # some clients would take a lone zero for the body's end
            self.driver.send_ahead(b"0")
        elif self._is_event_stream:  # it may be quiet for long, and its app wants to know who has left
            self.cut()

    def _acknowledge(self, size: int) -> None:
        self.driver.read_on()

    def _send_continue(self) -> None:
        if self.version != "1.0":
            self.driver.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _is_backed_up(self) -> bool:
        return self.connection.blocked

    def _is_owed_output(self) -> bool:
        return self.owes_pong or Exchange._is_owed_output(self)


def _says_close(headers: Headers) -> bool:
    return any(name == b"connection" and b"close" in value.lower() for name, value in headers)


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
        self._sent_ahead = b""  # a byte of the response that went before its time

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

    def _serve_next(self) -> bool:
        if self._queue and not self._current and not self.connection.closing:
            self._current = exchange = self._queue.popleft()
            self.connection.idle_since = 0
            exchange.serve_with(self._serve)
        return False

    def _serve_pipelined(self) -> bool:
        self._serve_next()
        self.read_on()
        return False

    def write(self, data: bytes) -> None:
        if data and self._sent_ahead:
            data, self._sent_ahead = data.removeprefix(self._sent_ahead), b""
        if data:
            self.connection.write(data)

    def send_ahead(self, byte: bytes) -> None:
        self.write(byte)
        self._sent_ahead = byte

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
