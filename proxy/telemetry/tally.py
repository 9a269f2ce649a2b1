"""What a replica has counted, as plain numbers.

prometheus_client's own metrics take a lock and a label lookup for each observation, and share
them between processes only through global state. So it is used for the exposition alone.
"""

import itertools
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import get_args

import msgspec

from proxy.scheduler.traffic import CacheUse
from proxy.telemetry.trace import Outcome, Trace

# Upper bounds in seconds. One set serves every histogram, from a token to a long answer.
BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 60.0, 180.0, 600.0),
)
_REASONS = {
    "split": "usual",
    "mixed": "usual short cannot-split",
    "decoder": "history prefillers-busy saves-cache short cannot-split no-prefiller",
    "prefiller": "history decoders-busy saves-cache",
}
_ROUTES = [f"{route} {each}" for route, reasons in _REASONS.items() for each in reasons.split()]


class Histogram(msgspec.Struct):
    # Not cumulative. The last is for what exceeds every bound.
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def add(self, other: "Histogram") -> None:
        self.counts = [ours + its for ours, its in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


def quantile(share: float, counts: Sequence[int]) -> float | None:
    """In seconds, taking a bucket's members to be evenly spread, as Prometheus does."""
    rank = share * sum(counts)
    if not rank:
        return None
    edges = itertools.pairwise((0, *BOUNDS))
    for count, (low, high) in zip(counts, edges, strict=False):
        if rank <= count:
            return round(low + (high - low) * rank / count, 4)
        rank -= count
    return BOUNDS[-1]


def add_counts(counts: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        counts[name] = counts.get(name, 0) + count


class BackendTally(msgspec.Struct):
    first_token: Histogram = msgspec.field(default_factory=Histogram)
    errors: int = 0


class TenantTally(msgspec.Struct):
    first_token: Histogram = msgspec.field(default_factory=Histogram)
    in_time: int = 0
    late: int = 0

    def add_request(self, trace: Trace, is_in_time: bool | None) -> None:
        if trace.first_token:
            self.first_token.observe(trace.first_token[0])
        self.in_time += is_in_time is True
        self.late += is_in_time is False


class Tally(msgspec.Struct):
    outcomes: dict[str, int] = msgspec.field(
        default_factory=lambda: dict.fromkeys(get_args(Outcome), 0)
    )
    routes: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(_ROUTES, 0))
    cache_use: CacheUse = msgspec.field(default_factory=CacheUse)
    backends: dict[str, BackendTally] = {}
    tenants: dict[str, TenantTally] = {}
    queue: Histogram = msgspec.field(default_factory=Histogram)
    prefill: Histogram = msgspec.field(default_factory=Histogram)
    decode: Histogram = msgspec.field(default_factory=Histogram)
    between_tokens: Histogram = msgspec.field(default_factory=Histogram)
    retries: int = 0
    continuations: int = 0
    predicted_tokens: int = 0
    predicted_hits: float = 0
    in_time: int = 0
    late: int = 0
    reclaimed: int = 0
    script_errors: int = 0
    # The processes that are, at present.
    without_redis: int = 0
    without_discovery: int = 0

    def of(self, address: str) -> BackendTally:
        return self.backends.get(address) or self.backends.setdefault(address, BackendTally())

    def of_tenant(self, name: str) -> TenantTally:
        return self.tenants.get(name) or self.tenants.setdefault(name, TenantTally())

    def keep_only(self, addresses: Collection[str], tenants: Collection[str]) -> None:
        self.tenants = {name: each for name, each in self.tenants.items() if name in tenants}
        self.backends = {name: each for name, each in self.backends.items() if name in addresses}

    def add(self, other: "Tally") -> None:
        add_counts(self.outcomes, other.outcomes)
        add_counts(self.routes, other.routes)
        for address, backend in other.backends.items():
            self.of(address).first_token.add(backend.first_token)
            self.of(address).errors += backend.errors
        for name, tenant in other.tenants.items():
            own = self.of_tenant(name)
            own.first_token.add(tenant.first_token)
            own.in_time, own.late = own.in_time + tenant.in_time, own.late + tenant.late
        for name in self.__struct_fields__:
            ours = getattr(self, name)
            if isinstance(ours, Histogram | CacheUse):
                ours.add(getattr(other, name))
            elif not isinstance(ours, dict):
                setattr(self, name, ours + getattr(other, name))
