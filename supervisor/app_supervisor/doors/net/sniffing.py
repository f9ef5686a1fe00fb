"""Tell HTTP/2 from HTTP/1.1 by the preface that every HTTP/2 client sends, with or without ALPN."""

from collections.abc import Callable

from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.exchange import Serve
from app_supervisor.doors.net.http1 import Http1
from app_supervisor.doors.net.http2 import Http2, WebStream

_PREFACE = b"PRI * HTTP/2.0"


class EitherHttp(ProtocolDriver):
    def __init__(
        self, connection: Connection, serve: Serve, http2: Callable[[Connection], Http2] | None = None
    ) -> None:
        """`http2` makes the driver for HTTP/2, if that is to carry more than plain HTTP."""
        super().__init__(connection)
        self._serve = serve
        self._http2 = http2
        self._seen = b""

    def feed(self, data: bytes) -> None:
        self._seen += data
        driver: ProtocolDriver
        if self._seen.startswith(_PREFACE):
            connection = self.connection
            driver = self._http2(connection) if self._http2 else Http2(connection, WebStream, self._serve)
        elif _PREFACE.startswith(self._seen):
            return
        else:
            driver = Http1(self.connection, self._serve)
        self.connection.switch_to(driver, b"")
        if not self.connection.closing:
            driver.feed(self._seen)

    def is_between_requests(self) -> bool:
        return not self._seen
