"""GET /metrics: this replica's own figures, the fleet's, and every engine's."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.api.auth import Auth, passes
from proxy.api.errors import is_on
from proxy.api.usage import usage_families
from proxy.config.settings import Settings
from proxy.core.backend import Backend, State
from proxy.core.tasks import Tasks
from proxy.diagnosis.latency import latency_families
from proxy.diagnosis.verdict import Code, Verdict, degraded, judge
from proxy.fleet.membership import Membership, Snapshot
from proxy.fleet.probe import Prober
from proxy.scheduler.scheduler import Scheduler
from proxy.store.journal import Journal
from proxy.store.usage import UsageBook
from proxy.telemetry.families import BACKEND_LABELS, Labels, expose, replica_families
from proxy.telemetry.merge import BadPage, Merger
from proxy.telemetry.workers import Workers

logger = logging.getLogger(__name__)

_AS_TEXT = (b"accept", b"text/plain; version=0.0.4")
_STATES = [state for state in get_args(State) if state != "removed"]
# The others are one replica's, and have metrics of their own.
_PROBLEMS = [code for code in get_args(Code) if code not in ("no-redis", "discovery-fails")]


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


def labels_of(backends: Sequence[Backend]) -> Labels:
    """A pod that came back under its name may meet its old self, and series must stay apart."""
    names = [each.pod or each.address for each in backends]
    uses = Counter(names)
    return {
        each.address: (name if uses[name] == 1 else each.address, each.group, each.role)
        for each, name in zip(backends, names, strict=True)
    }


def _fleet_families(
    fleet: Snapshot, verdict: Verdict, labels: Labels, queue_size: int
) -> Iterator[Metric]:
    def gauge(name: str, text: str, *label_names: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pd_fleet_{name}", text, labels=label_names)

    def single(name: str, text: str, value: float) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pd_fleet_{name}", text, value)

    states = gauge("backend_state", "1 for the state that it is in.", *BACKEND_LABELS, "state")
    load = gauge("backend_load", "Estimated ms of prefill, or tokens of decode.", *BACKEND_LABELS)
    requests = gauge("backend_requests", "Requests in flight.", *BACKEND_LABELS)
    ejected = gauge("backend_ejected", "1 while a replica has ejected it.", *BACKEND_LABELS)
    for entry in fleet.backends:
        values = labels[entry.backend.address]
        for state in _STATES:
            states.add_metric([*values, state], state == entry.backend.state)
        load.add_metric(values, entry.load)
        requests.add_metric(values, entry.inflight)
        ejected.add_metric(values, bool(entry.backend.ejected))
    problems = gauge("problem", "1 while the status reports it.", "problem")
    for code in _PROBLEMS:
        problems.add_metric([code], any(each.code == code for each in verdict.problems))

    yield from (states, ejected, problems)
    is_degraded = "no-prefiller" in degraded(fleet)
    yield single("without_prefiller", "1 while decoders serve and no prefiller does.", is_degraded)
    yield single("asleep", "1 while it is asleep or falling asleep.", fleet.sleep != "awake")
    yield single("queue_size", "Requests that may wait.", queue_size)
    # Without Redis they would be one replica's share, passed off as the whole.
    if fleet.is_shared:
        yield from (load, requests)
        yield single("queue_waiting", "Requests that wait for a backend.", fleet.queued)
        alive = sum(each.description is not None for each in fleet.replicas)
        yield single("replicas", "Replicas with a heartbeat. Each worker is one.", alive)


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
