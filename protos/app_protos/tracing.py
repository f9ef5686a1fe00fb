"""Trace export, the same in the front and in a worker. The standard OTEL_* variables configure it."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def wanted(env: Mapping[str, str] = os.environ) -> bool:
    return bool(_exporters(env)) and env.get("OTEL_SDK_DISABLED", "").lower() != "true"


def _exporters(env: Mapping[str, str]) -> list[str]:
    """The entry-point names of the trace exporters that `env` asks for."""
    endpoint = env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or env.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    chosen = env.get("OTEL_TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    protocol = env.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    names = chosen.lower().replace(",", " ").split()
    return [otlp if name == "otlp" else name for name in names if name != "none"]


def new_provider(service: str) -> "TracerProvider":
    """Make a provider for the service named `service`, unless an OTEL_* variable names it otherwise.

    Raises ImportError if the SDK or an exporter is not installed.
    """
    from importlib.metadata import entry_points

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in _exporters(os.environ):
        if name not in installed.names:
            raise ImportError(f"the trace exporter {name!r} is not installed")
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    return provider
