"""The Gateway service, by which gRPC clients call an app's handlers."""

import contextlib
from collections.abc import AsyncIterator
from functools import lru_cache, partial

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import UInt64Value

from app_protos.errors import CallError
from app_protos.formats import headers
from app_protos.gateway_pb2 import CallRequest, CallResponse, Encoding
from app_supervisor.doors import delivery
from app_supervisor.doors.access import Access, check_token
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.buffer import Buffer, Holder
from app_supervisor.routing.calls.call import Call, CallKind, parse_timeout
from app_supervisor.routing.router import Router, unknown_app

SERVICE = "app_supervisor.v1.Gateway"

_FIRST_FIELD = b"\x0a"  # the tag of CallRequest.app, and of CallResponse.payload
_ENVELOPE = 32 << 10  # room in a CallRequest for the fields beside its payload


def timeout_of(deadline: float | None, header: str | bytes | None) -> float:
    """A call's timeout, or 0 for none, from the seconds left of its gRPC deadline and its `call-timeout`."""
    # End a little before the client's own deadline, so that our error, which names the limit, reaches it.
    timeout = 0 if deadline is None else max(1e-9, deadline - min(0.02, deadline / 20))
    return min(parse_timeout(header), timeout or float("inf")) if header else timeout


class Gateway:
    def __init__(self, router: Router, access: Access) -> None:
        self._router = router
        self._access = access
        # For requests that are still arriving and don't begin with their app, which protobuf allows.
        self._unnamed = Buffer("the gRPC door", 0)
        self.methods = {
            f"/{SERVICE}/Call".encode(): partial(self._serve, CallKind.UNARY),
            f"/{SERVICE}/Stream".encode(): partial(self._serve, CallKind.STREAM),
        }

    def _serve(self, kind: CallKind, rpc: Rpc) -> None:
        if self._access.door_tokens:
            check_token(self._access.door_tokens, rpc.given.get(b"authorization", b""))
            rpc.headers = [pair for pair in rpc.headers if pair[0] != b"authorization"]
        timeout = timeout_of(rpc.timeout(), rpc.given.get(b"call-timeout"))
        call = Call(kind, "", b"", headers.pack(rpc.headers), "", timeout)
        call.door = "grpc"
        if b"x-forwarded-for" in rpc.given:
            call.real_client = self._access.proxies.client_of(rpc)
        if (message := rpc.only_message()) is None:
            rpc.run(self._read_request(rpc, call))
        else:
            self._submit(rpc, call, message)

    async def _read_request(self, rpc: Rpc, call: Call) -> None:
        """Read a request that is large, compressed or slow. It is admitted by its size before it is read."""
        reservation: delivery.Reservation | None = None
        unnamed = Holder()

        def admit(size: int, first: bytes) -> None:
            nonlocal reservation
            if reservation is None and (app := _app_named_in(first)) is not None:
                if app not in self._router.queues:
                    raise unknown_app(app)
                reservation = delivery.Reservation(rpc, self._router.queues[app])
            if reservation:
                reservation.expect_payload(size, _ENVELOPE)
            else:
                self._admit_unnamed(rpc, unnamed, size)

        try:
            message = await rpc.read_message(admit)
        except CallError as error:
            if reservation is None:
                raise
            rpc.discard_body()
            delivery.submit(rpc, reservation.queue, call, error.with_traceback(None))
            delivery.deliver(rpc, call, _send_reply, _send_items)
            return
        finally:
            self._unnamed.release(unnamed, unnamed.held)
            if reservation:
                reservation.free()
        if message is None:
            raise CallError("invalid_request", "the call has no request message", code="UNIMPLEMENTED")
        rpc.discard_body()
        self._submit(rpc, call, message)

    def _admit_unnamed(self, rpc: Rpc, holder: Holder, size: int) -> None:
        """Admit a request whose app is not known yet, under the most generous limits of any app."""
        settings = [queue.settings for queue in self._router.queues.values()]
        if size - _ENVELOPE > (largest := max((app.max_message for app in settings), default=0)):
            raise CallError("too_large", f"the payload is larger than any app's max_message, {largest} bytes")
        self._unnamed.limit = max((app.max_buffered for app in settings), default=_ENVELOPE)
        if error := self._unnamed.check_room(size - holder.held):
            raise error
        self._unnamed.hold(holder, size - holder.held)
        rpc.widen(min(size, 1 << 20))

    def _submit(self, rpc: Rpc, call: Call, message: bytes) -> None:
        try:
            request = CallRequest.FromString(message)
        except DecodeError:
            raise CallError("invalid_request", "the request is not a CallRequest", code="INTERNAL") from None
        if (queue := self._router.queues.get(request.app)) is None:
            raise unknown_app(request.app)
        call.handler, call.payload, call.key = request.handler, request.payload, request.key
        delivery.submit(rpc, queue, call)
        delivery.deliver(rpc, call, _send_reply, _send_items)


def _app_named_in(first: bytes) -> str | None:
    if first[:1] == _FIRST_FIELD and len(first) > 1:
        with contextlib.suppress(DecodeError):
            return CallRequest.FromString(first[: 2 + first[1]]).app
    return None


# A CallResponse is put together around its payload, which protobuf would copy three times.


@lru_cache(1024)
def _before_payload(size: int) -> bytes:
    """Return the payload field's tag and length. UInt64Value is used only to encode the varint."""
    return _FIRST_FIELD + UInt64Value(value=size).SerializeToString()[1:] if size else b""


_AFTER_PAYLOAD = {
    number: CallResponse(encoding=name).SerializeToString() for name, number in Encoding.items()
}


def _send_reply(rpc: Rpc, call: Call) -> None:
    assert call.endpoint
    rpc.begin([(b"call-id", rpc.call_id)])
    if call.endpoint.streams:  # a stream that ended with no items
        rpc.close()
    else:
        rpc.reply(_before_payload(len(call.reply)), call.reply, _AFTER_PAYLOAD[call.endpoint.encoding])


async def _send_items(rpc: Rpc, call: Call) -> None:
    assert call.endpoint
    after = _AFTER_PAYLOAD[call.endpoint.encoding]

    def write(items: list[bytes]) -> None:
        rpc.send([b"".join((_before_payload(len(item)), item, after)) for item in items])

    rpc.begin([(b"call-id", rpc.call_id)])
    await delivery.write_items(rpc, call, write)
    rpc.close()


async def call_as_admin(queue: AppQueue, request: CallRequest, rpc: Rpc) -> AsyncIterator[CallResponse]:
    """Gateway.Stream for the Admin service. Raises the call's error."""
    timeout = timeout_of(rpc.timeout(), rpc.given.get(b"call-timeout"))
    packed = headers.pack([pair for pair in rpc.headers if pair[0] != b"authorization"])
    call = Call(CallKind.STREAM, request.handler, request.payload, packed, request.key, timeout)
    call.door, rpc.on_close = "admin", call.close
    queue.submit(call)
    await call.begun()
    assert call.endpoint
    while items := await call.items():
        for item in items:
            yield CallResponse(payload=item, encoding=call.endpoint.encoding)  # type: ignore[arg-type]
    if not call.endpoint.streams:
        yield CallResponse(payload=call.reply, encoding=call.endpoint.encoding)
