"""Takes OTLP over HTTP, and reads it with OpenTelemetry's own protobuf classes."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import Request
from starlette.responses import Response


class Collector:
    def __init__(self):
        self.spans, self.received = [], b""

    async def __call__(self, scope, receive, send):
        self.received += (body := await Request(scope, receive).body())
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [span for each in resource.scope_spans for span in each.spans]
        await Response()(scope, receive, send)

    def named(self, name):
        return [span for span in self.spans if span.name == name]


def attributes_of(span):
    return {e.key: getattr(e.value, e.value.WhichOneof("value")) for e in span.attributes}
