"""Traces and Sentry events, as a real collector on loopback gets them."""

import gzip
import json
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness import eventually, failure

PARENT = f"00-{'ab' * 16}-{'cd' * 8}-01"
TRACED = """
from contextlib import asynccontextmanager
from fastapi import FastAPI, Response
from opentelemetry import baggage, trace
from app_worker import App

@asynccontextmanager
async def own_provider():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    provider = TracerProvider(resource=Resource({"service.name": "its own"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    yield

api = FastAPI()
api.get("/orders/{id}")(lambda id: Response(status_code=503))
app, own = App(asgi=api), App(lifespan=own_provider)

@app.handler
@own.handler
def look() -> dict:
    span = trace.get_current_span().get_span_context()
    return {"trace": f"{span.trace_id:032x}", "user": baggage.get_baggage("user")}
"""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def traced(serve, collector, tmp_path):
    def traced(attribute="app", **env):
        (tmp_path / "traced.py").write_text(TRACED)
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "NO_PROXY": "*"}
        return serve(f'[apps.one]\napp = "traced:{attribute}"', directory=tmp_path, env=env)

    return traced


def exported(s, collector):
    """Stops the supervisor, which sends what it holds. Gives each span, with its service, by name."""
    s.process.terminate()
    assert s.process.wait(60) == 0
    return {
        span.name: (span, attributes(group.resource)["service.name"])
        for body in collector.bodies
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in group.scope_spans
        if scope.scope.name.startswith("app_")
        for span in scope.spans
    }


def attributes(thing):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in thing.attributes}


@pytest.mark.long
def test_baggage_reaches_the_handler_and_the_service_has_the_name_that_it_is_given(traced, collector):
    s = traced(OTEL_RESOURCE_ATTRIBUTES="service.name=checkout")
    seen = s.call("one", "look", metadata={"traceparent": PARENT, "baggage": "user=ann%20lee"})
    assert seen == {"trace": "ab" * 16, "user": "ann lee"}
    assert {service for _, service in exported(s, collector).values()} == {"checkout"}


@pytest.mark.long
def test_only_the_chosen_propagators_are_used(traced):
    s = traced(OTEL_PROPAGATORS="baggage")
    seen = s.call("one", "look", metadata={"traceparent": PARENT, "baggage": "user=ann"})
    assert seen["user"] == "ann" and seen["trace"] != "ab" * 16


@pytest.mark.long
@pytest.mark.parametrize(
    ("env", "logged"),
    [
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "console"}, '"name": "one/look"'),
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, "'pigeon' is not installed"),
        ({"OTEL_PROPAGATORS": "pigeon"}, "Propagator pigeon not found"),
    ],
)
def test_nothing_goes_to_the_endpoint_when_the_variables_say_otherwise(traced, collector, env, logged):
    s = traced(**env)
    if "OTEL_PROPAGATORS" not in env:  # with a bad one, FastAPI's own import of OpenTelemetry fails
        s.call("one", "look")
    assert exported(s, collector) == {}
    assert logged in s.log()


@pytest.mark.long
def test_a_provider_that_a_lifespan_sets_is_kept(traced, collector):
    s = traced("own")
    s.call("one", "look")
    spans = exported(s, collector)
    assert (spans["one/look"][1], spans["look"][1]) == ("app-supervisor", "its own")
    assert "Overriding" not in s.log()


def test_a_request_is_traced_by_its_route(traced, collector):
    s = traced()
    assert s.http.get("/one/orders/7?card=s3cret").status_code == 503
    spans = exported(s, collector)
    (front, _), (worker, _) = spans["one/GET /orders/{id}"], spans["GET /orders/{id}"]
    assert worker.parent_span_id == front.span_id and front.status.message == "server_error"
    expected = {"http.request.method": "GET", "http.route": "/orders/{id}", "http.response.status_code": 503}
    assert expected.items() <= attributes(front).items()
    assert "s3cret" not in str([front, worker])


@pytest.mark.long
def test_an_exception_reaches_sentry_once_from_a_handler_as_from_a_route(serve, collector, tmp_path):
    source = f"""
        import sentry_sdk
        from fastapi import FastAPI
        from app_worker import App, AppError

        sentry_sdk.init("http://key@127.0.0.1:{collector.server_port}/1")
        api = FastAPI()
        api.get("/broken")(lambda: [][1])
        app = App(asgi=api)

        @app.handler
        def refuse() -> None:
            raise AppError("not today")

        @app.handler
        def divide() -> float:
            return 1 / 0
    """
    (tmp_path / "watched.py").write_text(textwrap.dedent(source))
    s = serve('[apps.one]\napp = "watched:app"', directory=tmp_path, env={"NO_PROXY": "*"})
    assert s.http.get("/one/broken").status_code == 500
    failure(s.call, "one", "refuse")
    error = failure(s.call, "one", "divide")

    def events():
        lines = [json.loads(line) for body in collector.bodies for line in body.splitlines()]
        return [line for line in lines if "exception" in line]

    eventually(lambda: len(events()) > 1)
    assert [one["exception"]["values"][-1]["type"] for one in events()] == ["IndexError", "ZeroDivisionError"]
    assert events()[1]["tags"] == {"handler": "divide", "call_id": error.call_id}
