"""ASGI requests and WebSockets, as calls on the link. Where ASGI leaves a choice, this follows uvicorn."""

import asyncio
import functools
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from app_protos import link_pb2 as wire
from app_protos.formats import headers
from app_protos.formats.web_request import Request
from app_protos.link_pb2 import Frame
from app_protos.transport.link import FRAME_COST
from app_worker.routes import route_readers
from app_worker.runtime.adapters.streaming import ReceivingCall
from app_worker.runtime.link_call import CallHost, LinkCall
from app_worker.threads import hooks

Message = Mapping[str, Any]

_BAD_NAME = re.compile(rb"[^\w!#$%&'*+.^`|~/?-]")
_BAD_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_DISCONNECT_SECONDS = 0.02
_ROUTE_BY_ROOT_PATH = frozenset({"starlette", "django", "quart", "litestar"})


class ClientDisconnected(OSError):
    """Raised by a WebSocket's `send` once the client has gone."""


class _PrefixedScope(dict[str, Any]):
    """The scope of a request under `/APP/`, for a framework that routes by `root_path`.

    Middleware may overwrite `root_path`, for a proxy in front. The framework could then no longer strip our
    prefix from the path, so this class strips it at that moment.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "root_path":
            _replace_prefix(self, value)
        dict.__setitem__(self, key, value)

    def copy(self) -> "_PrefixedScope":
        return _PrefixedScope(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy` and `pickle`, which would otherwise set the items one by one."""
        return _PrefixedScope, (dict(self),)


def _replace_prefix(scope: dict[str, Any], own_prefix: str) -> None:
    """Take our prefix out of the scope, unless the app's own prefix covers it."""
    if own_prefix and f"{scope['path']}/".startswith(f"{own_prefix.rstrip('/') or own_prefix}/"):
        return
    prefix = scope.get("root_path", "")
    path, raw_path = scope["path"].removeprefix(prefix), scope["raw_path"].removeprefix(prefix.encode())
    scope.update(path=path or "/", raw_path=raw_path or b"/", root_path="")


@functools.cache
def _prefix_habits(host: CallHost) -> tuple[str, bool]:
    """The prefix that the app is set to use, if any, and whether its framework routes by `root_path`."""
    return route_readers.own_prefix(host.app.asgi), not _ROUTE_BY_ROOT_PATH.isdisjoint(sys.modules)


def _make_scope(request: Request, packed_headers: bytes, host: CallHost) -> dict[str, Any]:
    path = request.raw_path
    scope: dict[str, Any] = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": request.http_version,
        "server": (request.server_host, int(request.server_port) if request.server_port else None),
        "client": (request.client_host, int(request.client_port)) if request.client_host else None,
        "scheme": request.scheme,
        "method": request.method,
        "root_path": request.root_path,
        "path": unquote(path) if "%" in path else path,
        "raw_path": path.encode(),
        "query_string": request.query.encode("latin-1"),
        "headers": headers.unpack(packed_headers),
        "state": host.asgi_state.copy(),
    }
    if not request.root_path:
        return scope
    own_prefix, routes_by_root_path = _prefix_habits(host)
    if own_prefix:
        _replace_prefix(scope, own_prefix)
        return scope
    return _PrefixedScope(scope) if routes_by_root_path else scope  # compiled frameworks need a plain dict


def _send_held_heads(host: CallHost) -> None:
    held, host.held_heads = host.held_heads, []
    for send in held:
        send()


class _AsgiCall(ReceivingCall):
    def __init__(self, host: CallHost, frame: Frame, request: Request) -> None:
        LinkCall.__init__(self, host, frame, b"", request.route)
        self.scope = _make_scope(request, self.headers, host)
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
            hooks.strand_anyio_threads(self)
        else:  # some frameworks now cancel the view, which would lose its stack
            self.host.stacks.remember_wait(self)

    def _start_response(self, message: Message) -> None:
        if not 100 <= (status := message["status"]) < 600:
            raise RuntimeError(f"Invalid HTTP status code {status}.")
        self._status, self._head = int(status), _pack(message.get("headers", ()))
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
            for at in range(0, len(body), self.largest_piece):
                if not self._client_gone:
                    await self.emit(bytes(body[at : at + self.largest_piece]))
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


class HttpCall(_AsgiCall):
    def __init__(self, host: CallHost, frame: Frame, payload: bytes, request: Request) -> None:
        _AsgiCall.__init__(self, host, frame, request)
        more = frame.more_body
        self.input_requested = self._has_body = not more
        if payload or not more:
            self._inbox.append(({"type": "http.request", "body": payload, "more_body": more}, 0))

    async def serve(self) -> None:
        await self._run_app()
        if self._client_gone:
            self.answer(completed=self.completed)
        elif not self.answered and not self.cancelled:
            step = "completing" if self._responding else "starting"
            raise RuntimeError(f"ASGI callable returned without {step} response.")

    def interrupt(self) -> None:
        """Cancel the call, but first send a disconnect to an app that is listening for one.

        Django then cancels its view and closes its connections. Cancellation alone would leave the view's
        task running.
        """
        if self._has_body and not self._disconnect:
            self._disconnect = {"type": "http.disconnect"}
            if self._changed:
                self.wake()
                self.host.loop.call_later(_DISCONNECT_SECONDS, super().interrupt)
                return
        super().interrupt()

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
            message = {"type": "http.request", "body": payload, "more_body": frame.more_body}
            self._inbox.append((message, len(payload) + FRAME_COST))
            self._has_body = not frame.more_body
            self.deadline = self.deadline and frame.deadline  # each piece starts the timeout again
        elif frame.kind == wire.DISCONNECT:
            if self._entered:  # a call that has not begun still gets its body, though its client left
                self._inbox.clear()
            self._client_left({"type": "http.disconnect"})
        super().receive(frame, payload)

    async def asgi_send(self, message: Message) -> None:
        kind = message["type"]
        if self.answered:
            if not self._client_gone:
                raise RuntimeError(
                    f"Unexpected ASGI message '{kind}' sent, after response already completed."
                )
        elif kind != (expected := "http.response.body" if self._responding else "http.response.start"):
            raise RuntimeError(f"Expected ASGI message '{expected}', but got '{kind}'.")
        elif self._responding:
            await self._send_body(message, {"type": "http.disconnect"})
        else:
            self._start_response(message)


class WebSocketCall(_AsgiCall):
    _accepted = False

    def __init__(self, host: CallHost, frame: Frame, payload: bytes, request: Request) -> None:
        super().__init__(host, frame, request)
        del self.scope["method"]
        self.scope.update(
            type="websocket",
            asgi={"version": "3.0", "spec_version": "2.4"},
            subprotocols=request.subprotocols.split(",") if request.subprotocols else [],
            extensions={"websocket.http.response": {}},
        )
        self._inbox.append(({"type": "websocket.connect"}, 0))

    async def serve(self) -> None:
        await self._run_app()
        if not (self._responding or self._client_gone or self.answered or self.cancelled):
            raise RuntimeError("ASGI callable returned without completing handshake.")
        self.answer()

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DATA and not self.answered:
            content = {"text": payload.decode()} if frame.text else {"bytes": payload}
            self._inbox.append(({"type": "websocket.receive", **content}, len(payload) + FRAME_COST))
        elif frame.kind == wire.DISCONNECT:
            self._granted = True
            self._client_left(
                {"type": "websocket.disconnect", "code": frame.status, "reason": payload.decode()}
            )
        super().receive(frame, payload)

    async def asgi_send(self, message: Message) -> None:
        kind = message["type"]
        if self._client_gone:
            raise ClientDisconnected
        if self.answered:
            raise RuntimeError(f"Unexpected ASGI message '{kind}', after sending 'websocket.close'.")
        if kind == "websocket.send" and self._accepted:
            if message.get("bytes") is not None:
                await self.emit(bytes(message["bytes"]))
            elif message.get("text") is not None:
                await self.emit(message["text"].encode(), text=True)
        elif kind == "websocket.close" and self._accepted == self._responding:
            code, reason = message.get("code", 1000), message.get("reason") or ""
            closed = {
                "type": "websocket.disconnect",
                "code": code if self._accepted else 1006,
                "reason": reason,
            }
            self._finish(closed, reason.encode(), code)
        elif kind == "websocket.accept" and not self._responding:
            self._accepted = self._responding = True
            packed = _pack(message.get("headers", ()))
            await self.emit(b"", status=101, headers=packed, subprotocol=message.get("subprotocol"))
        elif kind == "websocket.http.response.start" and not self._responding:
            self._start_response(message)
        elif kind == "websocket.http.response.body" and self._responding and not self._accepted:
            await self._send_body(message, {"type": "websocket.disconnect", "code": 1006})
        else:
            raise RuntimeError(f"Unexpected ASGI message '{kind}' at this point of a WebSocket.")


def _pack(pairs: Iterable[Iterable[bytes]]) -> bytes:
    parts: list[bytes] = []
    for name, value in pairs:
        parts += _response_name(bytes(name)), value
    if _BAD_VALUE.search(b"".join(parts)):
        raise RuntimeError("Invalid HTTP header value.")
    return b"\n".join(parts)


@functools.lru_cache(512)
def _response_name(name: bytes) -> bytes:
    if _BAD_NAME.search(name):
        raise RuntimeError("Invalid HTTP header name.")
    return name.lower()
