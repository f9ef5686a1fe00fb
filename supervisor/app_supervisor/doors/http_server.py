"""uvicorn, on our loop and our socket, and the little that the HTTP doors share."""

import asyncio
import contextlib
import json
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from app_protos.errors import CallError
from app_protos.headers import Headers
from app_supervisor.config.values import split_address
from app_supervisor.doors.access import with_port
from app_supervisor.folders import InUseError
from app_supervisor.routing.admission import HEADERS_LIMIT

Scope = Any
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

JSON = b"application/json"
_PIECE = 256 * 1024


class Connection(HttpToolsProtocol):
    """Is `scope["state"]["connection"]`. By ASGI alone, each call would need a task to see its client go."""

    on_lost: Callable[[], None] | None = None
    lost = False
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {"connection": self}
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost = True
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is not None and self.cycle.scope is self.scope:
            self._head_bytes = 0
            return
        # httptools would take a head of any size. Its first read may be mostly the last request's body.
        self._head_bytes += len(data) if self._head_bytes else 1
        if self._head_bytes > HEADERS_LIMIT and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are past the limit of {HEADERS_LIMIT} bytes.")

    def watch(self, on_lost: Callable[[], None]) -> None:
        self.on_lost = on_lost
        if self.lost:
            on_lost()

    def cut(self) -> None:
        """The only way to say that a response that has begun is not whole."""
        self.cycle.disconnected = True
        self.transport.close()


class Listener(uvicorn.Server):
    def __init__(
        self, key: str, address: str, app: Any, tls: ssl.SSLContext | None = None, delay: float = 0
    ) -> None:
        host, port = split_address(address)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            why = (error.strerror or str(error)).partition(" (while")[0]
            raise InUseError(f"server.{key}: can't listen on {address}: {why}") from None
        self.address = with_port(address, self._socket.getsockname()[1])
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="websockets-sansio",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=16384,
            timeout_keep_alive=75,  # longer than a load balancer's, so that it is not we who close first
            timeout_lame_duck=delay,  # type: ignore[arg-type]
            workers=1,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def run_until_told(self) -> None:
        await self.serve([self._socket])


class _Held(list[bytes]):
    """Stands in for a transport."""

    closed = False
    write = list.append

    def close(self) -> None:
        self.closed = True


async def send_whole(send: Send, status: int, headers: Headers, body: bytes) -> None:
    """In one packet. uvicorn would write the head and the body apart, and a write is a fifth of a call."""
    cycle: Any = getattr(send, "__self__", None)
    if joined := isinstance(cycle, RequestResponseCycle) and not cycle.flow.write_paused:
        transport = cycle.transport
        cycle.transport = held = _Held()  # type: ignore[assignment]
    try:
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
    finally:
        if joined:
            cycle.transport = transport
            if held:
                transport.write(b"".join(held))
            if held.closed:
                transport.close()


async def respond(send: Send, status: int, kind: bytes, body: bytes, *more: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *more]
    if len(body) <= _PIECE:
        await send_whole(send, status, headers, body)
        return
    await send({"type": "http.response.start", "status": status, "headers": headers})
    # In pieces, so that a slow reader's reply stays on its app's account.
    for at in range(0, len(body), _PIECE):
        await send(
            {
                "type": "http.response.body",
                "body": body[at : at + _PIECE],
                "more_body": at + _PIECE < len(body),
            }
        )


async def refuse(scope: Scope, send: Send, error: CallError, status: int = 0) -> None:
    async def deny(message: Any) -> None:
        await send(message | {"type": f"websocket.{message['type']}"})

    more = {401: [(b"www-authenticate", b"Bearer")], 405: [(b"allow", b"POST")]}.get(
        status or error.http_status, []
    )
    body = json.dumps(error.as_json()).encode()
    await respond(send if scope["type"] == "http" else deny, status or error.http_status, JSON, body, *more)
