"""Each tenant's usage by model. The totals last for as long as Redis or one replica does.

A replica sends numbered reports, and repeats one until it is counted; Redis counts none twice.
Each replica also keeps a copy of all totals, and raises Redis to that on every new connection.
Until its peers have done so too it reports nothing, since a later copy would cover that up.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from proxy.store.endpoint import RedisUnavailable
from proxy.store.link import Link
from proxy.store.view import View, record_of

COUNTERS = {
    "requests": "Requests that reached an engine.",
    "refusals": "Requests that a limit or the queue turned away.",
    "prompt_tokens": "Tokens of their prompts.",
    "cached_tokens": "Those of them that an engine had cached.",
    "completion_tokens": "Tokens of their answers.",
}
ROWS_IN_A_SCRIPT = 200  # so that Redis is never held up
MAX_TENANTS = 4000  # as in lua/lib/usage.lua
REPORT_SECONDS = 1
HANDOVER_SECONDS = 1.5 * REPORT_SECONDS
POLL_SECONDS = 0.1
REJOIN_SECONDS = 0.5  # a flush shows as a refused call, after which the replica joins anew

T = TypeVar("T")


class TenantUsage(NamedTuple):
    inflight: int
    queued: int
    models: dict[str, dict[str, int]]


class _Totals(NamedTuple):
    since: int  # Unix time
    fields: dict[str, int]  # by `COUNTER MODEL`


class _Report(NamedTuple):
    number: int
    time: int  # of its replica's last call, by Redis's clock


class UsageBook:
    def __init__(self, link: Link, view: View, replica_ttl: float) -> None:
        self._link = link
        self._view = view
        self._ttl = replica_ttl
        # Bounded, since tenants and models are the fleet's own names.
        self._unreported: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._number, self._unconfirmed = 0, list[tuple[str, str, Counter[str]]]()
        self._reported_at = 0
        # The copy: totals, the reports that they include, and the change that they are up to.
        self._totals: dict[str, _Totals] = {}
        self._reports: dict[str, _Report] = {}
        self._change: int | None = None
        self._generation = 0  # of the connection on which the copy was last put back
        self._awaited: set[str] = set()  # peers that have not called since `_restored_at`
        self._restored_at, self._awaited_until = 0, 0.0
        self._syncing = asyncio.Lock()

    def add(self, tenant: str, model: str, **counts: int) -> None:
        self._unreported[tenant, model].update(counts)

    async def run(self) -> None:
        while True:
            is_due = self._view.config.tenants or self._unreported or self._unconfirmed
            if is_due or self._generation != self._link.generation:
                with contextlib.suppress(RedisUnavailable):
                    await self._sync()
            for _ in range(round(REPORT_SECONDS / POLL_SECONDS)):
                await asyncio.sleep(POLL_SECONDS)
                if self._view.is_live and self._generation != self._link.generation:
                    break  # Redis may have lost its data

    async def close(self) -> None:
        """Reports what is left, and gives a peer the time to copy it."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        with contextlib.suppress(RedisUnavailable):
            await self._sync(waits_for_peers=False)
            while self._is_only_copy() and time.monotonic() < deadline:
                await asyncio.sleep(POLL_SECONDS)
                await self._sync(waits_for_peers=False)

    async def read(self) -> tuple[int | None, dict[str, TenantUsage]]:
        """Also since when it is counted, in Unix time. Raises RedisUnavailable."""
        deadline = time.monotonic() + REJOIN_SECONDS * self._view.is_live
        while True:
            try:
                while not await self._sync():
                    await asyncio.sleep(POLL_SECONDS)
                rows = await self._read_all()
                break
            except RedisUnavailable:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(POLL_SECONDS)
        tenants: dict[str, TenantUsage] = {}
        for (name, _, flat), inflight, queued in sorted(rows):
            models = tenants.setdefault(name, TenantUsage(inflight, queued, {})).models
            for field, count in record_of(flat).items():
                counter, _, model = field.partition(" ")
                models.setdefault(model, dict.fromkeys(COUNTERS, 0))[counter] = int(count)
        return min((usage[1] for usage, *_ in rows), default=None), tenants

    def _is_only_copy(self) -> bool:
        """Whether it has peers, and none has called since its last report."""
        peers = (self._reports.keys() & self._view.replicas) - {self._link.replica}
        return bool(peers) and all(self._reports[each].time <= self._reported_at for each in peers)

    async def _sync(self, waits_for_peers: bool = True) -> bool:
        """Returns whether Redis now has all that the replicas remember."""
        async with self._syncing:
            if self._generation != (generation := self._link.generation):
                await self._restore()
                self._generation, self._change = generation, None
            if self._change is None or self._awaited or len(self._totals) > MAX_TENANTS:
                await self._exchange()
            if waits_for_peers and self._awaited and time.monotonic() < self._awaited_until:
                return False
            self._awaited.clear()
            for _ in range(len(self._unreported) // ROWS_IN_A_SCRIPT + 1 + bool(self._unconfirmed)):
                await self._exchange(**self._next_report())
            return True

    async def _restore(self) -> None:
        totals = [(name, *each) for name, each in self._totals.items()]
        for some in _pages(totals):
            await self._link.call("restore_usage", tenants=some)
        self._restored_at = await self._link.call("restore_usage", reports=self._reports)
        own = self._reports.get(self._link.replica)
        alive_after = own.time - 1000 * max(self._ttl, 2 * REPORT_SECONDS) if own else 0
        self._awaited |= {name for name, each in self._reports.items() if each.time > alive_after}
        self._awaited_until = time.monotonic() + max(self._ttl, 2 * REPORT_SECONDS)

    def _next_report(self) -> dict[str, Any]:
        if not self._unconfirmed and self._unreported:
            names = next(_pages(self._unreported))
            self._unconfirmed = [(*each, +self._unreported.pop(each)) for each in names]
            self._number += 1
        return {"number": self._number, "rows": self._unconfirmed} if self._unconfirmed else {}

    async def _exchange(self, **report: Any) -> None:
        """The copy changes only as a whole, or it could lack a report that it claims to have."""
        call, change, totals = self._link.call, self._change, self._totals
        rows: list[Any] = []
        if change is None or len(totals) > MAX_TENANTS:
            change, totals = (await call("report_usage"))[0], {}
            rows = [usage for usage, *_ in await self._read_all()]
        while True:
            change, changed, reports = await call(
                "report_usage", after=change, count=ROWS_IN_A_SCRIPT, **report
            )
            rows, report = rows + changed, {}
            if len(changed) < ROWS_IN_A_SCRIPT:
                break
        for name, since, flat in rows:
            totals[name] = _Totals(since, {key: int(n) for key, n in record_of(flat).items()})
        self._totals, self._change = totals, change
        self._reports = {name: _Report(*report) for name, *report in reports}
        self._awaited -= {n for n, each in self._reports.items() if each.time >= self._restored_at}
        if self._unconfirmed and (own := self._reports[self._link.replica]).number >= self._number:
            self._unconfirmed, self._reported_at = [], own.time

    async def _read_all(self) -> list[Any]:
        rows: list[Any] = []
        while True:
            some = await self._link.call("read_usage", first=len(rows), count=ROWS_IN_A_SCRIPT)
            rows += some
            if len(some) < ROWS_IN_A_SCRIPT:
                return rows


def _pages(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while some := list(itertools.islice(remaining, ROWS_IN_A_SCRIPT)):
        yield some
