"""Takes what a replica has recorded to Redis once a second, so that no request has to."""

import asyncio
import time

from proxy.fleet.kubernetes.discovery import Discovery
from proxy.relay.watchdog import Watchdog
from proxy.scheduler.journal import Journal
from proxy.scheduler.scheduler import Scheduler
from proxy.settings import Settings
from proxy.telemetry.recorder import Pulse, Recorder


class Reporter:
    def __init__(
        self,
        recorder: Recorder,
        scheduler: Scheduler,
        journal: Journal,
        discovery: Discovery,
        watchdog: Watchdog,
        settings: Settings,
    ) -> None:
        self._watchdog = watchdog
        self._settings = settings
        self._recorder = recorder
        self._scheduler = scheduler
        self._journal = journal
        self._discovery = discovery
        self._reclaimed = 0

    async def run(self) -> None:
        try:
            while True:
                self._report()
                # On the half second, so that each step of the charts gets as many reports.
                await asyncio.sleep(1.5 - time.time() % 1)
        finally:
            self._report()  # with the requests that the shutdown cut off

    def _report(self) -> None:
        recorder, view = self._recorder, self._scheduler.view
        reclaimed = self._scheduler.heartbeat.reclaimed
        recorder.tally.reclaimed += reclaimed - self._reclaimed
        self._reclaimed = reclaimed
        recorder.tally.without_redis = int(not view.is_live)
        recorder.tally.without_discovery = int(bool(self._discovery.problems))
        recorder.tally.keep_only(view.backends)

        # An outage's traffic would come back as one spike, but its notable requests can wait.
        pulse, recorder.pulse = recorder.pulse, Pulse()
        if view.is_live and (pulse.requests or recorder.notable):
            counts = pulse.first_token.counts
            self._journal.report(pulse.requests, pulse.failures, counts, recorder.notable)
            recorder.notable.clear()
