"""WSGI requests, each on a thread of the default pool. Where PEP 3333 is silent, this follows gunicorn."""

import contextlib
import contextvars
import functools
import io
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote
from wsgiref.util import FileWrapper, is_hop_by_hop

from app_protos import link_pb2 as wire
from app_protos.link_pb2 import Frame
from app_protos.web import Request
from app_worker.errors import CallEndedError
from app_worker.runtime.adapters.threaded import ThreadedCall
from app_worker.runtime.calls import Host

_STATUS = re.compile(r"[2-5]\d\d( .*)?")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_BAD_VALUE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_UNLIMITED = sys.maxsize
_ENVIRON: dict[str, Any] = {
    "wsgi.version": (1, 0),
    "wsgi.input_terminated": True,
    "wsgi.file_wrapper": FileWrapper,
    "wsgi.multiprocess": True,  # even one worker runs beside the next during a restart
    "wsgi.run_once": False,
    "SERVER_SOFTWARE": "app-supervisor",
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.context = contextvars.Context()


_this_thread = _ThreadState()


class ClientGoneError(ConnectionResetError):
    """Raised by `wsgi.input` and by `write`. Frameworks expect an OSError there."""


class WsgiCall(ThreadedCall):
    is_threaded = True

    def __init__(self, host: Host, frame: Frame, payload: bytes, request: Request) -> None:
        ThreadedCall.__init__(self, host, frame, payload, request.route)
        self.request = request
        self._status = 0
        self._head = b""
        self._bytes_left = _UNLIMITED  # bytes that the response may still take
        self._head_sent = False
        self._complete = False
        self._client_gone = False

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.DISCONNECT:
            self._client_gone = True
            if self.notices_end and (self._head_sent or not self.input_ended):
                # A stream has no timeout left to free its thread, so it ends with its client.
                self.answer()
                self.cancel()
        super().receive(frame, payload)

    def _respond(self, body: bytes, status: int) -> None:
        """End the response without waiting for the app's `close`, which may be slow."""
        self.answer(body, bool(self.offloads), status, self._head)

    # The rest runs on the request's thread.

    def run_app(self) -> bytes:
        """Call the app in a context that lasts as long as the thread. Django keeps its caches there."""
        self.begin()
        self.claim_thread()
        _this_thread.context.run(self._call_app, contextvars.copy_context())
        return b""

    def _call_app(self, own_variables: contextvars.Context) -> None:
        app = self.host.app.wsgi
        assert app is not None
        tokens = [variable.set(value) for variable, value in own_variables.items()]
        try:
            chunks = app(self._make_environ(), self._start_response)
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

    def _make_environ(self) -> dict[str, Any]:
        request = self.request
        path = uri = request.raw_path
        if "%" in path:
            path = unquote(path, "latin-1")
        query, root = request.query, request.root_path
        body, self.payload = self.payload, b""
        environ = _ENVIRON.copy()
        environ["wsgi.url_scheme"] = "https" if request.scheme in ("https", "wss") else "http"
        environ["wsgi.input"] = (
            io.BytesIO(body) if self.input_ended else io.BufferedReader(_Upload(self, body))
        )
        environ["wsgi.errors"] = sys.stderr
        environ["wsgi.multithread"] = self.threads.width > 1
        environ["SERVER_PROTOCOL"] = f"HTTP/{request.http_version}"
        environ["SERVER_NAME"], environ["SERVER_PORT"] = request.server_host, request.server_port
        environ["REMOTE_ADDR"], environ["REMOTE_PORT"] = request.client_host, request.client_port
        environ["REQUEST_METHOD"] = request.method or "GET"  # a WebSocket's handshake has none
        environ["RAW_URI"] = f"{uri}?{query}" if query else uri
        environ["SCRIPT_NAME"], environ["PATH_INFO"] = root, path[len(root) :]
        environ["QUERY_STRING"] = query
        parts = iter(self.headers.decode("latin-1").split("\n"))
        for name in parts:
            value = next(parts, "")
            if key := _environ_key(name):
                environ[key] = f"{environ[key]},{value}" if key in environ else value
        return environ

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
            if not value.isprintable() and _BAD_VALUE.search(value):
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
        for chunk in chunks:
            if chunk:
                if self._complete:  # it has more than its Content-Length, or a body where none may be
                    return
                self._write(chunk)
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
        if self._bytes_left or len(chunk) > self.largest_piece or not status:
            self._stream(chunk, status)
            chunk, status = b"", 0
        if not self._bytes_left:
            self._complete = True
            self.after_output(functools.partial(self._respond, chunk, status))

    def _stream(self, chunk: bytes, status: int) -> None:
        with self.while_connected():
            if status:
                self.emit_from_thread(b"", status=status, headers=self._head)
            for at in range(0, len(chunk), self.largest_piece):
                self.emit_from_thread(chunk[at : at + self.largest_piece])

    @contextlib.contextmanager
    def while_connected(self) -> Iterator[None]:
        self.notices_end = True  # before the check, so that a disconnect is seen either here or in `receive`
        try:
            if self._client_gone:
                raise CallEndedError
            yield
        except CallEndedError:
            raise ClientGoneError("the client has gone, or the request has timed out") from None


class _Upload(io.RawIOBase):
    """A request body that is still arriving. If it is cut short, reading raises rather than ends."""

    def __init__(self, call: WsgiCall, start: bytes) -> None:
        self._call = call
        self._rest = memoryview(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest and not self._call.input_ended:
            self._rest = memoryview(b"".join(self._next_pieces()))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def readall(self) -> bytes:
        """The inherited method would call `readinto` for every 8 KiB."""
        with io.BytesIO() as whole:
            whole.write(self._rest)
            self._rest = memoryview(b"")
            while not self._call.input_ended:
                whole.writelines(self._next_pieces())
            return whole.getvalue()

    def _next_pieces(self) -> list[bytes]:
        with self._call.while_connected():
            return self._call.run_on_loop(self._call.take_input())


@functools.lru_cache(512)
def _environ_key(name: str) -> str:
    """A header's key in `environ`, or "" to drop the header.

    A name with an underscore is dropped, since it could pass for a header that a proxy has vouched for.
    """
    if "_" in name:
        return ""
    key = name.upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


@functools.lru_cache(512)
def _response_name(name: str) -> str:
    """Check a header's name and return it in lower case, or "" if only the door may send that header."""
    if not _TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid header name")
    lowered = name.lower()
    return "" if is_hop_by_hop(name) or lowered == "date" else lowered


@functools.lru_cache(128)
def _status_code(status: str) -> int:
    if not _STATUS.fullmatch(status):
        raise ValueError(f"{status!r} is not a status from 200 to 599, such as '200 OK'")
    return int(status[:3])
