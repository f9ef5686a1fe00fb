"""The gRPC door: Gateway, with the standard health service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from app_protos import headers
from app_protos.errors import CallError
from app_protos.gateway_pb2 import CallRequest, CallResponse
from app_supervisor.doors.access import Access, check_token
from app_supervisor.keeping.apps import Apps
from app_supervisor.routing import call as calls
from app_supervisor.routing.router import Router
from app_supervisor.statuses import set_status

SERVICE = "app_supervisor.v1.Gateway"
_NO_DEADLINE = 1e9  # pygrpc-native gives a huge number for none


class Gateway:
    def __init__(self, router: Router, access: Access | None) -> None:
        """With no `access`, the caller has been checked already."""
        self._router = router
        self._access = access

    async def Call(self, request: CallRequest, context: Any) -> CallResponse:
        try:
            call = self._submit(request, context, calls.Kind.UNARY)
            try:
                await call.begun()
            finally:
                call.close()
        except CallError as error:
            set_status(context, error.with_traceback(None))
            return CallResponse()
        assert call.target
        return CallResponse(payload=call.reply, encoding=call.target.encoding)

    async def Stream(self, request: CallRequest, context: Any) -> AsyncIterator[CallResponse]:
        try:
            call = self._submit(request, context, calls.Kind.STREAM)
            # grpcio may leave a generator unclosed when its client goes.
            context.add_done_callback(lambda _: call.close())
            await call.begun()
            assert call.target
            encoding = call.target.encoding
            while items := await call.items():
                for item in items:
                    yield CallResponse(payload=item, encoding=encoding)  # type: ignore[arg-type]
            if not call.target.streams:
                yield CallResponse(payload=call.reply, encoding=encoding)
        except CallError as error:
            set_status(context, error.with_traceback(None))

    def _submit(self, request: CallRequest, context: Any, kind: calls.Kind) -> calls.Call:
        metadata = context.invocation_metadata() or ()
        if self._access is None or self._access.door_tokens:
            if self._access:
                check_token(self._access.door_tokens, dict(metadata).get("authorization", "").encode())
            metadata = [pair for pair in metadata if pair[0] != "authorization"]
        packed, timeout = headers.pack_metadata(metadata), context.time_remaining()
        if timeout is None or timeout > _NO_DEADLINE:
            timeout = 0
        else:  # a little early, so that the answer that names the limit can still get through
            timeout = max(1e-9, timeout - min(0.02, timeout / 20))
        if b"call-timeout" in packed and (given := dict(metadata).get("call-timeout")):
            timeout = min(calls.parse_timeout(given), timeout or _NO_DEADLINE)
        call = calls.Call(kind, request.handler, request.payload, packed, request.key, timeout)
        self._router.submit(request.app, call)
        return call


class Health:
    """The empty name is the front. Each app answers to its own."""

    def __init__(self, apps: Apps, is_ready: Callable[[], bool]) -> None:
        self._apps = apps
        self._is_ready = is_ready

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        response = self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such app")
        return response

    async def Watch(self, request: HealthCheckRequest, _: Any) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            if (response := self._status(request.service)) != last:
                yield (last := response)
            if not self._is_ready() and response == self._status(request.service):
                return  # an open stream would hold up the shutdown
            await asyncio.sleep(0.1)

    def _status(self, name: str) -> HealthCheckResponse:
        keeper = self._apps.keepers.get(name)
        if keeper is None and name not in ("", SERVICE):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        up = self._is_ready() and (keeper is None or keeper.is_up)
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if up else HealthCheckResponse.NOT_SERVING
        )
