"""A replica's own metrics, as prometheus_client's families. docs/monitoring.md lists them."""

import asyncio
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import asdict
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from proxy.telemetry.tally import BOUNDS, Histogram, Tally

BACKEND_LABELS = ("pod", "group_id", "role")
SAMPLES_AT_ONCE = 100  # before the streams get the event loop again

# Address -> the values of BACKEND_LABELS.
Labels = Mapping[str, tuple[str, ...]]

_EDGES = (*map(str, BOUNDS), "+Inf")
_HISTOGRAMS = {
    "queue": "Time to get backends, Redis's round trip included.",
    "prefill": "Time that an answered request spent at prefillers.",
    "decode": "Time that an answered request spent at decoders and mixed backends.",
    "between_tokens": "Each answered stream's mean time between tokens.",
}
_COUNTERS = {
    "retries": ("retries", "Attempts that started a request again."),
    "continuations": ("continuations", "Attempts that went on from an answer's tokens so far."),
    "predicted_tokens": ("predicted_prompt_tokens", "Prompt tokens placed by a cache prediction."),
    "predicted_hits": ("predicted_cached_tokens", "Those of them expected to be in the cache."),
    "in_time": ("in_time", "Requests that met their targets."),
    "late": ("late", "Requests that missed their targets, or failed."),
    "reclaimed": ("reclaimed_replicas", "Dead replicas whose load this one returned."),
    "script_errors": ("script_errors", "Errors in a Lua script. Each is a bug in pd-proxy."),
}


def replica_families(tally: Tally, labels: Labels) -> Iterator[Metric]:
    requests = CounterMetricFamily("pd_proxy_requests", "Ended requests.", labels=["outcome"])
    for outcome, count in tally.outcomes.items():
        requests.add_metric([outcome], count)
    yield requests
    text = "Ended requests, by where they ran last, and why."
    routes = CounterMetricFamily("pd_proxy_routes", text, labels=["route", "reason"])
    for name, count in tally.routes.items():
        routes.add_metric(name.split(), count)
    text = "Tokens of answered prompts: cached, or else new, evicted or cached elsewhere."
    cache_use = CounterMetricFamily("pd_proxy_prompt_tokens", text, labels=["cache"])
    for name, count in asdict(tally.cache_use).items():
        cache_use.add_metric([name], count)
    yield from (routes, cache_use)
    for field, (name, text) in _COUNTERS.items():
        yield CounterMetricFamily(f"pd_proxy_{name}", text, getattr(tally, field))
    for field, text in _HISTOGRAMS.items():
        histogram = getattr(tally, field)
        name = f"pd_proxy_{field}_seconds"
        yield HistogramMetricFamily(name, text, _buckets(histogram), histogram.total)
    text = "1 while this replica, or one of its workers, balances without Redis."
    yield GaugeMetricFamily("pd_proxy_degraded", text, min(1, tally.without_redis))
    text = "1 while this replica, or one of its workers, cannot list or watch the pods."
    yield GaugeMetricFamily("pd_proxy_discovery_failing", text, min(1, tally.without_discovery))

    errors = CounterMetricFamily(
        "pd_proxy_backend_errors", "Attempts that failed at a backend.", labels=BACKEND_LABELS
    )
    for address, values in labels.items():
        errors.add_metric(values, tally.of(address).errors)
    yield errors
    for address, values in labels.items():
        first_token = HistogramMetricFamily(
            "pd_proxy_first_token_seconds",
            "Time from a stream's arrival to its first token, under each of its backends.",
            labels=BACKEND_LABELS,
        )
        histogram = tally.of(address).first_token
        first_token.add_metric(values, _buckets(histogram), histogram.total)
        yield first_token


def tenant_families(tally: Tally) -> Iterator[Metric]:
    for field in ("in_time", "late"):
        family = CounterMetricFamily(
            f"pd_proxy_tenant_{field}", _COUNTERS[field][1], labels=["tenant"]
        )
        for name, tenant in tally.tenants.items():
            family.add_metric([name], getattr(tenant, field))
        yield family
    text = "Time from a stream's arrival to its first token."
    waits = HistogramMetricFamily("pd_proxy_tenant_first_token_seconds", text, labels=["tenant"])
    for name, tenant in tally.tenants.items():
        waits.add_metric([name], _buckets(tenant.first_token), tenant.first_token.total)
    yield waits


async def expose(families: Iterable[Metric]) -> list[bytes]:
    """Prints a little at a time. Neighbours of one name are parts of one family."""
    parts, described = [], None
    for family in families:
        for start in range(0, len(family.samples) or 1, SAMPLES_AT_ONCE):
            part = copy.copy(family)
            part.samples = family.samples[start : start + SAMPLES_AT_ONCE]
            text = generate_latest(_Only(part))
            parts.append(text.split(b"\n", 2)[2] if family.name == described else text)
            described = family.name
            await asyncio.sleep(0)
    return parts


class _Only(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> Iterable[Metric]:
        return [self._family]


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    return list(zip(_EDGES, itertools.accumulate(histogram.counts), strict=True))
