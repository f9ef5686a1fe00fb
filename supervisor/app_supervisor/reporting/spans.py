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
        self._open: dict[int, trace.Span] = {}  # by call number

    def started(self, call: Call, app: str) -> None:
        parent = propagate.extract(headers.unpack_metadata(call.headers))
        attributes = {"supervisor.app": app, "supervisor.call_id": call.call_id}
        span = self._open[call.number] = self._tracer.start_span(
            app, parent, trace.SpanKind.SERVER, attributes
        )
        # The worker's parent is this span. Baggage is not injected, so it passes on as it came.
        own: dict[str, str] = {}
        propagate.inject(own, trace.set_span_in_context(span, Context()))
        pairs = [(name.encode(), value.encode()) for name, value in own.items()]
        replaced = {name for name, _ in pairs} | ({b"tracestate"} if "traceparent" in own else set())
        kept = [pair for pair in headers.unpack(call.headers) if pair[0] not in replaced]
        call.headers = headers.pack(kept + pairs)

    def ended(self, call: Call, app: str, code: str) -> None:
        if (span := self._open.pop(call.number, None)) is None:
            return
        if call.name not in ("", UNKNOWN):
            span.update_name(f"{app}/{call.name}")
            if call.request:
                method, _, route = call.name.partition(" ")
                span.set_attributes({"http.request.method": method, "http.route": route})
        if call.request and (answer := call.head or call.error):
            status = answer.http_status if isinstance(answer, CallError) else answer.status
            span.set_attribute("http.response.status_code", status)
        if code != "ok":
            span.set_status(trace.StatusCode.ERROR, code)
        span.end()

    def flush(self) -> None:
        self._provider.force_flush(2000)
