"""Turns OpenTelemetry on, if its standard variables name a collector."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from proxy.telemetry.otel import Tracer

logger = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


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
