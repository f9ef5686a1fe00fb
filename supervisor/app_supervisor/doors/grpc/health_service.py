"""gRPC's standard health service, for the front (the empty name), each app, and the apps' own services."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from app_protos.errors import CallError
from app_supervisor.doors.access import host_name
from app_supervisor.doors.grpc.builtin import read_request
from app_supervisor.doors.grpc.own_health import servicer_health
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.keeping.apps import Apps
from app_supervisor.routing.grpc_services import Directory
from app_supervisor.routing.router import Router

SERVICE = "grpc.health.v1.Health"

_POLL_SECONDS = 0.1
_WATCH_COST = 16 << 10  # charged to the connection's allowance, which then fits about a thousand watches

# HealthListResponse, as it is on the wire. The releases of grpcio-health-checking that have it need
# protobuf 7, which many apps can't yet share a virtualenv with.
_LIST_FILE = """
    name: "health_list.proto" syntax: "proto3"
    message_type {
        name: "Entry"
        field { name: "name" number: 1 type: TYPE_STRING }
        field { name: "status" number: 2 type: TYPE_BYTES }
    }
    message_type {
        name: "List"
        field { name: "statuses" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Entry" }
    }
"""
_ListResponse: Any = message_factory.GetMessages([text_format.Parse(_LIST_FILE, FileDescriptorProto())])[
    "List"
]


class _Subject(NamedTuple):
    name: str
    host: str  # an app's, if the client dialled one; it tells apart the apps that offer one service


class HealthService:
    def __init__(self, apps: Apps, router: Router, is_ready: Callable[[], bool], own: Sequence[str]) -> None:
        """It knows of the apps in `router`, and of the listener's `own` services."""
        self._apps = apps
        self._router = router
        self._is_ready = is_ready
        self._own = ["", *own]
        self._directory = Directory(router)
        # For each name that is watched: the status that was last sent, and to whom.
        self._watched: dict[_Subject, tuple[HealthCheckResponse, set[Rpc]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.methods: dict[bytes, Callable[[Rpc], None]] = {
            f"/{SERVICE}/Check".encode(): lambda rpc: rpc.run(self._check(rpc)),
            f"/{SERVICE}/List".encode(): self._list,
            f"/{SERVICE}/Watch".encode(): lambda rpc: rpc.run(self._watch(rpc)),
        }

    def _names(self) -> list[str]:
        catalogs = [queue.catalog for queue in self._router.queues.values() if queue.catalog]
        services = {service for catalog in catalogs for service in catalog.services}
        return [*self._own, *self._router.queues, *sorted(services)]

    def _subject(self, rpc: Rpc, name: str) -> _Subject:
        host = host_name(rpc.authority)
        return _Subject(name, host if host in self._router.hosts else "")

    def _status(self, subject: _Subject) -> HealthCheckResponse:
        name = subject.name
        if queue := self._directory.find(*subject):
            name = queue.name
            if own := servicer_health(queue, subject.name):
                own.renew_if_old(queue)
                if own.not_serving:
                    return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        keeper = self._apps.keepers.get(name) if name in self._router.queues else None
        if keeper is None and name not in self._own:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        up = self._is_ready() and (keeper is None or keeper.view.is_up)
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if up else HealthCheckResponse.NOT_SERVING
        )

    async def _check(self, rpc: Rpc) -> None:
        response = self._status(await self._read_subject(rpc))
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise CallError("unknown_app", "there is no such app or service")
        rpc.reply(response.SerializeToString())

    def _list(self, rpc: Rpc) -> None:
        rpc.discard_body()
        statuses = [
            {"name": name, "status": self._status(self._subject(rpc, name)).SerializeToString()}
            for name in self._names()
        ]
        rpc.reply(_ListResponse(statuses=statuses).SerializeToString())

    async def _watch(self, rpc: Rpc) -> None:
        subject = await self._read_subject(rpc)
        status, watchers = self._watched.setdefault(subject, (self._status(subject), set()))
        watchers.add(rpc)
        rpc.on_close = lambda: watchers.discard(rpc)
        rpc.charge(rpc.cost + _WATCH_COST)
        rpc.send([status.SerializeToString()])
        rpc.end_at_drain(lambda: self._end_watch(rpc, subject))
        self._poll_later()

    def _end_watch(self, rpc: Rpc, subject: _Subject) -> None:
        self._tell_of_change(subject)
        rpc.close()

    def _poll_later(self) -> None:
        if self._watched and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        self._timer = None
        self._watched = {subject: watched for subject, watched in self._watched.items() if watched[1]}
        for subject in self._watched:
            self._tell_of_change(subject)
        self._poll_later()

    def _tell_of_change(self, subject: _Subject) -> None:
        last, watchers = self._watched[subject]
        if (status := self._status(subject)) != last:
            last.CopyFrom(status)
            for rpc in watchers:
                rpc.send([status.SerializeToString()])

    async def _read_subject(self, rpc: Rpc) -> _Subject:
        """Read which service is asked about, and refresh what the app's own health servicer says of it."""
        request = await read_request(rpc, HealthCheckRequest)
        rpc.discard_body()
        subject = self._subject(rpc, request.service if request else "")
        if (queue := self._directory.find(*subject)) and (own := servicer_health(queue, subject.name)):
            await own.renew(queue)
        return subject
