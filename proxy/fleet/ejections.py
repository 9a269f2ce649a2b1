"""Tells the queue and the operator which backends this replica has ejected."""

import asyncio
import logging
import time

from proxy.scheduler.outliers import FIRST_PAUSE_SECONDS
from proxy.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

SCAN_SECONDS = 0.25


class EjectionMonitor:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._outliers = scheduler.outliers
        self._ejected: set[str] = set()
        self._logged: set[str] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SCAN_SECONDS)
            backends = self._scheduler.view.backends
            self._outliers.keep_only(
                {name for name in backends if backends[name].state == "serving"}
            )
            self._offer_to_waiters()
            self._report(self._outliers.causes() | self._scheduler.rank_health.causes())

    def _offer_to_waiters(self) -> None:
        """They remember whom they avoid, so a full queue alone would never try one again."""
        ledger, now = self._scheduler.ledger, time.monotonic()
        ejections = {
            target.backend: ejection
            for target, ejection in self._outliers.ejections.items()
            if not target.prefiller
        }
        for address in self._ejected - ejections.keys():
            ledger.stop_avoiding(address)
        for address, ejection in ejections.items():
            if now >= ejection.next_trial:
                # A retry has few attempts left, so others have to show first that it answers.
                ledger.stop_avoiding(
                    address, at_most=1, retries=ejection.pause < FIRST_PAUSE_SECONDS
                )
        self._ejected = set(ejections)

    def _report(self, causes: dict[str, str]) -> None:
        for address in causes.keys() - self._logged:
            logger.warning(
                "%s is ejected, as its peers answer what it fails: %s", address, causes[address]
            )
        for address in self._logged - causes.keys():
            logger.info("%s is no longer ejected", address)
        self._logged = set(causes)
        for address, backend in self._scheduler.view.backends.items():
            cause = causes.get(address)
            if backend.ejected.get(self._scheduler.replica) != cause:
                self._scheduler.link.send("report_ejection", address=address, cause=cause)
