"""Call an app's handlers from Python, over gRPC."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self

import grpc

from app_protos import payloads
from app_protos.errors import CallError
from app_protos.formats.grpc_errors import error_from
from app_protos.gateway_pb2 import CallRequest, CallResponse

__all__ = ["AsyncClient", "CallError", "Client"]

Metadata = Mapping[str, str | bytes]

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A shared pool would give a new client another's back-off from before the supervisor was up.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
# The supervisor keeps the deadline, so that its answer can name the limit. gRPC's is a backstop.
_BACKSTOP_SECONDS = 0.5


class _Client:
    _module: Any

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: grpc.ChannelCredentials | bool = False,
    ) -> None:
        """`tls` is True to trust the system's authorities, or what `grpc.ssl_channel_credentials` gives."""
        options = [*CHANNEL_OPTIONS, ("grpc.lb_policy_name", "round_robin")]
        if tls is False:
            self._channel = self._module.insecure_channel(address, options)
        else:
            credentials = grpc.ssl_channel_credentials() if tls is True else tls
            self._channel = self._module.secure_channel(address, credentials, options)
        self._always = [("authorization", f"Bearer {token.strip()}")] if token else []
        codecs = (CallRequest.SerializeToString, CallResponse.FromString)
        self._call = self._channel.unary_unary("/app_supervisor.v1.Gateway/Call", *codecs)
        self._stream = self._channel.unary_stream("/app_supervisor.v1.Gateway/Stream", *codecs)

    def _send(
        self,
        method: Any,
        app: str,
        handler: str,
        request: object,
        key: str,
        timeout: float | None,
        metadata: Metadata | None,
    ) -> Any:
        pairs = self._always + [(name.lower(), value) for name, value in (metadata or {}).items()]
        if timeout is not None:
            pairs.append(("call-timeout", str(max(timeout, 1e-9))))
            timeout = max(timeout, 0) + _BACKSTOP_SECONDS
        message = CallRequest(app=app, handler=handler, payload=payloads.encode(request), key=key)
        return method(message, timeout=timeout, metadata=tuple(pairs))


class Client(_Client):
    """Safe to share between threads. It never retries; a failure raises CallError.

    A request of `bytes` passes through, a protobuf message is protobuf, None is no argument, and
    anything else is JSON. A JSON reply is decoded, and any other is bytes, unless `response_type`
    names a protobuf message or a type for pydantic.
    """

    _module = grpc

    def call(
        self,
        app: str,
        handler: str,
        request: object = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        key: str = "",
        response_type: Any = None,
    ) -> Any:
        try:
            response = self._send(self._call, app, handler, request, key, timeout, metadata)
        except grpc.RpcError as failure:
            raise error_from(failure) from None
        return payloads.decode(response.payload, response.encoding, response_type)

    def stream(
        self,
        app: str,
        handler: str,
        request: object = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        key: str = "",
        response_type: Any = None,
    ) -> Iterator[Any]:
        """Closing the iterator cancels the call."""
        responses = self._send(self._stream, app, handler, request, key, timeout, metadata)
        try:
            for response in responses:
                yield payloads.decode(response.payload, response.encoding, response_type)
        except grpc.RpcError as failure:
            raise error_from(failure) from None
        finally:
            responses.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client):
    """Client, for asyncio. Make it on the loop that will use it. Cancelling a caller cancels its call."""

    _module = grpc.aio

    async def call(
        self,
        app: str,
        handler: str,
        request: object = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        key: str = "",
        response_type: Any = None,
    ) -> Any:
        try:
            response = await self._send(self._call, app, handler, request, key, timeout, metadata)
        except grpc.RpcError as failure:
            raise error_from(failure) from None
        return payloads.decode(response.payload, response.encoding, response_type)

    async def stream(
        self,
        app: str,
        handler: str,
        request: object = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        key: str = "",
        response_type: Any = None,
    ) -> AsyncIterator[Any]:
        responses = self._send(self._stream, app, handler, request, key, timeout, metadata)
        try:
            async for response in responses:
                yield payloads.decode(response.payload, response.encoding, response_type)
        except grpc.RpcError as failure:
            raise error_from(failure) from None
        finally:
            responses.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
