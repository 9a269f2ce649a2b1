"""Decides which backends this replica probes and when, and acts on what it finds.

A healthy backend is probed by one replica, which also reads its metrics. One that anybody doubts
is probed by all, and lua/report_health.lua weighs their reports.
"""

import asyncio
import dataclasses
import heapq
import logging
import math
import time
import zlib
from collections.abc import Iterable
from operator import itemgetter

from msgspec.structs import replace

from proxy.core.backend import Backend, Reading, Setup
from proxy.core.tasks import Tasks
from proxy.fleet.membership import Membership
from proxy.fleet.probe import WEDGED, Prober, Verdict
from proxy.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

SCAN_SECONDS = 0.1
# Of healthy backends. A thousand at their usual interval would leave no time for requests.
MAX_ROUTINE_PROBES_PER_SCAN = 10
# One failure may be a hiccup, or this replica's own freeze.
FAILURES_TO_GIVE_UP = 2
MAX_BACKOFF_SECONDS = 30
TRANSFERS_TO_JUDGE = 20  # a shared store has none for a prompt that is shorter than a block


@dataclasses.dataclass
class History:
    pod_uid: str = ""
    probe: asyncio.Task[None] | None = None  # the one under way
    reader: asyncio.Task[None] | None = None  # apart, so that slow metrics delay no probe
    last_probed: float = -math.inf
    failures: int = 0
    wedges: int = 0
    setup: Setup | None = None  # read once, since it takes an engine a while
    expects_kv: bool = False
    served: int = 0  # tokens, at the last reading


class HealthMonitor:
    def __init__(self, scheduler: Scheduler, membership: Membership, prober: Prober) -> None:
        self._replica = scheduler.replica
        self._view = scheduler.view
        self._passive_health = scheduler.passive_health
        self._rank_health = scheduler.rank_health
        self._outliers = scheduler.outliers
        self._membership = membership
        self._ledger = scheduler.ledger
        self._prober = prober
        self._histories: dict[str, History] = {}
        self._tasks = Tasks()

    async def run(self) -> None:
        async with self._tasks:
            while True:
                self._forget_the_departed()
                self._start_due_probes()
                await asyncio.sleep(SCAN_SECONDS)

    async def probe_now(self, addresses: Iterable[str], timeout: float | None = None) -> None:
        """Returns with the results in the view, or when `timeout` is over."""
        backends = self._view.backends
        if probes := [self._start_probe(backends[each]) for each in addresses if each in backends]:
            await asyncio.wait(probes, timeout=timeout)
            await self._membership.refresh()

    def _forget_the_departed(self) -> None:
        known = (
            self._histories.keys()
            | self._passive_health.to_probe
            | self._passive_health.last_alive.keys()
        )
        backends = self._view.backends
        for address in known:
            past = self._histories.get(address)
            if address in backends and (not past or past.pod_uid == backends[address].pod_uid):
                continue
            self._passive_health.forget(address)
            self._outliers.transfers_to.pop(address, None)
            history = self._histories.pop(address, None)
            if history and history.probe:
                history.probe.cancel()

    def _start_due_probes(self) -> None:
        routine = []
        for backend in self._view.backends.values():
            history = self._histories.get(backend.address) or History()
            is_doubted = self._is_doubted(backend, history)
            if not self._is_due(backend, history, is_doubted):
                continue
            if is_doubted:
                self._start_probe(backend)
            else:
                routine.append((history.last_probed, backend))
        for _, backend in heapq.nsmallest(MAX_ROUTINE_PROBES_PER_SCAN, routine, itemgetter(0)):
            self._start_probe(backend)

    def _is_due(self, backend: Backend, history: History, is_doubted: bool) -> bool:
        if history.probe:
            return False
        if backend.address in self._passive_health.to_probe and not history.failures:
            return True
        if is_doubted:
            interval = self._view.config.waiting_retry_interval
            if history.wedges:
                interval = min(interval * 2 ** min(history.wedges, 10), MAX_BACKOFF_SECONDS)
        elif self._is_ours(backend):
            interval = self._view.config.probe_interval
        else:
            return False
        return time.monotonic() - history.last_probed >= interval

    def _is_doubted(self, backend: Backend, history: History) -> bool:
        is_asked_for = backend.address in self._passive_health.to_probe
        return bool(history.failures or backend.failing) or is_asked_for or backend.health != "up"

    def _is_ours(self, backend: Backend) -> bool:
        if not self._view.is_live:
            return True
        replicas = self._view.replicas
        return replicas[zlib.crc32(backend.address.encode()) % len(replicas)] == self._replica

    def _start_probe(self, backend: Backend) -> asyncio.Task[None]:
        history = self._histories.setdefault(backend.address, History(backend.pod_uid))
        history.probe = history.probe or self._tasks.start(self._probe(backend, history))
        return history.probe

    async def _probe(self, backend: Backend, history: History) -> None:
        address = backend.address
        self._passive_health.to_probe.discard(address)
        must_generate = (
            address in self._passive_health.stalled or WEDGED in backend.failing.values()
        )
        can_generate = self._view.gate.state == "awake" and not backend.asleep
        rank = self._rank_health.undoubted(address)
        try:
            verdict = await self._prober.probe(backend, must_generate and can_generate, rank)
            self._judge(address, history, verdict)
            if not verdict.problem or history.failures >= FAILURES_TO_GIVE_UP:
                await self._membership.report_health(
                    address, verdict.problem, verdict.models, verdict.owned_by, verdict.context
                )
            if self._is_ours(backend) and self._view.is_live and not history.reader:
                history.reader = self._tasks.start(self._read(backend, history, verdict))
            if backend.asleep and not verdict.problem and self._view.gate.state == "awake":
                await self._look_if_awake(backend)
        finally:
            history.probe, history.last_probed = None, time.monotonic()

    async def _look_if_awake(self, backend: Backend) -> None:
        """It missed the fleet's wake-up, but may have restarted since."""
        if await self._prober.is_sleeping(backend) is False:
            self._membership.report_awake(backend.address)

    async def _read(self, backend: Backend, history: History, verdict: Verdict) -> None:
        try:
            if verdict.problem:
                history.setup = None
                return self._membership.report_load(backend.address, Reading())
            backend = replace(backend, owned_by=verdict.owned_by or backend.owned_by)
            reading, ranks = await self._prober.read_with_ranks(backend)
            self._membership.report_load(backend.address, reading, ranks)
            served = reading.tokens_seen or 0
            if not history.setup or served < history.served:  # it may have restarted
                history.expects_kv = False
                self._outliers.transfers_to.pop(backend.address, None)
                history.setup = await self._prober.read_setup(backend)
            history.served = served
            # By the requests before the last reading, since its counters lag.
            never_pulls = reading.tokens_pulled == 0 and (history.expects_kv or backend.never_pulls)
            history.expects_kv = self._outliers.transfers_to[backend.address] >= TRANSFERS_TO_JUDGE
            setup = replace(history.setup, wants_key=verdict.wants_key, never_pulls=never_pulls)
            if setup != backend.setup:
                self._membership.report_setup(backend.address, setup)
        finally:
            history.reader = None

    def _judge(self, address: str, history: History, verdict: Verdict) -> None:
        passive_health = self._passive_health
        if verdict.problem:
            history.failures += 1
            history.wedges = history.wedges + 1 if verdict.problem == WEDGED else 0
            passive_health.avoided.add(address)
            if history.wedges:
                passive_health.stalled.add(address)
            if history.failures == FAILURES_TO_GIVE_UP:
                passive_health.unreachable.add(address)
                logger.warning("this replica finds that %s %s", address, verdict.problem)
            return
        if history.failures >= FAILURES_TO_GIVE_UP:
            logger.info("this replica reaches %s again", address)
        history.failures = history.wedges = 0
        passive_health.unreachable.discard(address)
        if address not in passive_health.to_probe:  # or a request failed while the probe ran
            if address in passive_health.avoided:
                self._ledger.stop_avoiding(address)
            passive_health.clear(address)
