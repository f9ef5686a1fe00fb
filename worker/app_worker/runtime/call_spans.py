"""A span around each call. Offloaded work inherits it, as it does any context variable."""

import logging
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from app_protos import tracing
from app_protos.formats import headers
from app_worker.runtime.link_call import LinkCall

Traced = Callable[[LinkCall], Coroutine[Any, Any, None]]


def start(app: str) -> Traced | None:
    """Set up tracing, and return a wrapper for `call.run`. None if traces are off or can't be set up.

    Call this after the lifespan has started. A process's tracer provider can be set only once, and the app's
    own must win.
    """
    if not tracing.wanted():
        return None
    try:
        from opentelemetry import context, propagate, trace

        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(tracing.new_provider(app))
    except (ImportError, ValueError) as error:  # ValueError: a bad OTEL_* variable
        logging.getLogger("app_worker").warning(
            "calls are not traced: %s. Traces need opentelemetry-sdk and opentelemetry-exporter-otlp in %s",
            *(error, sys.executable),
        )
        return None
    tracer = trace.get_tracer("app_worker")

    async def traced(call: LinkCall) -> None:
        # Adopt the caller's span and baggage. Each call has its own copy of the context, so there is no need
        # to detach.
        context.attach(propagate.extract(headers.unpack_metadata(call.headers)))
        attributes = {"supervisor.app": app, "supervisor.call_id": call.call_id}
        with tracer.start_as_current_span(call.name, attributes=attributes) as span:
            await call.run()
            if call.failure or call.cancelled:
                span.set_status(trace.StatusCode.ERROR, call.failure or "cancelled")

    return traced
