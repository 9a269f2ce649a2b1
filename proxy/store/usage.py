"""Each tenant's usage by model. A replica adds to it once a second, and keeps it until it can."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from proxy.store.link import Link
from proxy.store.view import record_of

COUNTERS = {
    "requests": "Requests that reached an engine.",
    "refusals": "Requests that a limit or the queue turned away.",
    "prompt_tokens": "Tokens of their prompts.",
    "cached_tokens": "Those of them that an engine had cached.",
    "completion_tokens": "Tokens of their answers.",
}
ROWS_IN_A_SCRIPT = 500  # so that Redis is never held up


class TenantUsage(NamedTuple):
    inflight: int
    queued: int
    models: dict[str, dict[str, int]]


class UsageBook:
    def __init__(self, link: Link) -> None:
        self._link = link
        # Bounded, since tenants and models are the fleet's own names.
        self._unreported: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)

    def add(self, tenant: str, model: str, **counts: int) -> None:
        self._unreported[tenant, model].update(counts)

    def report(self) -> None:
        """At most once: a call that times out may have run, and must not count twice."""
        rows = iter([(*names, +counts) for names, counts in self._unreported.items()])
        self._unreported.clear()
        while some := list(itertools.islice(rows, ROWS_IN_A_SCRIPT)):
            self._link.send("report_usage", rows=some)

    async def read(self) -> tuple[int | None, dict[str, TenantUsage]]:
        """Also since when it is counted, in Unix time."""
        tenants: dict[str, TenantUsage] = {}
        while True:
            since, rows = await self._link.call(
                "read_usage", first=len(tenants), count=ROWS_IN_A_SCRIPT
            )
            known = len(tenants)
            for name, inflight, queued, flat in rows:
                models: dict[str, dict[str, int]] = {}
                for field, count in record_of(flat).items():
                    counter, _, model = field.partition(" ")
                    models.setdefault(model, dict.fromkeys(COUNTERS, 0))[counter] = int(count)
                tenants[name] = TenantUsage(inflight, queued, models)
            if len(tenants) - known < ROWS_IN_A_SCRIPT:
                return since or None, dict(sorted(tenants.items()))
