"""One call's messages, metadata and status, as both kinds of context see them."""

import functools
import re
import time
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import quote

import grpc

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.formats import headers
from app_protos.link_pb2 import Frame
from app_worker.app_errors import RefusalError
from app_worker.runtime.adapters.threaded import ThreadedCall
from app_worker.runtime.link_call import CallHost

Metadata = Iterable[tuple[str, str | bytes]]

_KEY = re.compile(r"[0-9a-z_.-]+")
# Metadata keys that only the door may send, or that HTTP/2 forbids.
_RESERVED = {
    *(
        "content-type",
        "content-length",
        "grpc-status",
        "grpc-message",
        "grpc-encoding",
        "grpc-accept-encoding",
    ),
    *("connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"),
}
_METADATA_LIMIT = 32 * 1024
_IDLE_SECONDS = 0.25


class Metadatum(NamedTuple):
    key: str
    value: str | bytes


class RpcState(ThreadedCall):
    code: Any = None  # a grpc.StatusCode, if the servicer has set one
    status_text: str | None = None
    trailing_metadata: Metadata | None = None
    aborted = False
    metadata_sent = False
    streams = False  # whether the called method streams, even if an interceptor replaces it

    def __init__(self, host: CallHost, frame: Frame, payload: bytes) -> None:
        super().__init__(host, frame, b"")
        self.caller = frame.rpc
        self.requests = deque([payload] if self.input_ended else ())
        self._on_end: list[Callable[[], object]] = []

    @property
    def is_over(self) -> bool:
        return self.ended or self.answered

    @functools.cached_property
    def invocation_metadata(self) -> tuple[Metadatum, ...]:
        pairs = ((key.decode(), value.decode("latin-1")) for key, value in headers.unpack(self.headers))
        return tuple(
            Metadatum(key, value)
            for key, text in pairs
            for value in (headers.binary_values(text) if key.endswith("-bin") else [text])
        )

    def time_remaining(self) -> float | None:
        return max(0.0, self.caller.deadline - time.monotonic()) if self.caller.deadline else None

    async def fetch_requests(self) -> None:
        """Wait for more of a client's stream, or for its end."""
        # A two-way stream may be quiet for as long as its client likes, so that wait lifts the timeout.
        idle = self.streams and self.deadline and self.until_first
        timer = idle and self.host.loop.call_later(_IDLE_SECONDS, self._say_idle)
        try:
            messages = await self.take_input()
        finally:
            if timer:
                timer.cancel()
        self.requests.extend(messages[:-1] if self.input_ended else messages)

    def _say_idle(self) -> None:
        if self.deadline and not self.is_over:
            self._send_head(102, b"")

    def start_metadata(self, metadata: Metadata) -> Callable[[], None]:
        """Check and pack the initial metadata. Returns a callback that sends it, to be run on the loop."""
        packed, self.metadata_sent = _pack(metadata), True
        return functools.partial(self._send_head, 200, packed)

    def _send_head(self, status: int, packed: bytes) -> None:
        if not self.is_over:
            if self.streams and self.until_first:
                self.deadline = 0
            self.host.link.send(self.number, wire.DATA, status=status, headers=packed)

    async def finish(self, reply: bytes, working: bool = False) -> None:
        """Send the status that the servicer has set. `working` means that its method has yet to return."""
        if self.answered:
            return
        if self.code not in (None, grpc.StatusCode.OK):
            self.send_status("app_error", working)
        elif self.trailing_metadata or self.status_text:
            trailers = [_pack(self.trailing_metadata)]
            if self.status_text:
                trailers.append(b"grpc-message\n" + quote(self.status_text, errors="replace").encode())
            await self.reply(reply, working=working, status=200, headers=b"\n".join(filter(None, trailers)))
        else:
            await self.reply(reply, working=working)

    def send_status(self, reason: str, working: bool = False) -> None:
        """End the call with the servicer's status, which is not OK."""
        error = CallError(reason, self.status_text or "", code=getattr(self.code, "name", "UNKNOWN"))
        self.failure = reason
        self.answer(
            working=working, failure=error.as_failure(), status=200, headers=_pack(self.trailing_metadata)
        )

    def on_end(self, step: Callable[[], object]) -> None:
        """Have the loop call `step` once the call has been answered or cancelled."""
        if self.is_over:
            step()
        else:
            self._on_end.append(step)

    def wake(self) -> None:
        super().wake()
        while self._on_end and self.is_over:
            self.host.loop.call_soon(self._on_end.pop(0))


def _pack(metadata: Metadata | None) -> bytes:
    pairs = []
    for key, value in metadata or ():
        if not _KEY.fullmatch(key):
            raise RefusalError("handler_error", f"{key!r} is not a valid metadata key")
        data = value.encode() if isinstance(value, str) else value
        if key.endswith("-bin"):
            data = b64encode(data).rstrip(b"=")
        elif not (data.isascii() and data.decode().isprintable()):
            raise RefusalError(
                "handler_error", f"the metadata {key!r} must be printable ASCII, or end in -bin"
            )
        if key not in _RESERVED:
            pairs.append((key.encode(), data.strip()))
    if len(packed := headers.pack(pairs)) > _METADATA_LIMIT:
        raise RefusalError(
            "handler_error", f"the metadata has {len(packed)} bytes; the limit is {_METADATA_LIMIT}"
        )
    return packed
