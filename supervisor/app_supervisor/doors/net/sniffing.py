"""Tell HTTP/2 from HTTP/1.1 by the preface that every HTTP/2 client sends, with or without ALPN."""

from app_supervisor.doors.net.connection import Connection, ProtocolDriver
from app_supervisor.doors.net.exchange import Serve
from app_supervisor.doors.net.http1 import Http1
from app_supervisor.doors.net.http2 import Http2, HttpStream

_PREFACE = b"PRI * HTTP/2.0"


class EitherHttp(ProtocolDriver):
    def __init__(self, connection: Connection, serve: Serve) -> None:
        super().__init__(connection)
        self._serve = serve
        self._seen = b""

    def feed(self, data: bytes) -> None:
        self._seen += data
        if self._seen.startswith(_PREFACE):
            driver: ProtocolDriver = Http2(self.connection, HttpStream, self._serve)
        elif _PREFACE.startswith(self._seen):
            return
        else:
            driver = Http1(self.connection, self._serve)
        self.connection.switch_to(driver, self._seen)

    def is_between_requests(self) -> bool:
        return not self._seen
