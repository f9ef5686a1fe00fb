"""The errors that an app raises or catches, and the report of one that it fails to catch."""

import contextlib
import logging
import sys
from enum import Enum

from app_protos.errors import HTTP_STATUS, CallError

log = logging.getLogger("app_worker")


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


def report_crash(error: BaseException, name: str, call_id: str = "") -> None:
    """Log an exception that the app did not catch, and send it to Sentry if the app uses that.

    `name` is the handler, route or task that raised. Sentry hooks web frameworks by itself, but knows nothing
    of handlers. It drops a second report of the same exception, so none is counted twice.
    """
    if sentry := sys.modules.get("sentry_sdk"):
        with contextlib.suppress(Exception):  # the call must still get its answer
            sentry.capture_exception(error, tags={"handler": name, "call_id": call_id})
    log.error("%s failed", name, exc_info=error)
