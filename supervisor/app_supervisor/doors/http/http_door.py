"""The HTTP door: `POST /APP/HANDLER` calls a handler, and all else under `/APP/` is the hosted web app's."""

import json
from base64 import b64encode
from functools import cached_property, partial
from io import BytesIO
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import unquote

import httptools

from app_protos import gateway_pb2
from app_protos.errors import CallError
from app_protos.formats import headers
from app_protos.formats.web_request import Request
from app_supervisor.doors import delivery
from app_supervisor.doors.access import Access, host_name
from app_supervisor.doors.http import openapi, web_requests
from app_supervisor.doors.http.replies import JSON, refuse, respond
from app_supervisor.doors.http.web_sockets import WebSocketRelay
from app_supervisor.doors.net.exchange import Exchange, content_length
from app_supervisor.doors.net.http1 import Http1Exchange
from app_supervisor.doors.net.listener import Capacity
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import HTTP, STREAM, Call, CallKind, parse_timeout
from app_supervisor.routing.calls.deadlines import path_timeout
from app_supervisor.routing.router import unknown_app

if TYPE_CHECKING:
    from app_supervisor.doors.static.static_door import StaticDoor

_CONTENT_TYPES = {
    gateway_pb2.JSON: JSON,
    gateway_pb2.BYTES: b"application/octet-stream",
    gateway_pb2.PROTOBUF: b"application/x-protobuf",
}


def split_target(exchange: Exchange) -> tuple[str, bytes, str]:
    """The path as it was sent, the query, and the path decoded. Raises CallError for a malformed request."""
    if exchange.malformed:
        raise exchange.malformed
    try:
        url = httptools.parse_url(exchange.target)
        path = (url.path or b"/").decode("ascii")
    except (httptools.HttpParserInvalidURLError, UnicodeDecodeError):
        raise CallError("invalid_request", "the request's target is not a valid URL") from None
    return path, url.query or b"", unquote(path) if "%" in path else path


class HttpDoor:
    def __init__(self, apps: Apps, access: Access, descriptors: Capacity) -> None:
        self._apps = apps
        self._router = apps.router
        self._access = access
        self._proxies = access.proxies
        self._descriptors = descriptors

    @cached_property
    def _static(self) -> "StaticDoor":
        from app_supervisor.doors.static.static_door import StaticDoor

        return StaticDoor(self._descriptors)

    def serve(self, exchange: Exchange, waited_since: float = 0, own: AppQueue | None = None) -> None:
        """Serve a request. One that had to wait for a disk, or for its app, comes again with `waited_since`.

        On an app's `own` listener there is nothing but that app's web routes.
        """
        exchange.on_error = refuse
        _, _, path = target = split_target(exchange)
        given, hosts = dict(exchange.headers), self._router.hosts
        queue = own or (hosts.get(host_name(given.get(b"host", b""))) if hosts else None)
        if by_host := queue is not None:
            app, rest = "", path[1:]
        else:
            app, _, rest = path[1:].partition("/")
            queue = self._router.queues.get(app)
        exchange.app = queue.name if queue else ""
        if queue is None:
            self._access.check_handler_request(given, by_host)
            if path != "/openapi.json":
                raise unknown_app(app)
            exchange.run(_describe(exchange, list(self._apps.keepers.values())))
            return
        if self._access.door_tokens and queue.settings.auth == "door":
            self._access.check_door_token(given)
        if queue.settings.static and not waited_since and _may_be_for_a_file(exchange):
            to_app = partial(self.serve, exchange, monotonic(), own)
            if self._static.serve(exchange, queue, f"/{rest}", given, to_app):
                return
        if (catalog := queue.catalog) is None:
            timeouts = queue.settings.timeouts
            configured = path_timeout(f"/{rest}".encode(), timeouts) or timeouts.get(rest, 0)
            exchange.run(self._wait_for_start(exchange, queue, given, configured, own))
            return
        if self._access.door_tokens and self._access.is_door_token(given.get(b"authorization", b"")):
            exchange.headers = [pair for pair in exchange.headers if pair[0] != b"authorization"]
        is_post = exchange.method == b"POST" and not exchange.asks_for_websocket
        if catalog.has_web_app and (own or not (is_post and rest in catalog.handlers)):
            self._relay(exchange, queue, given, app and f"/{app}", target, waited_since)
            return
        if own:
            raise CallError("unknown_handler", "this app has no web routes")
        self._access.check_handler_request(given, by_host)
        if is_post:
            real_client = self._proxies.client_of(exchange) if b"x-forwarded-for" in given else ""
            _call_handler(exchange, queue, rest, given, waited_since, real_client)
        elif rest == "openapi.json":
            exchange.run(_describe(exchange, [self._apps.keeper(queue.name)]))
        elif rest in catalog.handlers:
            refuse(exchange, CallError("invalid_request", "a handler is called with POST"), 405)
        else:
            raise CallError("unknown_handler", f"nothing is at this path; try POST /{queue.name}/HANDLER")

    async def _wait_for_start(
        self,
        exchange: Exchange,
        queue: AppQueue,
        given: dict[bytes, bytes],
        configured: float,
        own: AppQueue | None,
    ) -> None:
        """Wait for the app's first start, which shows whether the path is a handler's, and serve it then."""
        probe = Call(CallKind.PROBE, "", b"", b"", timeout=_timeout(given))
        probe.door, probe.client = "http", exchange.connection.client[0]
        probe.method, probe.configured_timeout = exchange.method.decode("latin-1"), configured
        with delivery.Reservation(exchange, queue) as reservation:
            reservation.hold(exchange.unread if exchange.complete else exchange.window)
            queue.submit(probe)
            try:
                await probe.begun()
            finally:
                probe.close()
        self.serve(exchange, probe.arrived, own)

    def _relay(
        self,
        exchange: Exchange,
        queue: AppQueue,
        given: dict[bytes, bytes],
        root: str,
        target: tuple[str, bytes, str],
        waited_since: float,
    ) -> None:
        raw_path, query, path = target
        connection, is_websocket = exchange.connection, exchange.asks_for_websocket
        if is_websocket:
            kind, method, scheme = CallKind.WEBSOCKET, "", "wss" if connection.is_secure else "ws"
        else:
            kind, method, scheme = HTTP, exchange.method.decode(), "https" if connection.is_secure else "http"
        if not root and queue.settings.root_path:
            root = queue.settings.root_path
            raw_path, path = root + raw_path, root + path
        request = Request(
            method, raw_path, query.decode("latin-1"), root, scheme, exchange.version, *connection.addresses
        )
        assert queue.catalog
        if queue.catalog.is_wsgi:
            self._proxies.apply_for_wsgi(request, exchange, given, queue.settings.env)
        elif b"x-forwarded-for" in given or b"x-forwarded-proto" in given:
            self._proxies.apply(request, exchange.headers)
        call = Call(kind, "", b"", headers.pack(exchange.headers))
        call.request, call.path = request, path.encode()[len(request.root_path) :] or b"/"
        if b"x-forwarded-for" in given:
            call.real_client = request.client_host
        if b"call-key" in given or b"call-timeout" in given:
            call.key, call.timeout = _key(given), _timeout(given)
        call.door, call.last_pids = "http", connection.last_pids
        if waited_since:
            call.arrived = waited_since
        if is_websocket and isinstance(exchange, Http1Exchange):
            WebSocketRelay(exchange, queue, call).open()
        else:
            web_requests.relay(exchange, queue, call, given)


def _may_be_for_a_file(exchange: Exchange) -> bool:
    return exchange.method in (b"GET", b"HEAD") and not exchange.asks_for_websocket


async def _describe(exchange: Exchange, keepers: list[Keeper]) -> None:
    exchange.discard_body()
    respond(exchange, 200, JSON, await openapi.document(keepers))


def _key(given: dict[bytes, bytes]) -> str:
    return given[b"call-key"].decode(errors="backslashreplace") if b"call-key" in given else ""


def _timeout(given: dict[bytes, bytes]) -> float:
    return parse_timeout(given[b"call-timeout"]) if b"call-timeout" in given else 0


def _call_handler(
    exchange: Exchange,
    queue: AppQueue,
    handler: str,
    given: dict[bytes, bytes],
    waited_since: float,
    real_client: str,
) -> None:
    call = Call(STREAM, handler, b"", headers.pack(exchange.headers), _key(given), _timeout(given))
    call.door, call.real_client = "http", real_client
    if waited_since:
        call.arrived = waited_since
    if exchange.complete:
        call.payload = exchange.take()
        delivery.submit(exchange, queue, call)
        delivery.deliver(exchange, call, _send_reply, _send_lines)
    else:
        exchange.run(_read_payload(exchange, queue, call, content_length(given) or 0))


async def _read_payload(exchange: Exchange, queue: AppQueue, call: Call, length: int) -> None:
    """Read and submit a payload. A known length is admitted up front, and otherwise each piece is."""
    refusal = None
    try:
        with delivery.Reservation(exchange, queue) as reservation, BytesIO() as payload:
            reservation.expect_payload(length)
            while piece := await exchange.read():
                if (size := payload.tell() + len(piece)) > length:
                    reservation.expect_payload(size)
                payload.write(piece)
            call.payload = payload.getvalue()
    except CallError as error:
        refusal = error.with_traceback(None)
        exchange.discard_body()
    delivery.submit(exchange, queue, call, refusal)
    delivery.deliver(exchange, call, _send_reply, _send_lines)


def _send_reply(exchange: Exchange, call: Call) -> None:
    assert call.endpoint
    if call.endpoint.streams:  # a stream that ended with no items
        exchange.run(_send_lines(exchange, call))
    else:
        respond(exchange, 200, _CONTENT_TYPES[call.endpoint.encoding], call.reply)


async def _send_lines(exchange: Exchange, call: Call) -> None:
    assert call.endpoint
    is_json = call.endpoint.encoding == gateway_pb2.JSON

    def write(items: list[bytes]) -> None:
        values = items if is_json else [b'"%b"' % b64encode(item) for item in items]
        exchange.write(b"".join([b'{"result":%b}\n' % value for value in values]))

    exchange.start(200, [(b"content-type", b"application/x-ndjson"), (b"call-id", exchange.call_id)])
    try:
        await delivery.write_items(exchange, call, write)
    except CallError as error:
        exchange.end(json.dumps({"error": error.as_json()}).encode() + b"\n")
    else:
        exchange.end()
