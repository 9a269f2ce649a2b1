"""OpenTelemetry: a span for each request, with children for the queue and for each leg.

This module is imported only if the standard OTEL_ variables name a collector. No span has any
text of a prompt or an answer.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator

from opentelemetry import trace as otel
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy.core.aliases import Headers, Json
from proxy.core.placement import Charge
from proxy.protocol.errors import Failure

_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        protocol = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        kind = "grpc" if protocol == "grpc" else "http"
        exporters = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{kind}.trace_exporter"
        )
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "pd-proxy"}))
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("pd-proxy")

    def begin(self, headers: dict[bytes, bytes]) -> "RequestSpans":
        given = {n.decode(): headers[n].decode("latin-1") for n in _CONTEXT_HEADERS if n in headers}
        span = self._tracer.start_span("request", _W3C.extract(given), otel.SpanKind.SERVER)
        return RequestSpans(self._tracer, span)

    def close(self) -> None:
        self._provider.shutdown()


class RequestSpans:
    def __init__(self, tracer: otel.Tracer, span: otel.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = otel.set_span_in_context(span)
        self.traceparent = dict(_headers_naming(span)).get(b"traceparent", b"")

    @contextlib.contextmanager
    def queue(self) -> Iterator[None]:
        with _ending(self._tracer.start_span("queue", self._context)):
            yield

    @contextlib.contextmanager
    def leg(self, name: str, charge: Charge, headers: Headers) -> Iterator[Headers]:
        """Gives the headers by which the engine's own span becomes a child of the leg's."""
        host, _, port = charge.backend.rpartition(":")
        attributes: Json = {"server.address": host.strip("[]"), "server.port": int(port)}
        attributes |= {} if charge.rank is None else {"pd_proxy.rank": charge.rank}
        span = self._tracer.start_span(name, self._context, otel.SpanKind.CLIENT, attributes)
        with _ending(span):
            yield [h for h in headers if h[0] not in _CONTEXT_HEADERS] + _headers_naming(span)

    def end(self, name: str, attributes: Json, error: str | None) -> None:
        self._span.set_attributes({key: it for key, it in attributes.items() if it is not None})
        self._span.update_name(name)
        if error is not None:
            self._span.set_status(otel.StatusCode.ERROR, error)
        self._span.end()


@contextlib.contextmanager
def _ending(span: otel.Span) -> Iterator[None]:
    """A failure's cause is ours, while its message may be an engine's and quote the prompt."""
    try:
        yield
    except Failure as failure:
        span.set_attribute("error.type", failure.fault.name.lower())
        span.set_status(otel.StatusCode.ERROR, failure.cause)
        raise
    finally:
        span.end()


def _headers_naming(span: otel.Span) -> Headers:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, otel.set_span_in_context(span))
    return [(name.encode(), value.encode()) for name, value in carrier.items()]
