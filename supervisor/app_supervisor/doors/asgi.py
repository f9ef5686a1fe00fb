"""Carry an ASGI app's requests and WebSockets between uvicorn and the link."""

import asyncio
import contextlib
import logging
from typing import Any

from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from app_protos import headers
from app_protos.errors import CallError
from app_protos.link_pb2 import Request
from app_supervisor.doors.http_server import Connection, Receive, Scope, Send, respond, send_whole
from app_supervisor.routing.call import Call, Kind, Owner
from app_supervisor.routing.route import Route

log = logging.getLogger("app_supervisor")

_SMALL_BODY = 64 * 1024  # goes with its request, in one frame


class Relay:
    def __init__(self, proxies: tuple[str, ...]) -> None:
        async def nothing(*_: Any) -> None:
            """The middleware's work is to change the scope."""

        self._believe_proxy: Any = ProxyHeadersMiddleware(nothing, list(proxies))

    async def __call__(
        self,
        route: Route,
        scope: Scope,
        receive: Receive,
        send: Send,
        given: dict[bytes, bytes],
        app: str,
        slash: bool,
    ) -> None:
        """`app` is the path's first part, or nothing for a request that its Host routed."""
        is_http = scope["type"] == "http"
        if is_http and not slash:
            query = scope["query_string"]
            await respond(
                send,
                307,
                b"text/plain",
                b"",
                (b"location", b"/%b/%b" % (app.encode(), query and b"?" + query)),
            )
            return
        if b"x-forwarded-for" in given or b"x-forwarded-proto" in given:
            await self._believe_proxy(scope, receive, send)
        call = Call(Kind.HTTP if is_http else Kind.WEBSOCKET, "", b"", headers.pack(scope["headers"]))
        request = call.request = Request()
        request.scheme = scope["scheme"]
        request.http_version = scope["http_version"]
        request.root_path = app and f"/{app}"
        request.raw_path = scope["raw_path"]
        request.query = scope["query_string"]
        request.client_host, request.client_port = scope["client"] or ("", 0)
        request.server_host, request.server_port = scope["server"] or ("", 0)
        if is_http:
            request.method = scope["method"]
            await _request(route, call, scope["state"]["connection"], receive, send, given)
        else:
            request.subprotocols.extend(scope["subprotocols"])
            await _websocket(route, call, receive, send)


async def _request(
    route: Route, call: Call, connection: Connection, receive: Receive, send: Send, given: dict[bytes, bytes]
) -> None:
    length = int(given.get(b"content-length", 0))
    call.more_body = (
        length > _SMALL_BODY or b"transfer-encoding" in given or (length > 0 and b"expect" in given)
    )
    if length > route.settings.max_body:
        route.refuse(call, _too_large(route))
    else:
        while len(call.payload) < length and not call.more_body:
            if (message := await receive())["type"] == "http.disconnect":
                return
            call.payload += message["body"]
        route.submit(call)
    connection.watch(call.disconnect)
    uploading = asyncio.create_task(_upload(call, receive)) if call.more_body else None
    try:
        await call.begun()
        try:
            await _respond(call, send, "http")
        except CallError:
            connection.cut()
        except (RuntimeError, ValueError) as error:  # such as a body that belies its Content-Length
            log.error("call %s sent a bad response: %s", call.call_id, error, extra={"app": route.name})
            connection.cut()
    finally:
        if uploading:
            uploading.cancel()
        call.close()


async def _upload(call: Call, receive: Receive) -> None:
    total, more = 0, True
    while more and await call.invited() and (message := await receive())["type"] == "http.request":
        total, more = total + len(message["body"]), message["more_body"]
        if total > call.route.settings.max_body:
            call.route.cancel(call, _too_large(call.route))
        call.upload(message["body"], more_body=more)


def _too_large(route: Owner) -> CallError:
    return CallError("too_large", f"the body is larger than max_body, {route.settings.max_body} bytes")


async def _respond(call: Call, send: Send, kind: str) -> None:
    if call.head is None:  # its client had gone, and the app said nothing
        return
    status, head = call.head.status, headers.unpack(call.head.headers)
    if kind == "http" and not call.began_at:
        await send_whole(send, status, head, call.reply)
        return
    await send({"type": f"{kind}.response.start", "status": status, "headers": head})
    body = f"{kind}.response.body"
    while call.began_at and (items := await call.items()):
        await send({"type": body, "body": b"".join(items), "more_body": True})  # type: ignore[arg-type]
    await send({"type": body, "body": call.reply})


async def _websocket(route: Route, call: Call, receive: Receive, send: Send) -> None:
    await receive()  # websocket.connect
    route.submit(call)
    listening = asyncio.create_task(_listen(call, receive))

    async def send_if_open(message: Any) -> None:
        if not call.left:
            try:
                await send(message)
            except (OSError, RuntimeError):  # closed, by the client or by a shutdown
                await asyncio.wait([listening], timeout=0.05)  # it has the last messages, and the code
                call.disconnect(1006)

    try:
        await call.begun()
        if call.head and call.head.status == 101:
            await _converse(call, send_if_open)
        elif call.head:
            with contextlib.suppress(CallError):
                await _respond(call, send_if_open, "websocket.http")
        else:
            await send_if_open({"type": "websocket.close"})
    except CallError:
        if not call.left:
            raise
    finally:
        listening.cancel()
        call.close()


async def _listen(call: Call, receive: Receive) -> None:
    while (message := await receive())["type"] == "websocket.receive":
        await call.invited()
        text = message.get("text")
        call.upload(message["bytes"] if text is None else text.encode(), text=text is not None)
    call.disconnect(message["code"], message.get("reason", ""))


async def _converse(call: Call, send: Send) -> None:
    assert call.head
    accepted = {"headers": headers.unpack(call.head.headers), "subprotocol": call.head.subprotocol or None}
    await send({"type": "websocket.accept", **accepted})
    try:
        while items := await call.items():
            for item in items:
                await send({"type": "websocket.send", "text" if isinstance(item, str) else "bytes": item})
    except CallError as error:
        # 1012 is "service restart", which tells a client to connect again.
        await send({"type": "websocket.close", "code": 1012 if error.reason == "worker_lost" else 1011})
    else:
        if call.close_code:
            await send({"type": "websocket.close", "code": call.close_code, "reason": call.reply.decode()})
