"""Why a call can fail, and the status that each door gives for it."""

from app_protos.link_pb2 import Failure

# gRPC status names, in the order of their numbers from 1, each with its usual HTTP status.
HTTP_STATUS = {
    "CANCELLED": 499,
    "UNKNOWN": 500,
    "INVALID_ARGUMENT": 400,
    "DEADLINE_EXCEEDED": 504,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 429,
    "FAILED_PRECONDITION": 400,
    "ABORTED": 409,
    "OUT_OF_RANGE": 400,
    "UNIMPLEMENTED": 501,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DATA_LOSS": 500,
    "UNAUTHENTICATED": 401,
}

_CODES = {
    "unknown_app": "NOT_FOUND",
    "unknown_handler": "NOT_FOUND",
    "invalid_request": "INVALID_ARGUMENT",
    "unauthenticated": "UNAUTHENTICATED",
    "too_large": "RESOURCE_EXHAUSTED",
    "overloaded": "RESOURCE_EXHAUSTED",
    "app_unavailable": "UNAVAILABLE",
    "resource_exhausted": "RESOURCE_EXHAUSTED",
    "deadline_exceeded": "DEADLINE_EXCEEDED",
    # Not UNAVAILABLE: clients retry that unasked, and this call had started.
    "worker_lost": "ABORTED",
    "handler_error": "INTERNAL",
    "cancelled": "CANCELLED",
}
_OWN_HTTP_STATUS = {"too_large": 413, "worker_lost": 502}
# The reasons that tell a caller that none of its call ran.
DID_NOT_RUN = {"app_unavailable", "unknown_handler", "invalid_request", "overloaded", "too_large"}
_RETRYABLE = {"overloaded", "app_unavailable", "resource_exhausted"}


class CallError(Exception):
    """A call's failure, as its caller sees it. `code` is the name of a gRPC status."""

    details = b""  # this failure in its door's own format, such as Temporal's, if the worker built that
    _http_status = 0

    def __init__(
        self, reason: str, message: str, *, code: str = "", retryable: bool | None = None, call_id: str = ""
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.code = code if code in HTTP_STATUS else _CODES.get(reason, "UNKNOWN")
        self.retryable = reason in _RETRYABLE if retryable is None else retryable
        self.call_id = call_id

    def __reduce__(self) -> tuple[object, ...]:
        # Subclasses have constructors of their own, which unpickling must not call.
        return Exception.__new__, (type(self), *self.args), self.__dict__

    @property
    def http_status(self) -> int:
        return self._http_status or _OWN_HTTP_STATUS.get(self.reason) or HTTP_STATUS[self.code]

    def part_way(self) -> "CallError":
        """Restate this refusal for a call that may have started. Its statuses stay the same."""
        message = (
            f"the request was refused part-way, and the app may have acted on some of it: {self.message}"
        )
        error = CallError("interrupted", message, code=self.code)
        error._http_status = self.http_status
        return error

    def as_json(self) -> dict[str, str | bool]:
        return {
            "reason": self.reason,
            "message": self.message,
            "retryable": self.retryable,
            "call_id": self.call_id,
        }

    def as_failure(self) -> Failure:
        message = printable(shorten(self.message, 256 * 1024))
        return Failure(
            reason=self.reason,
            message=message,
            code=self.code,
            retryable=self.retryable,
            details=self.details,
        )


def format_call_id(number: int) -> str:
    return number.to_bytes(8).hex()


def shorten(text: str, limit: int) -> str:
    """Cut text to about `limit` characters. The middle goes, since a traceback says most at its ends."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit} characters cut] {text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Escape lone surrogates, which file names and exceptions can hold and protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()
