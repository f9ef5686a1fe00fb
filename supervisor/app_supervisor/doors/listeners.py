"""The front's listeners, put together: the two doors, the metrics listener, and the apps' own."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable
from functools import partial

from app_supervisor.doors.access import Access
from app_supervisor.doors.app_door import AppDoor
from app_supervisor.doors.grpc.grpc_door import GrpcDoor
from app_supervisor.doors.http.http_door import HttpDoor
from app_supervisor.doors.http.probes import Probes
from app_supervisor.doors.net import moving
from app_supervisor.doors.net.http2 import Http2
from app_supervisor.doors.net.listener import Capacity, Listener
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.doors.net.sniffing import EitherHttp
from app_supervisor.doors.sockets.app_listeners import AppListeners, Owner
from app_supervisor.doors.sockets.table import Sockets
from app_supervisor.keeping.apps import Apps

# Descriptors that callers may not take. A worker needs its own, and as many again to be replaced.
_FRONT_DESCRIPTORS = 96
_WORKER_DESCRIPTORS = 16


class Listeners:
    """To shut down: `stop_keeping_alive`, `drain`, then stop the apps, `wait_closed`, and cancel `serve`."""

    def __init__(
        self,
        sockets: Sockets,
        of_apps: AppListeners,
        apps: Apps,
        access: Access,
        is_ready: Callable[[], bool],
    ) -> None:
        """Nothing is accepted until `serve`."""
        self._server = server = sockets.server
        self._of_apps, self._apps, self._access = of_apps, apps, access
        self._is_ready = is_ready
        self._tls = tls = access.tls
        self._callers = callers = Capacity(self._most_callers)
        self._http_door = HttpDoor(apps, access, callers)
        grpc, http = GrpcDoor(apps, access, is_ready).serve, self._http_door.serve
        probes = Probes(apps, access, is_ready)
        self._grpc = Listener(
            sockets.by_key["grpc"],
            lambda connection: Http2(connection, Rpc, grpc, server.max_connection_age),
            callers,
            lambda: tls.current.grpc if tls else None,
        )
        self._http = Listener(
            sockets.by_key["http"],
            lambda connection: EitherHttp(connection, http),
            callers,
            lambda: tls.current.http if tls else None,
        )
        # The metrics listener has its own capacity, so that crowded doors can't fail a probe.
        self._metrics = Listener(
            sockets.by_key["metrics"],
            lambda connection: EitherHttp(connection, probes),
            Capacity(lambda: _most_probes(_descriptors())),
        )
        self._draining: list[Listener] = []
        of_apps.open(self._listener_of_app)

    def _listener_of_app(self, owner: Owner, sock: socket.socket, is_secure: bool) -> Listener:
        door = AppDoor(owner, self._apps, self._access, self._is_ready, self._http_door)
        http2 = partial(door.http2, max_age=self._server.max_connection_age)
        tls = self._tls if is_secure else None
        return Listener(
            sock,
            lambda connection: EitherHttp(connection, door.serve_http, http2),
            self._callers,
            lambda: tls.current.http if tls else None,
        )

    @property
    def _doors(self) -> list[Listener]:
        return [self._grpc, self._http, *self._of_apps.all()]

    def _most_callers(self) -> int:
        descriptors = _descriptors()
        reserve = _FRONT_DESCRIPTORS + _WORKER_DESCRIPTORS * self._apps.most_workers
        return max(descriptors - reserve, descriptors // 2) - _most_probes(descriptors)

    async def serve(self) -> None:
        """Accept until cancelled. Cancellation cuts any connections that are left."""
        async with asyncio.TaskGroup() as group:
            for listener in (self._grpc, self._http, self._metrics, self._of_apps):
                group.create_task(listener.serve())
            if self._tls:
                group.create_task(self._tls.watch())

    def stop_keeping_alive(self) -> None:
        """Make HTTP/1.1 clients reconnect for each request, so that a load balancer can move them."""
        for door in self._doors:
            door.stop_keeping_alive()

    async def drain(self, grace: float = 0, successor: moving.Successor | None = None) -> None:
        """Stop accepting, and return once no new request can begin, which takes 2 s at most.

        WebSockets close with 1012 after `grace` seconds. The metrics listener goes on answering, unless there
        is a `successor`.
        """
        self._of_apps.close()
        self._draining = [*self._doors, self._metrics] if successor else self._doors
        await asyncio.gather(*(listener.drain(grace, successor) for listener in self._draining))

    def adopt(self, fd: int) -> None:
        """Adopt an idle connection from the previous front, or close it if we don't serve its address."""
        sock = socket.socket(fileno=fd)
        with contextlib.suppress(OSError):  # its client may have gone
            moved = moving.describe(sock)
            listeners = (self._http, self._grpc, self._metrics, *self._of_apps.current())
            if any(one.adopt(sock, moved) for one in listeners):
                return
        sock.close()

    def pending_apps(self) -> set[str]:
        """After `drain`: the apps for which a request is still arriving, with "" if one's app is unknown."""
        return {app for listener in self._doors for app in listener.pending_apps()}

    def has_clients_since(self, since: float) -> bool:
        return any(listener.has_clients_since(since) for listener in self._draining)

    async def wait_closed(self) -> None:
        """After `drain`, wait until the last reply has been delivered. A slow reader can make this long."""
        for listener in self._draining:
            await listener.wait_closed()


def _descriptors() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else 1 << 20


def _most_probes(descriptors: int) -> int:
    return min(1024, descriptors // 16)
