"""Tests the data-parallel ranks that requests have raised doubts about, until they generate."""

import asyncio
import logging

from proxy.core.tasks import Tasks
from proxy.fleet.probe import Prober
from proxy.scheduler.ranks import RankId
from proxy.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

SCAN_SECONDS = 0.1


class RankMonitor:
    def __init__(self, scheduler: Scheduler, prober: Prober) -> None:
        self._view = scheduler.view
        self._doubts = scheduler.rank_health.doubts
        self._prober = prober

    async def run(self) -> None:
        tests: dict[RankId, asyncio.Task[None]] = {}
        async with Tasks() as tasks:
            while True:
                await asyncio.sleep(SCAN_SECONDS)
                tests = {rank: test for rank, test in tests.items() if not test.done()}
                if self._view.gate.state == "awake":
                    for rank in self._doubts.keys() - tests.keys():
                        tests[rank] = tasks.start(self._test(*rank))

    async def _test(self, address: str, rank: int) -> None:
        backend = self._view.backends.get(address)
        # An engine that is not up is tested as a whole, and starts with a clean record.
        is_up = backend and backend.health == "up" and not backend.asleep
        if not (backend and is_up) or await self._prober.generates(backend, rank):
            if self._doubts.pop((address, rank)).is_hung and is_up:
                logger.info("rank %d of %s generates again", rank, address)
        elif self._view.gate.state == "awake":
            doubt = self._doubts[address, rank]
            doubt.is_hung = doubt.is_avoided = True
            await asyncio.sleep(self._view.config.waiting_retry_interval)
