"""Report an exception that the app did not catch."""

import contextlib
import logging
import sys

log = logging.getLogger("app_worker")


def report(error: BaseException, name: str, call_id: str = "") -> None:
    """Log the error, and send it to Sentry if the app uses that.

    `name` is the handler, route or task that raised. Sentry hooks web frameworks by itself, but knows nothing
    of handlers. It drops a second report of the same exception, so none is counted twice.
    """
    if sentry := sys.modules.get("sentry_sdk"):
        with contextlib.suppress(Exception):  # the call must still get its answer
            sentry.capture_exception(error, tags={"handler": name, "call_id": call_id})
    log.error("%s failed", name, exc_info=error)
