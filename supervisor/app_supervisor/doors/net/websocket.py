"""WebSockets, parsed by the sans-I/O layer of `websockets`. Limits and options follow uvicorn's."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from websockets import datastructures, http11
from websockets.extensions.permessage_deflate import ServerPerMessageDeflateFactory
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State
from websockets.server import ServerProtocol

from app_protos.formats.headers import Headers
from app_supervisor.doors.net import limits
from app_supervisor.doors.net.connection import ProtocolDriver
from app_supervisor.doors.net.http1 import Http1Exchange

_QUIET = logging.Logger("websockets", logging.ERROR)
_DEFLATE = ServerPerMessageDeflateFactory(
    server_max_window_bits=12, client_max_window_bits=12, compress_settings={"memLevel": 5}
)
# A longer message goes in fragments, one to a step. Compressing is far slower than copying.
_FRAGMENT, _COMPRESSED_FRAGMENT = 128 << 10, 8 << 10
_MESSAGES_A_STEP = 16
_PING_BYTES = 8  # a ping holds the number of bytes written before it, which its pong then confirms


class Handshake:
    """A checked WebSocket request. Unless `status` is 101, `status` and `body` are the refusal to send."""

    def __init__(self, exchange: Http1Exchange) -> None:
        given = datastructures.Headers()
        for name, value in exchange.headers:
            if name in (b"connection", b"upgrade") or name.startswith(b"sec-websocket-"):
                given[name.decode()] = value.decode("ascii", "backslashreplace")
        checker = ServerProtocol(extensions=[_DEFLATE], logger=_QUIET)
        if exchange.method == b"GET" and exchange.version == "1.1":
            response = checker.accept(http11.Request("/", given))
        else:
            response = checker.reject(400, "A WebSocket is opened with GET, over HTTP/1.1.\n")
        self.status, self.body = int(response.status_code), bytes(response.body or b"")
        self.headers = [
            (name.lower().encode(), value.encode()) for name, value in response.headers.raw_items()
        ]
        self.extensions = checker.extensions
        offers = given.get_all("sec-websocket-protocol")
        self.subprotocols = [name.strip() for offer in offers for name in offer.split(",")]


class WebSocket(ProtocolDriver):
    """Takes over an exchange's connection. The exchange closes with the socket.

    `on_size` is told how much of an unfinished message is held, and returns False to refuse the rest.
    `on_drained` is called when the client, having fallen behind, can take more.
    """

    largest_slice = 16 << 10

    def __init__(
        self,
        exchange: Http1Exchange,
        handshake: Handshake,
        headers: Headers,
        on_message: Callable[[bytes, bool], None],
        on_size: Callable[[int], bool],
        on_drained: Callable[[], None],
    ) -> None:
        super().__init__(exchange.connection)
        self.ending: tuple[int, str] = (CloseCode.NO_STATUS_RCVD, "")  # the code and reason for the app
        self.outbox: deque[bytes | str] = deque()
        self._sent = 0  # how many bytes of its first message have been written
        self._exchange = exchange
        self._on_message, self._on_size, self._on_drained = on_message, on_size, on_drained
        self._protocol = Protocol(Side.SERVER, max_size=limits.WEBSOCKET_MESSAGE_BYTES, logger=_QUIET)
        self._protocol.extensions = handshake.extensions
        self._fragment = _COMPRESSED_FRAGMENT if handshake.extensions else _FRAGMENT
        self._message = bytearray()  # the fragments so far
        self._is_text = False
        self._unparsed = 0  # about how much of a frame has come
        self._paused = False
        self._heard = True  # the client has sent something since the last ping
        self._pinged_at = 0  # how much had been written before the last ping
        self._timer: asyncio.TimerHandle = self.connection.loop.call_later(
            limits.WEBSOCKET_PING_SECONDS, self._ping
        )
        self._drain_timer: asyncio.TimerHandle | None = None
        exchange.start(101, handshake.headers + headers)
        exchange.write(b"")
        self.connection.switch_to(self, exchange.after_upgrade)
        self.connection.release()

    @property
    def _is_open(self) -> bool:
        return self._protocol.state is State.OPEN and not self.connection.closing

    # From the client.

    @property
    def unfinished(self) -> int:
        """About how many bytes it holds of a message that is still arriving."""
        return self._unparsed + len(self._message)

    def pause(self) -> None:
        """Stop reading from the client. Messages that were already parsed are still delivered."""
        self._paused = True
        self.connection.hold()

    def resume(self) -> None:
        self._paused, self._heard = False, True
        if not self.connection.blocked:
            self.connection.release()

    def feed(self, data: bytes) -> None:
        protocol, was_open = self._protocol, self._is_open
        self._heard = True
        self._exchange.owes_pong = False
        self._exchange.note_input()
        protocol.receive_data(data)
        frames = protocol.events_received()
        self._unparsed = 0 if frames else self._unparsed + len(data)
        for frame in frames if was_open else ():
            assert isinstance(frame, Frame)
            if frame.opcode <= Opcode.BINARY and not self._take(frame):
                break
            if frame.opcode is Opcode.PONG and len(frame.data) == _PING_BYTES:
                self.connection.confirmed = int.from_bytes(frame.data)
        if not protocol.eof_sent:
            self._has_room(self.unfinished)
        if protocol.eof_sent and was_open and (close := protocol.close_sent):
            self.ending = (close.code, close.reason)
        if self._flush() and self.connection.blocked:  # or the answers to its pings would pile up
            self.connection.hold()

    def _has_room(self, size: int) -> bool:
        if self._exchange.closed or self._on_size(size):
            return True
        self._fail(CloseCode.TRY_AGAIN_LATER, "the app is at its max_buffered")
        return False

    def _fail(self, code: CloseCode, reason: str = "") -> None:
        if not self._protocol.eof_sent:
            self._protocol.fail(code, reason)

    def _take(self, frame: Frame) -> bool:
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        if self._message or not frame.fin:
            self._message += frame.data
        if frame.fin:
            message, self._message = bytes(self._message or frame.data), bytearray()
            if self._is_text and not message.isascii():
                try:
                    message.decode()
                except UnicodeDecodeError:
                    self._fail(CloseCode.INVALID_DATA)
                    return False
            if len(message) > self.largest_slice and not self._has_room(len(message)):
                return False
            self._on_message(message, self._is_text)
        return True

    # To the client.

    def send_some(self) -> None:
        """Write one step's worth of the `outbox`."""
        protocol, outbox, room = self._protocol, self.outbox, self._fragment
        if not self._is_open:
            outbox.clear()
        while outbox and room > 0:
            message, at = outbox[0], self._sent
            send_first = protocol.send_text if isinstance(message, str) else protocol.send_binary
            data = outbox[0] = message.encode() if isinstance(message, str) else message
            piece, is_last = data[at : at + self._fragment], at + self._fragment >= len(data)
            (protocol.send_continuation if at else send_first)(piece, is_last)
            self._sent = 0 if is_last else at + len(piece)
            if is_last:
                outbox.popleft()
            room -= max(len(piece), self._fragment // _MESSAGES_A_STEP)
        self._flush()

    def close(self, code: int, reason: str = "") -> None:
        """Raises websockets' ProtocolError for a code or a reason that a close frame can't carry."""
        if self._is_open:
            self._protocol.send_close(code, reason)
            self.ending = (code, reason)
            self._flush()
            self.resume()
            self._timer.cancel()
            self._timer = self.connection.loop.call_later(limits.CLOSING_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        self.connection.close(awaits_peer=self.connection.may_be_far_behind)
        self._exchange.finish()

    def _flush(self) -> bool:
        if output := self._protocol.data_to_send():
            self.connection.write(b"".join(output))
            self._exchange.check_output()
            if self._protocol.eof_sent:
                self.connection.close()
                self._exchange.finish()
        return bool(output)

    def on_writable(self) -> None:
        self._exchange.check_output()
        if not self._paused:
            self.connection.release()
        self._on_drained()

    def _ping(self) -> None:
        if not self._is_open:
            return
        self._timer = self.connection.loop.call_later(limits.WEBSOCKET_PING_SECONDS, self._ping)
        connection = self.connection
        if self._heard or self._paused:  # while we are not reading, silence says nothing of the client
            self._heard, self._pinged_at = False, connection.written
            self._protocol.send_ping(self._pinged_at.to_bytes(_PING_BYTES))
        elif connection.blocked or self._pinged_at - connection.confirmed > limits.FAR_BEHIND_BYTES:
            self._exchange.owes_pong = True  # a slow reader may not have come to the ping yet
            self._exchange.check_output()
        else:
            self._protocol.fail(CloseCode.INTERNAL_ERROR, "keepalive ping timeout")
        self._flush()

    # Endings.

    def on_lost(self) -> None:
        for timer in (self._timer, self._drain_timer):
            if timer:
                timer.cancel()
        # These are large, and would otherwise wait for the garbage collector.
        self._message.clear()
        self._protocol.receive_eof()
        self._protocol.extensions.clear()
        self._exchange.finish()

    def warn(self, grace: float) -> None:
        self._drain_timer = self.connection.loop.call_later(grace, self._restart)

    def _restart(self) -> None:
        self.close(CloseCode.SERVICE_RESTART)
        self._exchange.finish()

    def may_bring_calls(self) -> bool:
        return False

    def seal(self) -> None:
        """Do nothing: a WebSocket is one call, so there is no new request to refuse."""
