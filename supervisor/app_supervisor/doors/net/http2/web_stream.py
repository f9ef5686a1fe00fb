"""A web request on an HTTP/2 stream, with its head as HTTP/1.1 would have it."""

import functools
import re
from dataclasses import dataclass

from app_protos.formats.headers import Headers
from app_protos.transport.http2_session import LARGEST_WINDOW
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.exchange import date
from app_supervisor.doors.net.http2.sending import Http2Stream

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
_FIELD_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")


@functools.lru_cache(512)
def _is_copied(name: bytes) -> bool:
    """Whether to pass on an app's header. HTTP/2 clients reject a reply for names that HTTP/1.1 tolerates."""
    return name not in _HOP_BY_HOP and name != b"content-length" and bool(_FIELD_NAME.fullmatch(name))


@dataclass(slots=True, eq=False, repr=False)
class WebStream(Http2Stream):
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
            Http2Stream.on_answered_early(self)
