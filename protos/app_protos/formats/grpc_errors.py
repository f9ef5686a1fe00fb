"""A CallError as a gRPC status with google.rpc.ErrorInfo, and back."""

from collections.abc import Iterable
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from app_protos.errors import CallError, shorten

_DETAILS = "grpc-status-details-bin"
# gRPC clients start to reject trailers past 8 KB. The short text is sent twice, once percent-encoded, and the
# full message once.
_TEXT_BYTES = 700
_MESSAGE_BYTES = 2600
# The reasons for statuses that gRPC made itself, which carry no ErrorInfo. Its RESOURCE_EXHAUSTED is not
# `too_large`, since a proxy or the client itself may give that for a call that ran.
_REASONS = {
    "DEADLINE_EXCEEDED": "deadline_exceeded",
    "CANCELLED": "cancelled",
}


def status_of(error: CallError, limit: int = 0) -> Any:
    """Convert `error` to a google.rpc.Status, with its message cut to `limit` bytes if that is given."""
    message = _fit(error.message, limit or _MESSAGE_BYTES)
    fields = {"message": message, "retryable": str(error.retryable).lower(), "call_id": error.call_id}
    status = status_pb2.Status(code=grpc.StatusCode[error.code].value[0], message=_fit(message, _TEXT_BYTES))
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason, domain="app-supervisor", metadata=fields)
    )
    return status


def _fit(text: str, limit: int) -> str:
    size = len(text.encode())
    return text if size <= limit else shorten(text, limit - 40 if text.isascii() else limit // 4 - 40)


def error_from(failure: Any) -> CallError:
    trailers: Iterable[tuple[str, Any]] = failure.trailing_metadata() or ()
    code = failure.code().name
    for name, value in trailers:
        if name == _DETAILS:
            for detail in status_pb2.Status.FromString(value).details:
                if detail.Unpack(info := error_details_pb2.ErrorInfo()):
                    fields = info.metadata
                    retryable = fields["retryable"] == "true"
                    return CallError(
                        info.reason,
                        fields["message"],
                        code=code,
                        retryable=retryable,
                        call_id=fields["call_id"],
                    )
    # Not retryable: a connection can break after its call has started.
    return CallError(
        _REASONS.get(code, "connection_failed"), failure.details() or code, code=code, retryable=False
    )
