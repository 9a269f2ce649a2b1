"""Turns OpenTelemetry on if its variables name a collector, and describes a request's span."""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from proxy.core.aliases import Json
from proxy.protocol.errors import Failure
from proxy.protocol.request import Request
from proxy.store.view import View
from proxy.telemetry.trace import FAILURES, MAX_LOGGED_CHARACTERS, Trace

if TYPE_CHECKING:
    from proxy.telemetry.otel import Tracer

logger = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("/v1/completions", "/generate", "/inference/v1/generate"), "text_completion"),
    **dict.fromkeys(("/v1/embeddings", "/v2/embed"), "embeddings"),
}


def tracer_for(environ: Mapping[str, str]) -> "Tracer | None":
    exporter = environ.get("OTEL_TRACES_EXPORTER") or ("otlp" * any(map(environ.get, _ENDPOINTS)))
    if "otlp" not in exporter or environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    try:
        from proxy.telemetry.otel import Tracer

        return Tracer()
    except ImportError:
        logger.warning("no traces are sent, though OTEL_ variables ask; install pd-proxy[otel]")
        return None


def describe(request: Request, prompt: int, cached: int, trace: Trace, view: View) -> Json:
    """The attributes of a request that could be read, with its prompt's tokens."""
    decoder, limit = view.backends.get(trace.decoder or ""), 0
    with contextlib.suppress(Failure):  # it is too late to refuse an option for its size
        limit = request.route.output_limit(request.body)
    return {
        "gen_ai.provider.name": (decoder.owned_by or None) if decoder else None,
        "gen_ai.request.max_tokens": min(limit, 2**62) or None,
        "gen_ai.request.stream": request.body.is_streamed,
        "gen_ai.usage.input_tokens": prompt or None,
        "gen_ai.usage.cache_read.input_tokens": cached if prompt else None,
    }


def end_span(trace: Trace, status: int, of_request: Json) -> None:
    assert trace.spans
    operation, model = _OPERATIONS.get(trace.path), (trace.model or "")[:MAX_LOGGED_CHARACTERS]
    has_failed = trace.outcome in FAILURES
    attributes: Json = {
        "http.request.method": "POST",
        "http.route": trace.path,
        "http.response.status_code": status or None,
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": model or None,
        "gen_ai.response.model": trace.served_model if status == 200 else None,
        "gen_ai.response.id": trace.reply_id,
        "gen_ai.response.time_to_first_chunk": trace.first_token and trace.first_token[0],
        "gen_ai.usage.output_tokens": trace.output_tokens or None,
        "pd_proxy.request_id": trace.request_id[:MAX_LOGGED_CHARACTERS].decode("latin-1"),
        "pd_proxy.outcome": trace.outcome,
        "pd_proxy.tenant": trace.tenant,
        "error.type": trace.outcome if has_failed else None,
    } | of_request
    name = f"{operation} {model}".strip() if operation else f"POST {trace.path}"
    trace.spans.end(name, attributes, (trace.cause or "") if has_failed else None)
