"""The Admin service on the wire. On its Unix socket the folder's mode is the credential; over TCP, a token.

It runs on the same HTTP/2 as the gRPC door, since its sockets must outlive any one front, and grpcio can't
be given a socket.
"""

import contextlib
import logging
import math
import socket

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from app_protos import admin_pb2
from app_protos.errors import CallError
from app_protos.formats.grpc_errors import status_of
from app_supervisor.config import ConfigError
from app_supervisor.doors.access import Access, check_token
from app_supervisor.doors.admin.operations import Admin, caller
from app_supervisor.doors.grpc.builtin import read_request
from app_supervisor.doors.grpc.reflection import Reflection
from app_supervisor.doors.net.http2 import Http2
from app_supervisor.doors.net.listener import Capacity, Listener
from app_supervisor.doors.net.rpc import Rpc

log = logging.getLogger("app_supervisor")

_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
_METHODS = {f"/{_SERVICE.full_name}/{method.name}".encode(): method for method in _SERVICE.methods}
_MOST_CONNECTIONS = 128
_TRACEBACK_BYTES = 80_000  # our own commands take larger trailers than a door's callers do


class AdminListener(Listener):
    def __init__(self, sock: socket.socket, admin: Admin, receive_limit: int, access: Access | None) -> None:
        """`access` has the tokens and certificates for a listener on TCP."""
        tls = access.tls if access else None
        super().__init__(
            sock,
            lambda connection: Http2(connection, Rpc, self._serve_rpc),
            Capacity(lambda: _MOST_CONNECTIONS),
            lambda: tls.current.grpc if tls else None,
        )
        self._admin = admin
        self._receive_limit = receive_limit
        self._access = access
        self._reflection = Reflection(lambda _: [([_SERVICE.full_name], descriptor_pool.Default())], own=[])

    def _serve_rpc(self, rpc: Rpc) -> None:
        rpc.on_error = _refuse
        if reflect := self._reflection.methods.get(rpc.target):
            reflect(rpc)
        elif method := _METHODS.get(rpc.target):
            if self._access:
                check_token(self._access.admin_tokens, rpc.given.get(b"authorization", b""))
            rpc.run(self._answer(rpc, method))
        else:
            raise CallError("invalid_request", "the Admin service has no such method", code="UNIMPLEMENTED")

    async def _answer(self, rpc: Rpc, method: MethodDescriptor) -> None:
        request = await read_request(rpc, GetMessageClass(method.input_type), largest=self._receive_limit)
        if request is None:
            raise CallError("invalid_request", "the call has no request message", code="UNIMPLEMENTED")
        rpc.admitted()
        rpc.patience = math.inf  # an operator may leave the output in a pager
        answer = getattr(self._admin, method.name)(request, rpc)
        try:
            if not method.server_streaming:
                rpc.reply((await answer).SerializeToString())
                return
            async with contextlib.aclosing(answer):
                async for response in answer:
                    rpc.send([response.SerializeToString()])
                    await rpc.drained()
            rpc.close()
        except ConfigError as error:
            raise CallError("invalid_config", str(error), code="INVALID_ARGUMENT") from None


def _refuse(rpc: Rpc, error: CallError) -> None:
    if error.reason == "unauthenticated":
        log.warning("admin: refused a request with no valid token, from %s", caller(rpc))
    status = status_of(error, _TRACEBACK_BYTES if error.reason in ("start_failed", "invalid_config") else 0)
    rpc.close(status.code, status.message, details=status.SerializeToString())
