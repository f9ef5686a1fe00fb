"""Carry a hosted app's WebSockets between the HTTP door and the link."""

import logging

from websockets.exceptions import ProtocolError
from websockets.frames import CloseCode

from app_protos.errors import CallError
from app_protos.transport import turns
from app_supervisor.doors import delivery
from app_supervisor.doors.delivery import SMALL, Reservation
from app_supervisor.doors.http import web_requests
from app_supervisor.doors.http.replies import TEXT, respond
from app_supervisor.doors.net.http1 import Http1Exchange
from app_supervisor.doors.net.websocket import Handshake, WebSocket
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call

log = logging.getLogger("app_supervisor")


class WebSocketRelay:
    """One WebSocket, from its handshake to its close."""

    _socket: WebSocket | None = None
    _paused = False
    _is_sending = False  # `_send_some` runs, or waits for its turn

    def __init__(self, exchange: Http1Exchange, queue: AppQueue, call: Call) -> None:
        self._exchange, self._queue, self._call = exchange, queue, call
        self._handshake = Handshake(exchange)
        self._reservation = Reservation(exchange, queue)

    def open(self) -> None:
        exchange, call, handshake = self._exchange, self._call, self._handshake
        if handshake.status != 101:
            respond(exchange, handshake.status, TEXT, handshake.body)
            return
        assert call.request is not None
        call.request.subprotocols = ",".join(handshake.subprotocols)
        delivery.submit(exchange, self._queue, call)
        exchange.on_close = self._on_close
        delivery.deliver(exchange, call, self._deny, self._answer)

    def _deny(self, exchange: Http1Exchange, call: Call) -> None:
        if call.head:
            web_requests.send_whole(exchange, call)
        else:
            respond(exchange, 403, TEXT, b"")

    async def _answer(self, exchange: Http1Exchange, call: Call) -> None:
        assert call.head
        if call.head.status != 101:
            await web_requests.send_stream(exchange, call)
            return
        headers, _ = web_requests.response_headers(exchange, call.head)
        if call.head.subprotocol:
            headers.append((b"sec-websocket-protocol", "".join(call.head.subprotocol.split()).encode()))
        self._socket = WebSocket(
            exchange, self._handshake, headers, self._upload, self._make_room, self._on_change
        )
        call.on_change = self._on_change
        self._on_change()

    def _on_change(self) -> None:
        """Attend to whatever is new: credit to upload, messages to send, room to send them, or the end."""
        assert self._socket
        if self._paused and self._call.credit > 0:
            self._paused = False
            self._reservation.hold(min(self._reservation.held, self._socket.unfinished))
            self._socket.resume()
        if not self._is_sending:
            self._is_sending = True
            self._exchange.connection.loop.call_soon(self._send)  # after the rest of the link's batch

    def _send(self) -> None:
        """The first step takes no turn, since the batch that brought its messages already did."""
        if self._send_some():
            turns.later(self._send_some, self._queue)

    def _send_some(self) -> bool:
        call, socket, exchange = self._call, self._socket, self._exchange
        assert socket
        self._is_sending = not (exchange.closed or exchange.connection.blocked)
        if self._is_sending:
            if not socket.outbox:
                socket.outbox.extend(call.take_items())
            socket.send_some()
            if not (socket.outbox or exchange.closed or exchange.connection.blocked):
                call.return_credit()
                self._is_sending = call.has_items
                if call.done and not call.has_items:
                    self._close(socket)
        return self._is_sending

    def _close(self, socket: WebSocket) -> None:
        call = self._call
        if call.error:  # "Service restart" tells a client to connect again
            is_lost = call.error.reason == "worker_lost"
            socket.close(CloseCode.SERVICE_RESTART if is_lost else CloseCode.INTERNAL_ERROR)
        elif not call.close_code:  # the app returned without closing
            self._exchange.cut()
        else:
            try:
                socket.close(call.close_code, call.reply.decode())
            except ProtocolError as error:
                message = "call %s closed its WebSocket badly: %s"
                log.error(message, call.call_id, error, extra={"app": call.queue.name})
                socket.close(CloseCode.INTERNAL_ERROR)

    def _make_room(self, size: int) -> bool:
        """Reserve room for a message.

        While paused, the last one may still be on the link, so never shrink.
        """
        size = size if size > SMALL else 0
        try:
            if size > self._reservation.held or not self._paused:
                self._reservation.hold(size)
        except CallError:
            return False
        return True

    def _upload(self, message: bytes, is_text: bool) -> None:
        self._call.upload(message, text=is_text)
        if self._call.credit <= 0 and not self._paused and self._socket:
            self._paused = True
            self._socket.pause()

    def _on_close(self) -> None:
        self._reservation.free()
        self._call.on_change = None
        if self._socket:
            self._socket.outbox.clear()
            web_requests.leave(self._call, *self._socket.ending)
        else:
            web_requests.leave(self._call, CloseCode.ABNORMAL_CLOSURE)
