"""The gRPC door: finds the method that a call names, and turns errors into statuses."""

from collections.abc import Callable, Mapping

from app_protos.errors import CallError
from app_protos.formats.grpc_errors import status_of
from app_supervisor.doors.access import Access
from app_supervisor.doors.delivery import name_refusal
from app_supervisor.doors.grpc import gateway
from app_supervisor.doors.grpc.gateway import Gateway
from app_supervisor.doors.grpc.health_service import HealthService
from app_supervisor.doors.grpc.reflection import Reflection
from app_supervisor.doors.grpc.servicer_calls import ServicerCalls
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.keeping.apps import Apps

Method = Callable[[Rpc], None]
"""Serves one call, of any kind. It must not wait: `rpc.run` starts a task. Either may raise CallError."""


class GrpcDoor:
    def __init__(self, apps: Apps, access: Access, is_ready: Callable[[], bool]) -> None:
        self._servicers = ServicerCalls(apps.router, access)
        self._methods: dict[bytes, Method] = {
            **Gateway(apps.router, access).methods,
            **HealthService(apps, apps.router, is_ready, own=[gateway.SERVICE]).methods,
            **Reflection(self._servicers.describe).methods,
        }

    def serve(self, rpc: Rpc) -> None:
        serve(rpc, self._methods, self._servicers)


def serve(rpc: Rpc, methods: Mapping[bytes, Method], servicers: ServicerCalls) -> None:
    """Serve a call with one of the listener's own `methods`, or else with an app's servicer."""
    rpc.on_error = refuse
    if not rpc.given.get(b"content-type", b"").startswith(b"application/grpc"):
        rpc.refuse_as_http(415)
    elif rpc.given[b":method"] != b"POST":
        rpc.refuse_as_http(405)
    elif method := methods.get(rpc.target):
        method(rpc)
    else:
        servicers.serve(rpc)


def refuse(rpc: Rpc, error: CallError) -> None:
    """End a gRPC call with `error` as its status. Every error on the gRPC door goes through here."""
    name_refusal(rpc, error, "gRPC", error.code)
    status = status_of(error)
    rpc.close(status.code, status.message, [(b"call-id", rpc.call_id)], status.SerializeToString())
