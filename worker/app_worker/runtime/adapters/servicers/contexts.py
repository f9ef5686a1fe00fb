"""The `context` and the requests that a servicer's method is given, in their plain and async forms."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import grpc

from app_worker.app_errors import CallEndedError
from app_worker.runtime.adapters.servicers.rpc_state import Metadata, RpcState
from app_worker.threads.ledger import Ledger
from app_worker.threads.threads import Threads

log = logging.getLogger("app_worker")

_NO_DEADLINE = float(1 << 63)  # what grpcio's threaded server gives
# grpc.aio takes any other number, even UNAUTHENTICATED's 16, for UNKNOWN.
_CODES_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode if code.value[0] < 16}
# Callbacks don't use the default pool, since that pool's threads are often waiting for one.
_callback_threads = Threads(Ledger(quiet=True), "grpc-callbacks", "grpc-callbacks", 4)


class RpcEndedError(grpc.RpcError, CallEndedError):
    """What grpcio's threaded server raises from a cancelled call's requests."""


class BadMessageError(Exception):
    """A plain method's request could not be parsed, or its reply serialized. The caller gets this text."""


class _Context:
    def __init__(self, rpc: RpcState, handler: Any) -> None:
        self._rpc = rpc
        self._handler = handler

    def invocation_metadata(self) -> Any:
        return self._rpc.invocation_metadata

    def peer(self) -> str:
        return self._rpc.caller.peer

    def auth_context(self) -> dict[str, Any]:
        caller = self._rpc.caller
        facts = {
            "transport_security_type": ["ssl" if caller.tls else "insecure"],
            "security_level": ["TSI_PRIVACY_AND_INTEGRITY" if caller.tls else "TSI_SECURITY_NONE"],
            "x509_pem_cert": [caller.certificate],
            "x509_common_name": [caller.common_name],
            "x509_subject_alternative_name": list(caller.alternative_names),
        }
        return {name: [value.encode() for value in values] for name, values in facts.items() if any(values)}

    def peer_identity_key(self) -> str | None:
        facts = self.auth_context()
        return next(
            (key for key in ("x509_subject_alternative_name", "x509_common_name") if key in facts), None
        )

    def peer_identities(self) -> list[bytes] | None:
        return self.auth_context().get(self.peer_identity_key() or "")

    def set_compression(self, compression: object) -> None:
        """Does nothing, since replies are never compressed."""

    def disable_next_message_compression(self) -> None:
        """Does nothing, since replies are never compressed."""

    def set_code(self, code: Any) -> None:
        self._rpc.code = code

    def code(self) -> Any:
        return self._rpc.code

    def set_details(self, details: str | bytes) -> None:
        self._rpc.status_text = details.decode(errors="replace") if isinstance(details, bytes) else details

    def set_trailing_metadata(self, trailing_metadata: Metadata) -> None:
        self._rpc.trailing_metadata = trailing_metadata

    def _set_aborted(self, code: Any, details: str, trailing_metadata: Metadata | None) -> None:
        self._rpc.aborted = True
        self.set_code(code)
        self.set_details(details)
        self._rpc.trailing_metadata = trailing_metadata or self._rpc.trailing_metadata

    def parse(self, message: bytes) -> Any:
        deserializer = self._handler.request_deserializer
        return deserializer(message) if deserializer else message

    def serialize(self, message: Any) -> bytes:
        serializer = self._handler.response_serializer
        data = serializer(message) if serializer else message
        if not isinstance(data, bytes):
            raise TypeError(f"a reply must be serialized to bytes, not to {type(data).__name__}")
        return data


class PlainContext(_Context, grpc.ServicerContext):
    def is_active(self) -> bool:
        self._rpc.notices_end = True
        return not self._rpc.is_over

    def time_remaining(self) -> float:
        remaining = self._rpc.time_remaining()
        return _NO_DEADLINE - time.time() if remaining is None else remaining

    def add_callback(self, callback: Callable[[], None]) -> bool:
        if active := self.is_active():
            step = functools.partial(_callback_threads.submit, callback, _run_callback, (callback,))
            self._rpc.host.loop.call_soon_threadsafe(self._rpc.on_end, step)
        return active

    def cancel(self) -> bool:
        self._set_aborted(grpc.StatusCode.CANCELLED, "CANCELLED", None)
        self._rpc.after_output(functools.partial(self._rpc.send_status, "app_error"))
        return True

    def send_initial_metadata(self, initial_metadata: Metadata) -> None:
        if self._rpc.cancelled:
            raise RpcEndedError
        if self._rpc.metadata_sent:
            raise ValueError("the initial metadata has been sent already")
        self._rpc.after_output(self._rpc.start_metadata(initial_metadata))

    def trailing_metadata(self) -> Any:
        return self._rpc.trailing_metadata

    def details(self) -> Any:
        text = self._rpc.status_text
        return None if text is None else text.encode(errors="replace")

    def abort(self, code: Any, details: str = "", trailing_metadata: Metadata = ()) -> NoReturn:
        if code == grpc.StatusCode.OK:
            code, details = grpc.StatusCode.UNKNOWN, ""
        self._set_aborted(code, details, trailing_metadata)
        raise Exception  # interceptors know an abort by this bare type

    def abort_with_status(self, status: Any) -> NoReturn:
        self.abort(status.code, status.details, status.trailing_metadata)

    @property
    def _state(self) -> SimpleNamespace:
        """Imitates a private attribute of grpcio's, which the usual metrics and tracing interceptors read."""
        client = "cancelled" if self._rpc.cancelled else "open"
        return SimpleNamespace(
            client=client, code=self.code(), details=self.details(), aborted=self._rpc.aborted
        )

    def parse(self, message: bytes) -> Any:
        try:
            return super().parse(message)
        except Exception as error:
            raise BadMessageError("Exception deserializing request!") from error

    def serialize(self, message: Any) -> bytes:
        try:
            return super().serialize(message)
        except Exception as error:
            raise BadMessageError("Failed to serialize response!") from error


class PlainRequests:
    """A plain method's requests. Not a generator, since a servicer may pass it to another thread's stub."""

    def __init__(self, rpc: RpcState, context: PlainContext) -> None:
        self._rpc = rpc
        self._context = context

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        rpc = self._rpc
        try:
            if not rpc.requests and not rpc.input_ended:
                rpc.run_on_loop(rpc.fetch_requests())
        except CallEndedError:
            pass
        if rpc.cancelled:
            raise RpcEndedError
        if not rpc.requests:
            raise StopIteration
        return self._context.parse(rpc.requests.popleft())


class AsyncContext(_Context, grpc.aio.ServicerContext[Any, Any]):
    _paused_at = 0.0
    _given_code: Any = None

    async def read(self) -> Any:
        rpc = self._rpc
        if not rpc.requests and not rpc.input_ended:
            await rpc.fetch_requests()
        return self.parse(rpc.requests.popleft()) if rpc.requests else grpc.aio.EOF

    def serialize(self, message: Any) -> bytes:
        if not self._handler.response_serializer and isinstance(message, str | None):
            return (message or "").encode()
        return super().serialize(message)

    async def requests(self) -> AsyncIterator[Any]:
        while (request := await self.read()) is not grpc.aio.EOF:
            yield request

    async def write(self, message: Any) -> None:
        if self._rpc.aborted:
            raise grpc.aio.AbortError("Locally aborted.")
        self._rpc.metadata_sent = True
        await self._rpc.emit(self.serialize(message))
        # A method that never awaits would keep its own messages, and the beats, from leaving.
        if time.monotonic() - self._paused_at > 0.002:
            await asyncio.sleep(0)
            self._paused_at = time.monotonic()

    async def send_initial_metadata(self, initial_metadata: Any) -> None:
        if self._rpc.metadata_sent:
            raise grpc.aio.UsageError("the initial metadata has been sent already")
        self._rpc.start_metadata(initial_metadata)()

    def set_code(self, code: Any) -> None:
        """grpc.aio takes a status's number too, though the threaded server does not."""
        self._given_code = code
        self._rpc.code = (
            _CODES_BY_NUMBER.get(code, grpc.StatusCode.UNKNOWN) if isinstance(code, int) else code
        )

    def code(self) -> Any:
        return self._given_code

    async def abort(self, code: Any, details: str = "", trailing_metadata: Any = ()) -> NoReturn:
        """Send the status now. Nothing that the method does afterwards can change or delay it."""
        if self._rpc.aborted:
            raise grpc.aio.UsageError("abort has been called already")
        self._set_aborted(code, details or self.details(), trailing_metadata)
        await self._rpc.finish(b"", working=True)
        raise grpc.aio.AbortError("Locally aborted.")

    async def abort_with_status(self, status: Any) -> NoReturn:
        await self.abort(status.code, status.details, status.trailing_metadata)

    def time_remaining(self) -> Any:
        return self._rpc.time_remaining()

    def trailing_metadata(self) -> Any:
        return self._rpc.trailing_metadata or ()

    def details(self) -> str:
        return self._rpc.status_text or ""

    def add_done_callback(self, callback: Any) -> None:
        self._rpc.on_end(functools.partial(_run_callback, callback, self))

    def cancelled(self) -> bool:
        return self._rpc.cancelled

    def done(self) -> bool:
        return self._rpc.is_over or self._rpc.aborted


def _run_callback(callback: Callable[..., object], *arguments: object) -> None:
    try:
        callback(*arguments)
    except Exception:
        log.exception("a servicer's callback failed")
