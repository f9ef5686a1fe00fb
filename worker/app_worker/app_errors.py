"""The errors that an app raises or catches."""

from enum import Enum

from app_protos.errors import HTTP_STATUS, CallError


class AppError(CallError):
    """A failure meant for the caller, who gets it as written.

    `code` is a gRPC status: a `grpc.StatusCode`, its number, or its name in any case.
    """

    def __init__(
        self, message: str, code: str | int | Enum = "FAILED_PRECONDITION", retryable: bool = False
    ) -> None:
        if isinstance(code, Enum):
            name = code.name
        elif isinstance(code, int):
            name = dict(enumerate(HTTP_STATUS, 1)).get(code, "")
        else:
            name = code.upper()
        if name not in HTTP_STATUS:
            raise ValueError(f"{code!r} is not a gRPC error code; use one of {', '.join(HTTP_STATUS)}")
        super().__init__("app_error", str(message), code=name, retryable=bool(retryable))


class ResourceExhaustedError(CallError):
    """The work was refused before it started, because the worker is at a cap."""

    def __init__(self, resource: str, limit: int) -> None:
        super().__init__("resource_exhausted", f"{resource} is at its limit of {limit}")
        self.resource = resource
        self.limit = limit


class CallEndedError(Exception):
    """Raised by `heartbeat` once nobody waits for the call. It is how a thread learns to stop."""


class ProcessDiedError(Exception):
    """The child that `run_in_process` used exited without an answer."""


class RefusalError(CallError):
    """The runtime has rejected a request or a reply.

    This reaches the caller as written, unlike a plain CallError, which may come from a client that the
    handler used.
    """


PUBLIC_ERRORS = (AppError, ResourceExhaustedError, RefusalError)
