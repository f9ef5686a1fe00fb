"""A span for each call in the front, between the caller's and the handler's."""

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from app_protos import headers, tracing
from app_supervisor.routing.call import Call


class Spans:
    def __init__(self) -> None:
        self._provider = tracing.new_provider("app-supervisor")
        self._tracer = self._provider.get_tracer("app_supervisor")
        self._propagator = TraceContextTextMapPropagator()

    def started(self, call: Call, app: str) -> None:
        parent = self._propagator.extract(headers.unpack_metadata(call.headers))
        attributes = {"supervisor.app": app, "supervisor.call_id": call.call_id}
        call.span = self._tracer.start_span(app, parent, trace.SpanKind.SERVER, attributes)
        own: dict[str, str] = {}
        self._propagator.inject(own, trace.set_span_in_context(call.span))
        others = [
            pair for pair in headers.unpack(call.headers) if pair[0] not in (b"traceparent", b"tracestate")
        ]
        call.headers = headers.pack(others + [(name.encode(), value.encode()) for name, value in own.items()])

    def ended(self, call: Call, app: str, code: str) -> None:
        if call.span is None:
            return
        if call.target and call.handler:  # only now is the name known to be no caller's invention
            call.span.update_name(f"{app}/{call.handler}")
        if code != "ok":
            call.span.set_status(trace.StatusCode.ERROR, code)
        call.span.end()

    def flush(self) -> None:
        self._provider.force_flush(2000)
