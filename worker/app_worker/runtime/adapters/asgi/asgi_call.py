"""What an ASGI app's HTTP requests and WebSockets have in common: `receive`, and sending a response."""

import asyncio
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from app_protos import link_pb2 as wire
from app_protos.formats.web_request import Request
from app_protos.link_pb2 import Frame
from app_protos.transport.link import FRAME_COST
from app_worker.runtime.adapters.asgi.scopes import make_scope
from app_worker.runtime.adapters.streaming import ReceivingCall
from app_worker.runtime.link_call import CallHost
from app_worker.runtime.patches import anyio_threads

Message = Mapping[str, Any]

_BAD_NAME = re.compile(rb"[^\w!#$%&'*+.^`|~/?-]")
_BAD_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class ClientDisconnected(OSError):
    """Raised by a WebSocket's `send` once the client has gone."""


def _send_held_heads(host: CallHost) -> None:
    held, host.held_heads = host.held_heads, []
    for send in held:
        send()


class AsgiCall(ReceivingCall):
    def __init__(self, host: CallHost, frame: Frame, request: Request) -> None:
        super().__init__(host, frame, b"", request.route)
        self.scope = make_scope(request, self.headers, host)
        self._inbox: deque[tuple[Message, int]] = deque()  # each message, with the credit that it took
        self._disconnect: Message | None = None  # what `receive` gives once the inbox is empty
        self._client_gone = False
        self._responding = False
        # The response's start, held back to go with its first body. The status is 0 while none is held.
        self._status = 0
        self._head = b""

    async def asgi_send(self, message: Message) -> None:
        raise NotImplementedError

    async def asgi_receive(self) -> Message:
        """The app's `receive`. `waits.py` matches this method's name."""
        while not self._inbox:
            if self._disconnect:
                return self._disconnect
            self.request_input()
            await self.wait_for_change()
        message, cost = self._inbox.popleft()
        if cost:
            self.consumed(cost)
        return message

    async def _run_app(self) -> None:
        assert self.host.app.asgi is not None
        self.begin()
        try:
            await self.host.app.asgi(self.scope, self.asgi_receive, self.asgi_send)
        except ClientDisconnected:
            pass
        finally:
            self._send_head()

    def _client_left(self, message: Message) -> None:
        self._disconnect, self._client_gone = message, True
        self.credit = 1 << 62  # nothing more is sent, so nothing should wait
        if self.answered:
            return
        if self._responding:  # nothing else tells anyio's threads that their stream has no reader
            anyio_threads.strand_threads_of(self)
        else:  # some frameworks now cancel the view, which would lose its stack
            self.host.stacks.remember_wait(self)

    def _start_response(self, message: Message) -> None:
        if not 100 <= (status := message["status"]) < 600:
            raise RuntimeError(f"Invalid HTTP status code {status}.")
        self._status, self._head = int(status), pack_headers(message.get("headers", ()))
        self._responding = True
        self.deadline = 0
        if not self.host.held_heads:
            self.host.loop.call_soon(_send_held_heads, self.host)
        self.host.held_heads.append(self._send_head)

    def _send_head(self) -> None:
        if self._status and not self.cancelled:
            self.credit -= FRAME_COST
            self._emitted = True
            self.host.link.send(self.number, wire.DATA, status=self._status, headers=self._head)
        self._status = 0

    async def _send_body(self, message: Message, disconnect: Message) -> None:
        body = message.get("body", b"")
        more = message.get("more_body", False)
        if more or len(body) > self.largest_piece:
            self._send_head()
            largest = self.largest_piece
            # A view saves a copy of each piece, but only `bytes` are sure not to change before they leave.
            whole = memoryview(body) if len(body) > largest and type(body) is bytes else body
            for at in range(0, len(whole), largest):
                if not self._client_gone:
                    piece = whole[at : at + largest]
                    await self.emit(bytes(piece) if whole is body else piece)
            body = b""
        if not more:
            status, self._status = self._status, 0
            self._finish(disconnect, bytes(body), status)
        elif self._client_gone:
            await asyncio.sleep(0)  # so that an app that sends for ever can't block the loop

    def _finish(self, disconnect: Message, payload: bytes, status: int) -> None:
        """Send the end of the response. The app may go on afterwards, with background tasks."""
        self._inbox.clear()
        self._disconnect = self._disconnect or disconnect
        self.answer(payload, True, status, self._head)


def pack_headers(pairs: Iterable[Iterable[bytes]]) -> bytes:
    parts: list[bytes] = []
    for name, value in pairs:
        if _BAD_NAME.search(name):
            raise RuntimeError("Invalid HTTP header name.")
        parts += bytes(name).lower(), value
    if _BAD_VALUE.search(b"".join(parts)):
        raise RuntimeError("Invalid HTTP header value.")
    return b"\n".join(parts)
