"""What an app's own listener serves: its web routes at `/`, and its gRPC services. Nothing else is there."""

from collections.abc import Callable
from functools import cached_property, partial

from app_protos.transport.http2_session import Fields
from app_supervisor.doors.access import Access
from app_supervisor.doors.grpc import grpc_door, health_service
from app_supervisor.doors.grpc.reflection import Reflection
from app_supervisor.doors.grpc.servicer_calls import ServicerCalls
from app_supervisor.doors.http.http_door import HttpDoor
from app_supervisor.doors.net.connection import Connection
from app_supervisor.doors.net.exchange import Exchange, Serve
from app_supervisor.doors.net.http2 import Http2, Http2Stream, WebStream
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.doors.sockets.app_listeners import Owner
from app_supervisor.keeping.apps import Apps
from app_supervisor.routing.router import Router


class AppDoor:
    def __init__(
        self, owner: Owner, apps: Apps, access: Access, is_ready: Callable[[], bool], http: HttpDoor
    ) -> None:
        self._owner = owner
        self._apps = apps
        self._is_ready = is_ready
        self._http = http
        self._router = Router()  # of one app
        self._servicers = ServicerCalls(self._router, access)

    def http2(self, connection: Connection, max_age: float | None) -> Http2:
        return _GrpcOrHttp(connection, self._owner, self._serve_stream, max_age)

    def serve_http(self, exchange: Exchange) -> None:
        self._http.serve(exchange, 0, self._owner().queue)

    def _serve_stream(self, stream: Http2Stream) -> None:
        if isinstance(stream, Rpc):
            keeper = self._owner()
            self._router.queues = {keeper.name: keeper.queue}
            grpc_door.serve(stream, self._standard_methods, self._servicers)
        else:
            self.serve_http(stream)

    @cached_property
    def _standard_methods(self) -> dict[bytes, grpc_door.Method]:
        """Health and reflection. The app's own come first, as they did on its own server."""

        def is_up() -> bool:
            return self._is_ready() and self._owner().view.is_up

        def serve(ours: grpc_door.Method, rpc: Rpc) -> None:
            if not self._servicers.serve_if_offered(rpc):
                ours(rpc)

        methods = {
            **health_service.HealthService(self._apps, self._router, is_up, own=[]).methods,
            **Reflection(self._servicers.describe, own=[health_service.SERVICE]).methods,
        }
        return {name: partial(serve, method) for name, method in methods.items()}


class _GrpcOrHttp(Http2):
    """An HTTP/2 connection on which each stream is either a gRPC call or a web request."""

    def __init__(self, connection: Connection, owner: Owner, serve: Serve, max_age: float | None) -> None:
        super().__init__(connection, WebStream, serve, max_age)
        self._owner = owner

    def on_request(self, stream: int, fields: Fields, ended: bool) -> None:
        self._kind = Rpc if self._is_for_servicers(fields) else WebStream
        super().on_request(stream, fields, ended)

    def _is_for_servicers(self, fields: Fields) -> bool:
        """gRPC-Web is a web app's business, and so is gRPC itself if the app has no servicers."""
        catalog = self._owner().queue.catalog
        if catalog and catalog.has_web_app and not catalog.methods:
            return False
        kind = next((value for name, value in fields if name == b"content-type"), b"")
        return kind.partition(b"+")[0].partition(b";")[0] == b"application/grpc"
