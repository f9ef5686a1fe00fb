"""TLS between a socket's transport and its connection, through `ssl.SSLObject`.

The event loop's own TLS can't be used. It drops the reply to a client that half-closes, hides a buffer of
undelivered output, and gives a slow reader only a fixed time once it is closed.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Iterable
from typing import Any, cast

from app_supervisor.doors.net import limits

_RECORD_SIZE = 16 << 10


class Tls(asyncio.Protocol, asyncio.Transport):
    """The socket's protocol, and the transport of `inner`, which is connected once the handshake is over."""

    def __init__(self, context: ssl.SSLContext, inner: asyncio.Protocol) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._inner = inner
        self._is_established = False
        self._input_ended = False
        self._output_ended = False

    # As the socket's protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._raw = cast(asyncio.Transport, transport)
        self._handshake_timer = asyncio.get_running_loop().call_later(limits.CLOSING_SECONDS, self.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._handshake_timer.cancel()
        inner, self._inner = self._inner, asyncio.Protocol()  # break the cycle, to free the session now
        inner.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self._input_ended:
            return
        self._incoming.write(data)
        pieces, has_close_notify = [], False
        try:
            if not self._is_established:
                self._shake_hands()
            while self._incoming.pending and not has_close_notify:
                pieces.append(piece := self._session.read(_RECORD_SIZE))
                has_close_notify = not piece
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            has_close_notify = True
        except ssl.SSLError:
            self._flush()  # an alert, which tells the client why
            self.abort() if self._is_established else self._raw.close()
            return
        self._flush()
        if plain := b"".join(pieces):
            self._inner.data_received(plain)
        if has_close_notify:
            self.eof_received()

    def _shake_hands(self) -> None:
        self._session.do_handshake()
        self._handshake_timer.cancel()
        self._is_established = True
        self._inner.connection_made(self)

    def eof_received(self) -> bool:
        if self._is_established and not self._input_ended:
            self._input_ended = True
            self._inner.eof_received()
        return self._is_established

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    # As the connection's transport.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._output_ended or self._raw.is_closing():
            return
        rest = memoryview(data)
        while rest:
            rest = rest[self._session.write(rest[: 4 * _RECORD_SIZE]) :]
            self._flush()  # as it goes, since a MemoryBIO never shrinks

    def writelines(self, parts: Iterable[bytes | bytearray | memoryview]) -> None:
        for part in parts:
            self.write(part)

    def _flush(self) -> None:
        if (data := self._outgoing.read()) and not self._output_ended and not self._raw.is_closing():
            self._raw.write(data)

    def write_eof(self) -> None:
        if not self._output_ended and not self._raw.is_closing():
            with contextlib.suppress(ssl.SSLError):  # it sends close_notify, and then asks for the client's
                self._session.unwrap()
            self._flush()
            self._output_ended = True
            self._raw.write_eof()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.write_eof()
        self._raw.close()

    def abort(self) -> None:
        self._raw.abort()

    def is_closing(self) -> bool:
        return self._raw.is_closing()

    def pause_reading(self) -> None:
        self._raw.pause_reading()

    def resume_reading(self) -> None:
        self._raw.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._raw.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._session if name == "ssl_object" else self._raw.get_extra_info(name, default)
