"""A request to a WSGI app, on a thread of the default pool."""

import contextvars
import functools
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.util import is_hop_by_hop

from app_protos import link_pb2 as wire
from app_protos.formats.web_request import Request
from app_protos.link_pb2 import Frame
from app_worker.app_errors import CallEndedError
from app_worker.runtime.adapters.threaded import ThreadedCall
from app_worker.runtime.adapters.wsgi.environ import ClientGoneError, make_environ
from app_worker.runtime.adapters.wsgi.file_wrapper import FileWrapper
from app_worker.runtime.adapters.wsgi.spool import BLOCK, Backlog, Spool
from app_worker.runtime.link_call import CallHost

_STATUS = re.compile(r"[2-9]\d\d( .*)?")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_BAD_VALUE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_UNLIMITED = sys.maxsize
_TRAILING_CHUNKS = 16  # how many empty chunks may follow a complete body before it is closed unfinished


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.context = contextvars.Context()


_this_thread = _ThreadState()


def keep_context_of_this_thread() -> None:
    """Let the views that run on this thread see the context variables that it has now."""
    _this_thread.context = contextvars.copy_context()


@functools.cache
def _spool_of(host: CallHost) -> Spool:
    return Spool(host.max_spooled)


class WsgiCall(ThreadedCall):
    is_threaded = True
    _backlog: Backlog | None = None
    _file: io.FileIO | None = None  # the reply's file, while the loop sends it

    def __init__(self, host: CallHost, frame: Frame, payload: bytes, request: Request) -> None:
        super().__init__(host, frame, payload, request.route)
        self.request = request
        self._status = 0
        self._head = b""
        self._bytes_left = _UNLIMITED  # bytes that the response may still take
        self._head_sent = False
        self._complete = False
        self._client_gone = False

    async def serve(self) -> None:
        try:
            await self.submit(self._run_app)
        finally:
            await self.flush()

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DISCONNECT:
            self._client_gone = True
            if self.notices_end and self._head_sent:
                # A stream has no timeout left to free its thread, so it ends with its client.
                self.answer()
                self.cancel()
        super().receive(frame, payload)

    def cancel(self) -> None:
        super().cancel()
        self._drop_output()

    def _drop_output(self) -> None:
        if self._backlog:
            self._backlog.close()
        if self._file:
            self._file.close()

    async def flush(self) -> None:
        try:
            await super().flush()
        finally:
            self._drop_output()

    async def _send_file(self, file: io.FileIO, offsets: range) -> None:
        with file:
            for at in offsets[::BLOCK]:
                size = min(BLOCK, offsets.stop - at)
                if self.ended:
                    raise CallEndedError
                if len(block := os.pread(file.fileno(), size, at)) < size:
                    raise OSError("the reply's file shrank while it was being sent")
                await self.emit_body(block)

    def _respond(self, body: bytes, status: int) -> None:
        """End the response without waiting for the app's `close`, which may be slow."""
        self.answer(body, bool(self.offloads), status, self._head)

    # The rest runs on the request's thread.

    def _run_app(self) -> None:
        """Call the app in a context that lasts as long as the thread. Django keeps its caches there."""
        self.begin()
        _this_thread.context.run(self._call_app, contextvars.copy_context())

    def _call_app(self, own_variables: contextvars.Context) -> None:
        app = self.host.app.wsgi
        assert app is not None
        tokens = [variable.set(value) for variable, value in own_variables.items()]
        try:
            chunks = app(make_environ(self, self.request), self._start_response)
            try:
                self._send_all(chunks)
            finally:
                if hasattr(chunks, "close"):
                    chunks.close()
        except ClientGoneError:
            if self._client_gone:
                self.host.loop.call_soon_threadsafe(self.answer)
        finally:
            for token in tokens:
                token.var.reset(token)

    def _start_response(
        self, status: str, headers: Iterable[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._head_sent:
            raise exc_info[1].with_traceback(exc_info[2])
        if self._status and not exc_info:
            raise RuntimeError("start_response was called twice, without exc_info")
        code, length = _status_code(status), _UNLIMITED
        parts: list[str] = []
        for name, value in headers:
            if _BAD_VALUE.search(value):
                raise ValueError(f"the value of the header {name!r} has a control character")
            lowered = _response_name(name)
            if lowered == "content-length":
                if code == 204:
                    continue
                length = int(value)
            if lowered:
                parts += lowered, value.strip(" \t")
        self._status, self._head = code, "\n".join(parts).encode("latin-1")
        self._bytes_left = 0 if code in (204, 304) or self.request.method == "HEAD" else length
        return self._write

    def _send_all(self, chunks: Iterable[bytes]) -> None:
        if type(chunks) is list and not self._head_sent:
            chunks = [b"".join(chunks)]
            self._bytes_left = min(self._bytes_left, len(chunks[0]))
        if type(chunks) is FileWrapper and len(offsets := chunks.plain_range()[: self._bytes_left]) > BLOCK:
            self._write_file(chunks.filelike.fileno(), offsets)
            chunks = ()
        trailing = 0
        for chunk in chunks:
            if self._complete:  # let the app run to its end, unless it has more than may be sent
                if chunk or (trailing := trailing + 1) > _TRAILING_CHUNKS:
                    return
            elif chunk:
                self._write(chunk)
            elif self._status:
                # This sends the head, and is the app's only way to learn that its client has gone.
                self._write(b"")
        if not self._complete:
            self._bytes_left = 0
            self._write(b"")

    def _write(self, chunk: bytes) -> None:
        """Send a piece of the body. A small response of known length goes whole, and others are streamed."""
        if not isinstance(chunk, bytes):
            raise TypeError(f"a WSGI app's body must be bytes, not {type(chunk).__name__}")
        if not self._status:
            raise RuntimeError("the WSGI app did not call start_response before its body")
        if self._complete:
            return
        chunk = chunk[: self._bytes_left]
        self._bytes_left -= len(chunk)
        status = 0 if self._head_sent else self._status
        self._head_sent = True
        if self._bytes_left or not self.fits(chunk) or not status:
            self._stream(chunk, status)
            chunk, status = b"", 0
        if not self._bytes_left:
            self._complete = True
            self.after_output(functools.partial(self._respond, chunk, status))

    def _stream(self, chunk: bytes, status: int) -> None:
        if self._backlog is None:
            self._backlog = Backlog(self, _spool_of(self.host))
        self.notices_end = True  # before the check, so that a disconnect is seen either here or in `receive`
        try:
            if self._client_gone or self.ended:
                raise CallEndedError
            if status:
                self.emit_from_thread(b"", status=status, headers=self._head)
            self._backlog.write(chunk)
        except CallEndedError:
            raise ClientGoneError("the client has gone, or the request has timed out") from None

    def _write_file(self, descriptor: int, offsets: range) -> None:
        """Leave a file for the loop to send, through a descriptor that outlives the app's `close`."""
        self._write(b"")
        self._file = io.FileIO(os.dup(descriptor))
        self.send_in_turn(functools.partial(self._send_file, self._file, offsets))


@functools.lru_cache(512)
def _response_name(name: str) -> str:
    """Check a header's name and return it in lower case, or "" if only the door may send that header."""
    if not _TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid header name")
    lowered = name.lower()
    return "" if is_hop_by_hop(name) or lowered == "date" else lowered


def _status_code(status: str) -> int:
    if not _STATUS.fullmatch(status):
        raise ValueError(f"{status!r} is not a status from 200 to 999, such as '200 OK'")
    return int(status[:3])
