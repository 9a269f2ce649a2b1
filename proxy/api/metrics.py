"""GET /metrics: this replica's own figures, the fleet's, and every engine's."""

import asyncio
import logging

from prometheus_client.core import GaugeMetricFamily
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.api.auth import Auth, passes
from proxy.api.errors import is_on
from proxy.config.settings import Settings
from proxy.core.tasks import Tasks
from proxy.diagnosis.latency import latency_families
from proxy.diagnosis.metrics import _fleet_families, labels_of, usage_families
from proxy.diagnosis.verdict import judge
from proxy.fleet.membership import Membership
from proxy.fleet.probe import Prober
from proxy.scheduler.scheduler import Scheduler
from proxy.store.journal import Journal
from proxy.store.usage import UsageBook
from proxy.telemetry.families import BACKEND_LABELS, Labels, expose, replica_families
from proxy.telemetry.merge import BadPage, Merger
from proxy.telemetry.workers import Workers

logger = logging.getLogger(__name__)

_AS_TEXT = (b"accept", b"text/plain; version=0.0.4")


class Metrics:
    def __init__(
        self,
        scheduler: Scheduler,
        membership: Membership,
        journal: Journal,
        usage: UsageBook,
        workers: Workers,
        prober: Prober,
        settings: Settings,
        auth: Auth,
    ) -> None:
        self.tasks = Tasks()
        self._scheduler = scheduler
        self._membership = membership
        self._journal = journal
        self._usage = usage
        self._workers = workers
        self._prober = prober
        self._settings = settings
        self._auth = auth
        self._merging: asyncio.Task[list[bytes]] | None = None
        self._failing: set[str] = set()

    async def metrics(self, request: Request) -> Response:
        self._auth.check_names(request)
        engines = await self._engines() if is_on(request, "engines", default=True) else []
        tally = await self._workers.total()
        fleet = await self._membership.snapshot()
        labels = labels_of([entry.backend for entry in fleet.backends])
        own = await expose(replica_families(tally, labels))
        queue_size = self._scheduler.view.config.queue_size
        verdict = judge(
            fleet, await self._journal.outcomes(), self._settings, self._scheduler.view.config
        )
        shared = await expose(_fleet_families(fleet, verdict, labels, queue_size))
        shared += await expose(latency_families(self._scheduler, fleet, labels))
        if passes(self._auth.check_status, request):
            shared += await expose(await usage_families(self._usage))
        return _Parts(own + shared + engines)

    async def _engines(self) -> list[bytes]:
        """Scrapes that overlap share one round, so their number does not reach the engines."""
        merging = self._merging = self._merging or self.tasks.start(self._merge())
        return await asyncio.shield(merging)

    async def _merge(self) -> list[bytes]:
        try:
            backends = list(self._scheduler.view.backends.values())
            timeout, fetches = self._settings.metrics_timeout, {}
            async with asyncio.TaskGroup() as group:
                for backend in backends:
                    fetching = self._prober.fetch(backend, "/metrics", [_AS_TEXT], timeout)
                    fetches[backend.address] = group.create_task(fetching)
                    await asyncio.sleep(0)  # a hundred requests at once would hold up the streams
            pages = {address: fetches.pop(address).result() for address in list(fetches)}
            return await self._merge_pages(pages, labels_of(backends))
        finally:
            self._merging = None

    async def _merge_pages(self, pages: dict[str, bytes | str], labels: Labels) -> list[bytes]:
        merger, problems = Merger(), {}
        text = "1 if the backend's own metrics are in this scrape."
        up = GaugeMetricFamily("pd_fleet_engine_metrics_up", text, labels=BACKEND_LABELS)
        for address, values in labels.items():
            page = pages.pop(address)
            try:
                if isinstance(page, str):
                    raise BadPage(page)
                await merger.add(page, dict(zip(BACKEND_LABELS, values, strict=True)))
            except BadPage as problem:
                problems[address] = str(problem)
            up.add_metric(values, address not in problems)
        for address in problems.keys() - self._failing:
            logger.warning("the metrics of %s are left out: %s", address, problems[address])
        self._failing = set(problems)
        parts = await expose([up])
        for family in merger.families():
            parts.append(family)
            await asyncio.sleep(0)
        return parts


class _Parts(Response):
    """Sends megabytes without holding up the streams, which joining them first would."""

    media_type = "text/plain; version=0.0.4"

    def __init__(self, parts: list[bytes]) -> None:
        super().__init__(headers={"content-length": str(sum(map(len, parts)))})
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for part in self._parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body"})
