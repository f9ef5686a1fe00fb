"""A span for each call in the front, between the caller's and the handler's."""

from opentelemetry import propagate, trace
from opentelemetry.context import Context

from app_protos import tracing
from app_protos.errors import CallError
from app_protos.formats import headers
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.endpoints.paths import UNKNOWN


class Spans:
    sees_all = True

    def __init__(self) -> None:
        self._provider = tracing.new_provider("app-supervisor")
        self._tracer = self._provider.get_tracer("app_supervisor")

    def started(self, call: Call, app: str) -> None:
        parent = propagate.extract(headers.unpack_metadata(call.headers))
        attributes = {"supervisor.app": app, "supervisor.call_id": call.call_id}
        call.span = self._tracer.start_span(app, parent, trace.SpanKind.SERVER, attributes)
        # The worker's parent is this span. Baggage is not injected, so it passes on as it came.
        own: dict[str, str] = {}
        propagate.inject(own, trace.set_span_in_context(call.span, Context()))
        pairs = [(name.encode(), value.encode()) for name, value in own.items()]
        replaced = {name for name, _ in pairs} | ({b"tracestate"} if "traceparent" in own else set())
        kept = [pair for pair in headers.unpack(call.headers) if pair[0] not in replaced]
        call.headers = headers.pack(kept + pairs)

    def ended(self, call: Call, app: str, code: str) -> None:
        if call.span is None:
            return
        if call.label != UNKNOWN:
            call.span.update_name(f"{app}/{call.label}")
            if call.request:
                method, _, queue = call.label.partition(" ")
                call.span.set_attributes({"http.request.method": method, "http.route": queue})
        if call.request and (answer := call.head or call.error):
            status = answer.http_status if isinstance(answer, CallError) else answer.status
            call.span.set_attribute("http.response.status_code", status)
        if code != "ok":
            call.span.set_status(trace.StatusCode.ERROR, code)
        call.span.end()

    def flush(self) -> None:
        self._provider.force_flush(2000)
