"""Make a WSGI request's `environ`, with the stream that gives its body."""

import functools
import io
import re
import sys
from typing import Any
from urllib.parse import unquote

from app_protos.formats.web_request import Request
from app_worker.app_errors import CallEndedError
from app_worker.runtime.adapters.threaded import ThreadedCall
from app_worker.runtime.adapters.wsgi.file_wrapper import FileWrapper

_HOST = re.compile(r"(.*?)(?::(\d+))?$")
_ENVIRON: dict[str, Any] = {
    "wsgi.version": (1, 0),
    "wsgi.input_terminated": True,
    "wsgi.file_wrapper": FileWrapper,
    "wsgi.multiprocess": True,  # even one worker runs beside the next during a restart
    "wsgi.run_once": False,
    "SERVER_SOFTWARE": "app-supervisor",
}


class ClientGoneError(ConnectionResetError):
    """Raised by `wsgi.input` and by `write`. Frameworks expect an OSError there."""


def make_environ(call: ThreadedCall, request: Request) -> dict[str, Any]:
    uri, path = request.raw_path, unquote(request.raw_path, "latin-1")
    query, root = request.query, request.root_path
    body, call.payload = call.payload, b""
    environ = _ENVIRON.copy()
    environ["wsgi.url_scheme"] = "https" if request.scheme in ("https", "wss") else "http"
    environ["wsgi.input"] = io.BytesIO(body) if call.input_ended else io.BufferedReader(_Upload(call, body))
    environ["wsgi.errors"] = sys.stderr
    environ["wsgi.multithread"] = call.threads.width > 1
    environ["SERVER_PROTOCOL"] = f"HTTP/{request.http_version}"
    environ["SERVER_NAME"], environ["SERVER_PORT"] = request.server_host, request.server_port
    environ["REMOTE_ADDR"] = request.client_host
    if request.client_host:
        environ["REMOTE_PORT"] = request.client_port
    environ["REQUEST_METHOD"] = request.method or "GET"  # a WebSocket's handshake has none
    environ["RAW_URI"] = f"{uri}?{query}" if query else uri
    environ["SCRIPT_NAME"], environ["PATH_INFO"] = root, path[len(root) :]
    environ["QUERY_STRING"] = query
    parts = iter(call.headers.decode("latin-1").split("\n"))
    for name in parts:
        value = next(parts, "")
        if key := _environ_key(name):
            environ[key] = f"{environ[key]},{value}" if key in environ else value
    if not request.server_port:  # a Unix socket
        name, port = _HOST.match(environ.get("HTTP_HOST", request.server_host)).groups()  # type: ignore[union-attr]
        usual = "443" if environ["wsgi.url_scheme"] == "https" else "80"
        environ["SERVER_NAME"], environ["SERVER_PORT"] = name, port or usual
    if call.input_ended and "CONTENT_LENGTH" not in environ and (body or "HTTP_TRANSFER_ENCODING" in environ):
        environ["CONTENT_LENGTH"] = str(len(body))  # or Django would read none of it
        environ.pop("HTTP_TRANSFER_ENCODING", None)
    return environ


@functools.lru_cache(512)
def _environ_key(name: str) -> str:
    """A header's key in `environ`, or "" to drop the header.

    A name with an underscore is dropped, since it could pass for a header that a proxy has vouched for.
    """
    if "_" in name:
        return ""
    key = name.upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


class _Upload(io.RawIOBase):
    """A large request body, which the front has whole and sends on demand."""

    def __init__(self, call: ThreadedCall, start: bytes) -> None:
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
        try:
            return self._call.run_on_loop(self._call.take_input())
        except CallEndedError:
            raise ClientGoneError("the request has timed out") from None
