"""Placement without Redis: the same rules, on the last view and this replica's own load."""

from collections import Counter
from typing import Literal

from msgspec.structs import replace

from proxy.config.tenants import DEFAULT_TENANT
from proxy.core.backend import Backend
from proxy.core.placement import Charge, Charges, SchedulingRequest, Settle, TenantTerms
from proxy.store.scripts import Table
from proxy.store.view import View


class Fallback:
    def __init__(self, view: View) -> None:
        self.load: Counter[str] = Counter()
        self._requests: Counter[str] = Counter()  # that count against a cap
        self._inflight: Counter[str] = Counter()  # by tenant
        self._buckets: dict[str, Table] = {}
        self._view = view
        # The backends as Lua has them. They are brought up to date only when they are needed.
        self._copied: dict[str, Backend] | None = None
        self._backends: Table = None
        self._turns: Table = None
        self._changed: set[str] = set()

    def count(self, charge: Charge, sign: int) -> None:
        address = charge.backend
        self.load[address] += sign * charge.load
        self._requests[address] += 0 if charge.is_holding else sign
        if not self.load[address] and not self._requests[address]:
            del self.load[address], self._requests[address]
        if charge.tenant:
            self._inflight[charge.tenant] += sign * charge.slots
            if not self._inflight[charge.tenant]:
                del self._inflight[charge.tenant]
        if self._copied and address in self._copied:
            self._changed.add(address)

    def place(self, request: SchedulingRequest) -> Charges | Literal["wait"] | None:
        view = self._view
        if not view.lets_in(request.is_resumed):
            return "wait"
        if terms := request.tenant:
            own = replace(terms, max_inflight=self._own_part(terms.max_inflight))
            if view.rules.exceeds_cap(own, self._inflight[terms.name]):
                return "wait"
        self._update_copy()
        config = view.config.share_of(len(view.replicas))
        return view.rules.place(request, config, self._backends, self._turns)

    def take_rates(self, terms: TenantTerms) -> None:
        """Raises Limited."""
        own = replace(
            terms,
            requests_per_minute=self._own_part(terms.requests_per_minute),
            tokens_per_minute=self._own_part(terms.tokens_per_minute),
        )
        if terms.name not in self._buckets:
            known = self._view.config.tenants
            self._buckets = {
                name: each
                for name, each in self._buckets.items()
                if name in known or name == DEFAULT_TENANT
            }
            self._buckets[terms.name] = self._view.rules.table({})
        self._view.rules.take_from(self._buckets[terms.name], own)

    def settle(self, settlement: Settle) -> None:
        if (bucket := self._buckets.get(settlement.id)) and bucket.tokens is not None:
            bucket.tokens -= settlement.tokens

    def _own_part(self, limit: int | None) -> int | None:
        return limit and max(1, limit // max(1, len(self._view.replicas)))

    def _update_copy(self) -> None:
        backends, table = self._view.backends, self._view.rules.table
        if self._copied is not backends:
            self._copied, self._changed = backends, set(backends)
            self._backends = table({name: _stats_of(each) for name, each in backends.items()})
            self._turns = table({})
        while self._changed:
            address = self._changed.pop()
            stats = self._backends[address]
            stats.load, stats.requests = self.load[address], self._requests[address]


def _stats_of(backend: Backend) -> dict[str, object]:
    names = ("address", "url", "role", "state", "group", "weight")
    stats = {name: getattr(backend, name) for name in names}
    return stats | {"models": dict.fromkeys(backend.models, True), "excess": 0, "usual_load": 0}
