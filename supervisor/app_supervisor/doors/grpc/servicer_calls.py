"""Calls to the apps' own gRPC services, at `/package.Service/Method`."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from weakref import WeakKeyDictionary

import grpc
from google.protobuf.descriptor_pool import DescriptorPool

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.formats import headers
from app_supervisor.doors import delivery
from app_supervisor.doors.access import Access, host_name
from app_supervisor.doors.grpc.gateway import timeout_of
from app_supervisor.doors.net.connection import Connection
from app_supervisor.doors.net.rpc import Rpc
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, CallKind, ServicerPart
from app_supervisor.routing.endpoints.catalog import Catalog, service_of
from app_supervisor.routing.grpc_services import Directory
from app_supervisor.routing.router import Router

_TEXT_BYTES = 10_000  # the longest status text; escaping may triple it, and header blocks are limited


class ServicerCalls:
    def __init__(self, router: Router, access: Access) -> None:
        self._router = router
        self._access = access
        self._directory = Directory(router)
        self._probed: set[AppQueue] = set()
        self._probe_ended = asyncio.Event()
        self._peers: WeakKeyDictionary[Connection, wire.Rpc] = WeakKeyDictionary()
        self._pools: WeakKeyDictionary[Catalog, DescriptorPool] = WeakKeyDictionary()

    def serve(self, rpc: Rpc) -> None:
        method, host = rpc.target.decode("latin-1"), host_name(rpc.authority) if self._router.hosts else ""
        service = service_of(method)
        if queue := self._directory.find_for_sure(service, host):
            self._call(rpc, queue, method)
        else:
            rpc.run(self._find_and_call(rpc, method, service, host))

    def serve_if_offered(self, rpc: Rpc) -> bool:
        """Serve a call to a health or reflection service that an app has added itself, if it may be made."""
        method = rpc.target.decode("latin-1")
        for queue in self._router.queues.values():
            if queue.catalog and method in queue.catalog.methods and self._may_call(rpc, queue):
                self._call(rpc, queue, method)
                return True
        return False

    async def _find_and_call(self, rpc: Rpc, method: str, service: str, host: str) -> None:
        """Wait for the apps that have never started, whose services are unknown, and then route the call."""
        arrived = monotonic()
        unknown = [queue for queue in self._router.queues.values() if not queue.catalog]
        is_ours = service.startswith("app_supervisor.")  # such as Admin, which no app could offer
        unknown = [queue for queue in unknown if not is_ours and self._may_call(rpc, queue)]
        for queue in unknown:
            self._probe(queue)
        while self._probed.intersection(unknown) and not self._directory.find_for_sure(service, host):
            await self._probe_ended.wait()
        named = self._router.hosts.get(host)
        if (named is None or named.catalog) and (found := self._directory.find(service, host)):
            self._call(rpc, found, method, arrived)
            return
        self._access.check_door_token(rpc.given)
        if silent := [queue.name for queue in unknown if not queue.catalog]:
            message = f"no app that is up offers this service, and {', '.join(silent[:5])} did not start"
            raise CallError("app_unavailable", message)
        if self._directory.offering(service):
            raise _unimplemented("several apps offer this service; dial a name in the `hosts` of one")
        raise _unimplemented("Method not found!")

    def _probe(self, queue: AppQueue) -> None:
        """Wake the app. All waiting calls share one probe, since each probe takes a place in max_calls."""

        def on_change() -> None:
            if probe.done:
                probe.on_change = None
                self._probed.discard(queue)
                self._probe_ended.set()
                self._probe_ended.clear()

        if queue not in self._probed and not queue.admission.closed:
            self._probed.add(queue)
            probe = Call(CallKind.PROBE, "", b"", b"")
            probe.on_change = on_change
            queue.submit(probe)

    def _may_call(self, rpc: Rpc, queue: AppQueue) -> bool:
        access = self._access
        guarded = access.door_tokens and queue.settings.auth == "door"
        return not guarded or access.is_door_token(rpc.given.get(b"authorization", b""))

    def _call(self, rpc: Rpc, queue: AppQueue, method: str, waited_since: float = 0) -> None:
        given = rpc.given
        if self._access.door_tokens:
            if self._access.is_door_token(given.get(b"authorization", b"")):
                rpc.headers = [pair for pair in rpc.headers if pair[0] != b"authorization"]
            elif queue.settings.auth == "door":
                self._access.check_door_token(given)
        assert queue.catalog
        if (endpoint := queue.catalog.methods.get(method)) is None:
            raise _unimplemented("Method not found!")
        timeout = timeout_of(rpc.timeout(), given.get(b"call-timeout"))
        key = given[b"call-key"].decode(errors="backslashreplace") if b"call-key" in given else ""
        call = Call(CallKind.RPC, method, b"", headers.pack(rpc.headers), key, timeout)
        call.door, call.arrived = "grpc", waited_since or call.arrived
        if b"x-forwarded-for" in given:
            call.real_client = self._access.proxies.client_of(rpc)
        call.last_pids = rpc.connection.last_pids
        peer = self._peers.get(rpc.connection) or self._peers.setdefault(
            rpc.connection, _peer(rpc.connection)
        )
        call.rpc = ServicerPart(peer)
        if endpoint.takes_stream:
            rpc.run(_upload(rpc, queue, call))
        elif (message := rpc.only_message()) is None:
            rpc.run(_read_request(rpc, queue, call))
        else:
            call.payload = message
            _submit(rpc, queue, call)

    def describe(self, rpc: Rpc) -> Iterator[tuple[set[str], DescriptorPool]]:
        """For reflection: the services that this caller may call, with those of its host name first."""
        own = self._router.hosts.get(host_name(rpc.authority))
        for queue in sorted(
            self._router.queues.values(), key=lambda one: (one is not own, bool(one.settings.hosts))
        ):
            if (catalog := queue.catalog) and catalog.services and self._may_call(rpc, queue):
                if catalog not in self._pools:
                    pool = self._pools[catalog] = DescriptorPool()
                    for file in catalog.manifest.proto_files:
                        with contextlib.suppress(TypeError):  # from a newer protobuf than the front's
                            pool.AddSerializedFile(file)
                yield catalog.services, self._pools[catalog]


def _unimplemented(message: str) -> CallError:
    return CallError("unknown_handler", message, code="UNIMPLEMENTED")


def _peer(connection: Connection) -> wire.Rpc:
    """Describe the connection's peer as a grpcio servicer expects to see it."""
    host, port = connection.client
    address = f"ipv6:%5B{host}%5D:{port}" if ":" in host else f"ipv4:{host}:{port}"
    peer = wire.Rpc(peer=address if host else "unix:")
    peer.tls = connection.is_secure
    tls = connection.transport.get_extra_info("ssl_object")
    if tls and (certificate := tls.getpeercert()):
        peer.certificate = ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))
        peer.common_name = dict(pair for part in certificate["subject"] for pair in part).get(
            "commonName", ""
        )
        peer.alternative_names.extend(str(name) for _, name in certificate.get("subjectAltName", ()))
    return peer


async def _read_request(rpc: Rpc, queue: AppQueue, call: Call) -> None:
    """Read a request that is large, compressed or slow. It is admitted by its size before it is read."""
    try:
        with delivery.Reservation(rpc, queue) as reservation:
            message = await rpc.read_message(lambda size, _: reservation.expect_payload(size))
        if message is None:
            raise CallError("invalid_request", "the call has no request message", code="UNIMPLEMENTED")
    except CallError as error:
        _submit(rpc, queue, call, error.with_traceback(None))
    else:
        rpc.discard_body()
        call.payload = message
        _submit(rpc, queue, call)


async def _upload(rpc: Rpc, queue: AppQueue, call: Call) -> None:
    """Stream the client's messages to the method.

    Nothing is read until the method asks, so that a call that never started can still go to another worker.
    """
    with delivery.Reservation(rpc, queue) as reservation:
        try:
            reservation.open_stream()
        except CallError as error:
            _submit(rpc, queue, call, error)
            return
        call.more_body = True
        _submit(rpc, queue, call)
        try:
            while call.more_body and await call.invited():
                message = await rpc.read_message(
                    lambda size, _: reservation.expect_payload(size), may_idle=True
                )
                call.upload(message or b"", more_body=message is not None)
                reservation.speed_up(call, len(message or b""))
                await call.invited()  # a large message keeps its room until the method has taken it
                reservation.hold(0)
        except CallError as error:
            queue.cancel(call, error.with_traceback(None))


def _submit(rpc: Rpc, queue: AppQueue, call: Call, refusal: CallError | None = None) -> None:
    assert call.rpc
    call.rpc.on_head = partial(_send_head, rpc)
    rpc.on_error = partial(_send_error, call, rpc.on_error)
    delivery.submit(rpc, queue, call, refusal)
    delivery.deliver(rpc, call, _send_end, _send_stream)


def _send_head(rpc: Rpc, packed: bytes) -> None:
    if not rpc.started:  # an idempotent method's first run may have sent the head already
        rpc.begin(headers.unpack(packed))
        rpc.send(())


def _send_error(call: Call, refuse: Callable[[Rpc, CallError], None], rpc: Rpc, error: CallError) -> None:
    """Send a servicer's own status unchanged, and the supervisor's errors in their usual form."""
    if call.rpc and call.rpc.trailers is not None and error is call.error:
        text = error.message.encode()[:_TEXT_BYTES].decode(errors="ignore")
        rpc.close(grpc.StatusCode[error.code].value[0], text, headers.unpack(call.rpc.trailers))
    elif error.reason == "unknown_handler":  # a new version of the app has dropped the method
        refuse(rpc, _unimplemented(error.message))
    else:
        refuse(rpc, error)


def _send_end(rpc: Rpc, call: Call) -> None:
    assert call.endpoint and call.rpc
    # Break the cycle between call and rpc, to free both at once.
    reply, call.reply, call.rpc.on_head = call.reply, b"", None
    has_reply = not (call.endpoint.streams or call.began_at)
    if has_reply and not call.rpc.trailers:
        rpc.reply(reply)
    else:
        rpc.send([reply] if has_reply else ())
        rpc.close(metadata=headers.unpack(call.rpc.trailers or b""))


async def _send_stream(rpc: Rpc, call: Call) -> None:
    await delivery.write_items(rpc, call, rpc.send)
    _send_end(rpc, call)
