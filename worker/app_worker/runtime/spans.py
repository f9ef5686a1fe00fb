"""A span around each handler. Offloaded work inherits it, as it does any context variable."""

import logging
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from app_protos import headers, tracing
from app_worker.runtime.calls import LinkCall


def start(app: str) -> Callable[[LinkCall], Coroutine[Any, Any, None]] | None:
    """Returns what to run in place of `call.run`. An app's own tracer provider is kept."""
    try:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(tracing.new_provider(app))
    except ImportError:
        logging.getLogger("app_worker").warning(
            "handlers are not traced. Run: %s -m pip install opentelemetry-sdk opentelemetry-exporter-otlp",
            sys.executable,
        )
        return None
    tracer = trace.get_tracer("app_worker")
    propagator = TraceContextTextMapPropagator()

    async def traced(call: LinkCall) -> None:
        parent = propagator.extract(headers.unpack_metadata(call.headers))
        attributes = {"supervisor.app": app, "supervisor.call_id": call.call_id}
        with tracer.start_as_current_span(call.handler or "ASGI", parent, attributes=attributes) as span:
            await call.run()
            if call.failure or call.cancelled:
                span.set_status(trace.StatusCode.ERROR, call.failure or "cancelled")

    return traced
