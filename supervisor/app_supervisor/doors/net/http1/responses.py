"""Write an HTTP/1.1 response: its head, its framing, and whether its connection stays open."""

from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol

from app_protos.formats.headers import Headers
from app_supervisor.doors.net.exchange import Exchange, date

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {code: b"HTTP/1.1 %d %b" % (code, _PHRASES.get(code, b"")) for code in range(100, 1000)}
_JOINED = 64 << 10  # a body up to this size is quicker to copy behind its head than to write beside it


class _Parser(Protocol):
    """The driver that parsed the request."""

    def read_on(self) -> None: ...
    def on_answered(self) -> None: ...


@dataclass(slots=True, eq=False, repr=False)
class Http1Exchange(Exchange):
    driver: _Parser = field(init=False)
    keep_alive: bool = False
    after_upgrade: bytes = b""  # what came behind a WebSocket's handshake
    owes_pong: bool = False  # a WebSocket's ping may lie unread, even if all output has arrived
    _head: bytes = b""
    _has_body: bool = True
    _is_chunked: bool = False
    _is_event_stream: bool = False
    _sent_ahead: bytes = b""  # a byte of the response that went before its time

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
            self._write(before + data + after)
        elif self._sent_ahead:
            for part in (before, data, after):
                self._write(part)
        else:
            self.connection.write_together((before, data, after))

    def _write(self, data: bytes) -> None:
        if data and self._sent_ahead:
            data, self._sent_ahead = data.removeprefix(self._sent_ahead), b""
        if data:
            self.connection.write(data)

    def _send_ahead(self, byte: bytes) -> None:
        self._write(byte)
        self._sent_ahead = byte

    @property
    def takes_raw_bytes(self) -> bool:
        is_in_plain_body = self.started and self._has_body and not (self._head or self._is_chunked)
        return is_in_plain_body and not self.connection.is_secure and self.connection.is_flushed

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
            self._send_ahead(b"H")
        elif self._is_chunked:  # a chunk's size may have leading zeros
            self.connection.reset_on_close(True)  # some clients would take a lone zero for the body's end
            self._send_ahead(b"0")
        elif self._is_event_stream:  # it may be quiet for long, and its app wants to know who has left
            self.cut()

    def _acknowledge(self, size: int) -> None:
        self.driver.read_on()

    def _send_continue(self) -> None:
        if self.version != "1.0":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _is_backed_up(self) -> bool:
        return self.connection.blocked

    def _is_owed_output(self) -> bool:
        return self.owes_pong or Exchange._is_owed_output(self)


def _says_close(headers: Headers) -> bool:
    return any(name == b"connection" and b"close" in value.lower() for name, value in headers)
