"""gRPC on an HTTP/2 stream: metadata, messages, deadlines and statuses. All four kinds of method use this."""

import re
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from io import BytesIO
from urllib.parse import quote

from app_protos.errors import CallError
from app_protos.formats.headers import Headers
from app_protos.transport import turns
from app_protos.transport.http2_session import GRPC_PREFIX, Fields, grpc_message
from app_supervisor.doors.net.http2 import Http2Stream

Admit = Callable[[int, bytes], None]
"""A callback that gets a message's size and first bytes before it is read, and may raise CallError.

A compressed message's size is not known, so the callback is called again as the message inflates.
"""

_HEAD = [
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity, deflate, gzip"),
]
_OK = [(b"grpc-status", b"0")]
_NOT_METADATA = {
    *(b":method", b":scheme", b":path", b":authority", b"host", b"te", b"content-type", b"content-length"),
    *(b"grpc-timeout", b"grpc-encoding", b"grpc-accept-encoding", b"grpc-internal-encoding-request"),
}
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_TIMEOUT = re.compile(rb"(\d{1,18})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_FIRST_BYTES = 128
_COPIED = 32 << 10  # a smaller reply is copied into one write, and a larger one is not
_INFLATED_STEP = 64 << 10
_MESSAGES_A_STEP = 16


@dataclass(slots=True, eq=False, repr=False)
class Rpc(Http2Stream):
    """One gRPC call. `headers` is its metadata, where the values of `-bin` names are still in base64."""

    given: dict[bytes, bytes] = field(init=False)  # all header fields, by name
    _rest: bytes | memoryview = b""  # taken from the stream, but not yet part of a message
    _count: int = 0

    def read_head(self) -> None:
        self.given = given = dict(self.fields)
        self.target = given.get(b":path", b"")
        self.headers = [pair for pair in self.fields if pair[0] not in _NOT_METADATA]

    @property
    def authority(self) -> bytes:
        return self.given.get(b":authority") or self.given.get(b"host", b"")

    def timeout(self) -> float | None:
        """Return the call's grpc-timeout in seconds, or None if it has none."""
        if (given := self.given.get(b"grpc-timeout")) is None:
            return None
        if not (match := _TIMEOUT.fullmatch(given)):
            raise _malformed("grpc-timeout is not a number and a unit")
        return int(match[1]) * _SECONDS[match[2]]

    def refuse_as_http(self, status: int) -> None:
        """Refuse with an HTTP status. A client that is not gRPC would take a gRPC error's 200 for success."""
        self._head = [(b":status", b"%d" % status)]
        self._send(b"", True)

    # Messages from the client.

    def only_message(self) -> bytes | None:
        """Return the request if one whole, uncompressed message has arrived. On None, use `read_message`."""
        data = self.take()
        # A set compression flag makes this sum far too large.
        if len(data) == GRPC_PREFIX + int.from_bytes(data[:GRPC_PREFIX]):
            self._discards = True
            return data[GRPC_PREFIX:]
        self._rest = memoryview(data)
        return None

    async def read_message(self, admit: Admit, may_idle: bool = False) -> bytes | None:
        """Read the next message, or return None at the end. Flow control holds the client back until then.

        Raises CallError if it is malformed or refused, or stops arriving for `patience`. With `may_idle`,
        there is no limit on the wait for it to begin.
        """
        self._count += 1
        if self._count % _MESSAGES_A_STEP == 0:
            await turns.wait(self.connection.group)
        if not self._rest:
            self._rest = memoryview(await self.read(may_idle))
            if not self._rest:
                return None
        prefix = await self._read_exactly(GRPC_PREFIX)
        size = int.from_bytes(prefix[1:])
        if prefix[0]:
            return await self._inflate(prefix[0], size, admit)
        first = await self._read_exactly(min(size, _FIRST_BYTES))
        admit(size, first)
        return await self._read_exactly(size, first)

    async def _read_up_to(self, size: int) -> bytes | memoryview:
        if not self._rest:
            self._rest = memoryview(await self.read())
            if not self._rest:
                raise _malformed("the request ended in the middle of a message")
        piece, self._rest = self._rest[:size], self._rest[size:] or b""
        return piece

    async def _read_exactly(self, size: int, first: bytes = b"") -> bytes:
        whole = BytesIO()  # `getvalue` does not copy
        whole.write(first)
        while missing := size - whole.tell():
            whole.write(await self._read_up_to(missing))
        return whole.getvalue()

    async def _inflate(self, flag: int, size: int, admit: Admit) -> bytes:
        encoding = self.given.get(b"grpc-encoding", b"identity")
        if flag != 1 or encoding == b"identity":
            raise _malformed("a message is marked as compressed, and grpc-encoding names no compression")
        if encoding not in _WINDOW_BITS:
            raise CallError("invalid_request", "grpc-encoding must be gzip or deflate", code="UNIMPLEMENTED")
        inflater, whole, first = zlib.decompressobj(_WINDOW_BITS[encoding]), BytesIO(), b""
        while not inflater.eof:
            if not (piece := inflater.unconsumed_tail) and size:
                piece = bytes(await self._read_up_to(min(size, _INFLATED_STEP)))
                size -= len(piece)
            try:
                more = inflater.decompress(piece, _INFLATED_STEP)
            except zlib.error as error:
                raise _malformed(f"a message can't be decompressed: {error}") from None
            if not (piece or more or inflater.eof):
                raise _malformed("a compressed message is cut short")
            first += more[: _FIRST_BYTES - len(first)]
            if len(first) == _FIRST_BYTES or inflater.eof:
                admit(whole.tell() + len(more), first)
            whole.write(more)
            await turns.wait(self.connection.group)
        if size or inflater.unused_data:
            raise _malformed("a compressed message has bytes after its end")
        return whole.getvalue()

    # The response.

    def begin(self, metadata: Headers) -> None:
        """Set the initial metadata. It goes with the next `send`, even of no messages, or with `close`."""
        self.started = True
        self._head = _HEAD + metadata

    def send(self, messages: Iterable[bytes]) -> None:
        """Queue messages without waiting. Await `drained` before sending more."""
        if not self.started:
            self.begin([])
        self._send(b"".join(map(grpc_message, messages)), False)

    def reply(self, *parts: bytes) -> None:
        """Send `parts`, joined, as the last message, and end the call with the status OK."""
        if not self.started:
            self.begin([])
        if (size := sum(map(len, parts))) < _COPIED:
            self._send(b"".join((size.to_bytes(GRPC_PREFIX), *parts)), True, _OK)
        else:
            for part in (size.to_bytes(GRPC_PREFIX), *parts):
                self._send(part, False)
            self._send(b"", True, _OK)

    def close(self, code: int = 0, text: str = "", metadata: Fields = (), details: bytes = b"") -> None:
        """End the call with a status, after any queued messages. `details` is a google.rpc.Status."""
        trailers = [(b"grpc-status", b"%d" % code), *metadata]
        if text:  # HTTP/2 allows no space at either end of a value
            escaped = re.sub("^ | $", "%20", quote(text, _UNESCAPED, errors="backslashreplace"))
            trailers.append((b"grpc-message", escaped.encode()))
        if details:
            trailers.append((b"grpc-status-details-bin", b64encode(details).rstrip(b"=")))
        self.discard_body()
        if self.started:
            self._send(b"", True, trailers)
        else:  # a trailers-only response, which is what lets a client's retry policy apply
            self._head = _HEAD + trailers
            self._send(b"", True)


def _malformed(why: str) -> CallError:
    return CallError("invalid_request", why, code="INTERNAL")
