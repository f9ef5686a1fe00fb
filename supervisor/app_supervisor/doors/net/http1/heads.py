"""The rules for an HTTP/1.1 request's head that llhttp leaves to its user. They are from RFC 9112."""

import re

from app_protos.errors import CallError
from app_supervisor.doors.net.exchange import Exchange

_ABSOLUTE_TARGET = re.compile(rb"[a-z][a-z0-9+.-]*://(?:[^/?#]*@)?([^/?#]*)", re.IGNORECASE)
_REQUEST_LINE = re.compile(rb"^[\w!#$%&'*+.^`|~-]+ \S+ HTTP/1\.|\A[ -~]+\Z", re.MULTILINE)  # or part of one


def check(exchange: Exchange) -> CallError | None:
    """Return why the request can't be served, or None. An absolute target's host replaces its Host header."""
    headers = exchange.headers
    if exchange.version not in ("1.1", "1.0"):
        return CallError("invalid_request", f"HTTP/{exchange.version} is not spoken in this way")
    if sum(name == b"host" for name, _ in headers) > 1:
        return CallError("invalid_request", "the request has more than one Host header")
    codings = b",".join(value for name, value in headers if name == b"transfer-encoding")
    if {coding.strip() for coding in codings.lower().split(b",")} - {b"", b"identity", b"chunked"}:
        return _not_implemented("the only Transfer-Encoding that is supported is chunked")
    if absolute := _ABSOLUTE_TARGET.match(exchange.target):
        exchange.headers = [(b"host", absolute[1]), *(pair for pair in headers if pair[0] != b"host")]
    return None


def parser_error(error: Exception, data: bytes) -> CallError:
    """The answer to `data`, in which llhttp found `error`."""
    if "method" in str(error) and _REQUEST_LINE.search(data):
        return _not_implemented("the request's method is not one that this server knows")
    return CallError("invalid_request", f"this is not valid HTTP: {error}")


def _not_implemented(message: str) -> CallError:
    return CallError("invalid_request", message, code="UNIMPLEMENTED")
