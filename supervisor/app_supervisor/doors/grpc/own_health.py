"""What an app's own health servicer says of one of its services."""

import asyncio
import contextlib
from time import monotonic
from weakref import WeakKeyDictionary

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, CallKind
from app_supervisor.routing.endpoints.catalog import Catalog

_METHOD = "/grpc.health.v1.Health/Check"
_TIMEOUT_SECONDS = 1
_WATCH_SECONDS = 1


class ServicerHealth:
    """The last answer of an app's health servicer for one service.

    Only one request is in flight at a time, so that health checks, which need no token, can't flood the app.
    """

    def __init__(self, service: str) -> None:
        self.not_serving = False  # the servicer last gave a status other than SERVING
        self._request = HealthCheckRequest(service=service).SerializeToString()
        self._asked_at = 0.0
        self._answered = asyncio.Event()
        self._answered.set()

    async def renew(self, queue: AppQueue) -> None:
        self._ask(queue)
        await self._answered.wait()

    def renew_if_old(self, queue: AppQueue) -> None:
        if monotonic() > self._asked_at + _WATCH_SECONDS:
            self._ask(queue)

    def _ask(self, queue: AppQueue) -> None:
        if self._answered.is_set() and queue.dispatcher.lanes:
            self._answered.clear()
            self._asked_at = monotonic()
            call = Call(CallKind.RPC, _METHOD, self._request, b"", timeout=_TIMEOUT_SECONDS)
            call.door, call.is_health_check, call.on_change = "grpc", True, lambda: self._on_answer(call)
            queue.submit(call)

    def _on_answer(self, call: Call) -> None:
        """Record the servicer's answer.

        An error, such as NOT_FOUND for an unknown service, changes nothing.
        """
        if call.done:
            call.on_change = None
            if not call.error:
                with contextlib.suppress(DecodeError):
                    self.not_serving = (
                        HealthCheckResponse.FromString(call.reply).status != HealthCheckResponse.SERVING
                    )
            call.close()
            self._answered.set()


_by_catalog: WeakKeyDictionary[Catalog, dict[str, ServicerHealth]] = WeakKeyDictionary()


def servicer_health(queue: AppQueue, service: str) -> ServicerHealth | None:
    """None if the app has no health servicer."""
    if not queue.catalog or _METHOD not in queue.catalog.methods:
        return None
    known = _by_catalog.setdefault(queue.catalog, {})
    return known.get(service) or known.setdefault(service, ServicerHealth(service))
