"""The HTTP door: `POST /APP/HANDLER` calls a handler, and all else under `/APP/` is the ASGI app's."""

import asyncio
import json
from base64 import b64encode

from app_protos import gateway_pb2, headers
from app_protos.errors import CallError
from app_supervisor.doors import openapi
from app_supervisor.doors.access import Access, host_name
from app_supervisor.doors.asgi import Relay
from app_supervisor.doors.http_server import JSON, Connection, Receive, Scope, Send, refuse, respond
from app_supervisor.keeping.apps import Apps
from app_supervisor.routing.admission import HEADERS_LIMIT
from app_supervisor.routing.call import Call, Kind, parse_timeout
from app_supervisor.routing.route import Route
from app_supervisor.routing.router import unknown_app

_CONTENT_TYPES = {
    gateway_pb2.JSON: JSON,
    gateway_pb2.BYTES: b"application/octet-stream",
    gateway_pb2.PROTOBUF: b"application/x-protobuf",
}


class HttpDoor:
    def __init__(self, apps: Apps, access: Access, relay: Relay) -> None:
        self._apps = apps
        self._router = apps.router
        self._access = access
        self._relay = relay

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(scope, receive, send)
        except CallError as error:
            await refuse(scope, send, error.with_traceback(None))
        finally:
            scope["state"]["connection"].on_lost = None

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, path = dict(scope["headers"]), scope["path"]
        route = self._router.hosts.get(host_name(given.get(b"host", b""))) if self._router.hosts else None
        if by_host := route is not None:
            app, slash, rest = "", "/", path[1:]
        else:
            app, slash, rest = path[1:].partition("/")
            route = self._router.routes.get(app)
        if checked := route is None or route.settings.auth == "door":
            self._admit(scope, given, by_host)
        elif self._access.is_door_token(given.get(b"authorization", b"")):
            _hide_authorization(scope)
        if route is None:
            if path != "/openapi.json":
                raise unknown_app(app)
            await respond(send, 200, JSON, await openapi.document(list(self._apps.keepers.values())))
            return
        waited_since = await _learn_handlers(route, scope, given) if route.catalog is None else 0
        targets, is_post = route.catalog.handlers if route.catalog else {}, scope.get("method") == "POST"
        if route.catalog and route.catalog.has_web_app and not (is_post and rest in targets):
            await self._relay(route, scope, receive, send, given, app, bool(slash))
            return
        if not checked:
            self._admit(scope, given, by_host)
        if is_post:
            await _call_handler(route, rest, scope, receive, send, given, waited_since)
        elif rest == "openapi.json":
            await respond(send, 200, JSON, await openapi.document([self._apps.keeper(route.name)]))
        elif rest in targets:
            await refuse(scope, send, CallError("invalid_request", "a handler is called with POST"), 405)
        else:
            raise CallError("unknown_handler", f"nothing is at this path; try POST /{route.name}/HANDLER")

    def _admit(self, scope: Scope, given: dict[bytes, bytes], by_host: bool) -> None:
        self._access.check_http(given, by_host)
        if self._access.door_tokens:
            _hide_authorization(scope)


def _hide_authorization(scope: Scope) -> None:
    scope["headers"] = [pair for pair in scope["headers"] if pair[0] != b"authorization"]


async def _learn_handlers(route: Route, scope: Scope, given: dict[bytes, bytes]) -> float:
    """Nobody knows whether a path is a handler's until the app has started. Returns when the wait began."""
    probe = Call(
        Kind.PROBE,
        "",
        b"",
        b"",
        timeout=parse_timeout(given[b"call-timeout"]) if b"call-timeout" in given else 0,
    )
    route.submit(probe)
    try:
        await probe.begun()
    finally:
        probe.close()
    return probe.arrived


async def _call_handler(
    route: Route,
    handler: str,
    scope: Scope,
    receive: Receive,
    send: Send,
    given: dict[bytes, bytes],
    since: float,
) -> None:
    call = Call(Kind.STREAM, handler, b"", headers.pack(scope["headers"]))
    if b"call-timeout" in given:
        call.timeout = parse_timeout(given[b"call-timeout"])
    if b"call-key" in given:
        call.key = given[b"call-key"].decode(errors="backslashreplace")
    length = int(given.get(b"content-length", 0))
    if length > HEADERS_LIMIT and (error := route.admission.check_size(length)):  # before any of it is read
        route.refuse(call, error)
    elif (message := await receive())["type"] == "http.disconnect":
        return
    else:
        call.payload = message["body"]
        if not message["more_body"] or await _read_rest(route, call, receive):
            call.arrived = since or call.arrived
            route.submit(call)
    connection: Connection = scope["state"]["connection"]
    connection.watch(call.close)
    try:
        await call.begun()
        assert call.target
        if call.target.streams:
            await _stream(call, send, call.target.encoding == gateway_pb2.JSON)
        else:
            kind = _CONTENT_TYPES[call.target.encoding]
            await respond(send, 200, kind, call.reply, (b"call-id", call.call_id.encode()))
    finally:
        call.close()


async def _read_rest(route: Route, call: Call, receive: Receive) -> bool:
    """The body is on the app's account as it comes in. False if the call has been refused."""
    pieces, size = [call.payload], len(call.payload)
    error, more = None, True
    route.buffer.hold(call, size)
    try:
        while more and not error:
            async with asyncio.timeout(route.settings.timeout):
                message = await receive()
            if message["type"] == "http.disconnect":
                error = CallError("cancelled", "the client left as it sent its request")
            elif not (error := route.admission.check_size(size + len(message["body"]), held=size)):
                pieces.append(message["body"])
                more = message["more_body"]
                size += len(pieces[-1])
                route.buffer.hold(call, len(pieces[-1]))
    except TimeoutError:
        error = CallError("deadline_exceeded", "the app's default timeout passed with the body unfinished")
    finally:
        route.buffer.release(call, size)
    if error:
        route.refuse(call, error)
    else:
        call.payload = b"".join(pieces)
    return not error


async def _stream(call: Call, send: Send, is_json: bool) -> None:
    head = [(b"content-type", b"application/x-ndjson"), (b"call-id", call.call_id.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": head})
    last = b""
    try:
        while items := await call.items():
            values = items if is_json else [b'"%b"' % b64encode(item) for item in items]  # type: ignore[arg-type]
            body = b"".join([b'{"result":%b}\n' % value for value in values])  # type: ignore[str-format]
            await send({"type": "http.response.body", "body": body, "more_body": True})
    except CallError as error:
        last = json.dumps({"error": error.as_json()}).encode() + b"\n"
    await send({"type": "http.response.body", "body": last})
