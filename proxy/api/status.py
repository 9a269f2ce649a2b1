"""The routes that say how a replica and its fleet are."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from proxy.api.auth import Auth, passes
from proxy.api.errors import AdminError, is_on
from proxy.core.aliases import Json
from proxy.core.backend import ROLES
from proxy.diagnosis.latency import describe_models, describe_speed
from proxy.diagnosis.status import describe, members, settings_in_force
from proxy.diagnosis.verdict import add_up, degraded, judge, serving_roles
from proxy.fleet.kubernetes.discovery import Discovery
from proxy.fleet.membership import BackendLoad, Membership, Snapshot
from proxy.fleet.probe import Prober
from proxy.scheduler.scheduler import Scheduler
from proxy.store.endpoint import RedisUnavailable
from proxy.store.journal import OUTCOME_SECONDS, STEP_SECONDS, Journal
from proxy.store.usage import COUNTERS, UsageBook
from proxy.telemetry.tally import quantile
from proxy.telemetry.trace import MAX_LOGGED_CHARACTERS

QUICK_SECONDS = 0.3
ROWS_ON_THE_PAGE = 30


@dataclasses.dataclass
class Readiness:
    has_probed: bool = False
    is_stopping: bool = False


class Status:
    def __init__(
        self,
        scheduler: Scheduler,
        membership: Membership,
        journal: Journal,
        prober: Prober,
        readiness: Readiness,
        discovery: Discovery,
        auth: Auth,
    ) -> None:
        self._scheduler = scheduler
        self._membership = membership
        self._journal = journal
        self._prober = prober
        self._readiness = readiness
        self._discovery = discovery
        self._auth = auth

    async def livez(self, request: Request) -> Response:
        return PlainTextResponse("alive\n")

    async def readyz(self, request: Request) -> Response:
        if self._readiness.is_stopping:
            return PlainTextResponse("stopping\n", 503)
        if not self._readiness.has_probed:
            return PlainTextResponse("starting\n", 503)
        return PlainTextResponse("ready\n")

    async def healthcheck(self, request: Request) -> Response:
        fleet = await self._membership.snapshot()
        counts = {f"{role}_instances": len(members(fleet, role)) for role in ROLES}
        totals = {
            "request_num": _count_requests(fleet),
            "queued": fleet.queued,
            "replicas": len(fleet.replicas),
        }
        return JSONResponse(_degradation(fleet) | counts | totals)

    async def health(self, request: Request) -> Response:
        fleet = await self._membership.snapshot()
        backends = [entry.backend for entry in fleet.backends]
        unplaced = await self._discovery.pods.without_backend()
        unready = [
            (backend.pod or backend.address, backend.pod_problem or backend.state)
            for backend in backends
            if backend.state != "serving"
        ] + sorted(unplaced.items())
        serving = serving_roles(fleet)
        can_prefill = "prefill" in serving or not self._scheduler.view.config.require_prefiller
        if not unready and ("mixed" in serving or ("decode" in serving and can_prefill)):
            return Response()
        total = len(backends) + len(unplaced)
        lines = [f"{total - len(unready)}/{total} ready"]
        if not passes(self._auth.check_names, request):
            return PlainTextResponse(lines[0] + "\n", 500)
        lines += [f"{name}: {state}" for name, state in unready]
        if not unready:
            lines.append(f"no {'prefill' if 'decode' in serving else 'decode'} backend")
        lines += [f"discovery: {problem}" for problem in self._discovery.problems]
        return PlainTextResponse("\n".join(lines) + "\n", 500)

    async def list_endpoints(self, request: Request) -> Response:
        self._auth.check_names(request)
        fleet = await self._membership.snapshot()
        nodes = {f"{role}_nodes": list(map(_node, members(fleet, role))) for role in ROLES}
        return JSONResponse(_degradation(fleet) | nodes)

    async def status(self, request: Request) -> Response:
        self._auth.check_status(request)
        fleet = await self._membership.snapshot()
        outcomes = await self._journal.outcomes()
        queue_size = self._scheduler.view.config.queue_size
        verdict = judge(
            fleet,
            outcomes,
            self._scheduler.settings,
            self._scheduler.view.config,
            self._discovery.problems,
        )
        timeout = QUICK_SECONDS if is_on(request, "quick") else None
        view, backends = self._scheduler.view, await describe(fleet.backends, self._prober, timeout)
        for entry, description in zip(fleet.backends, backends, strict=True):
            description["speed"] = describe_speed(self._scheduler, entry)
        is_degraded = view.config.policy == "latency" and not view.predicts
        details = {
            "policy": "cache-aware" if is_degraded else view.config.policy,
            "config_version": view.applied.version,
            "settings": {
                name: each
                for name, each in settings_in_force(view).items()
                if each["source"] != "default"
            },
            "tenants": len(view.config.tenants),
            "models": describe_models(self._scheduler, fleet),
            "verdict": msgspec.to_builtins(verdict),
            "recent": add_up(outcomes) | {"seconds": OUTCOME_SECONDS},
            "replica": self._scheduler.replica,
            "recovering": fleet.is_recovering,
            "discovery_problems": self._discovery.problems,
            "request_num": _count_requests(fleet),
            "queue": {"waiting": fleet.queued, "size": queue_size},
            "sleep": fleet.sleep,
            "backends": backends,
            "replicas": [replica._asdict() for replica in fleet.replicas],
        }
        return JSONResponse(_degradation(fleet) | details)


def _degradation(fleet: Snapshot) -> dict[str, Any]:
    reasons = degraded(fleet)
    return {"status": "degraded" if reasons else "ok", "degraded": reasons}


def _count_requests(fleet: Snapshot) -> int:
    return sum(entry.inflight for entry in fleet.backends if entry.backend.role != "prefill")


def _node(entry: BackendLoad) -> dict[str, Any]:
    host, _, port = entry.backend.address.rpartition(":")
    return {
        "endpoint": entry.backend.address,
        "url": entry.backend.url,
        "host": host.strip("[]"),
        "port": int(port),
        "active_tokens": entry.load,
        "active_requests": entry.inflight,
        "state": entry.backend.state,
    }


class Activity:
    def __init__(self, journal: Journal, auth: Auth) -> None:
        self._journal = journal
        self._auth = auth

    async def requests(self, request: Request) -> Response:
        self._auth.check_status(request)
        only_slow = is_on(request, "slow")
        wanted = request.query_params.get("id", "").encode()[:MAX_LOGGED_CHARACTERS]
        with _needing_redis():
            recent = await self._journal.requests()
        found = [
            each
            for each in recent
            if any(name.startswith(wanted.decode(errors="replace")) for name in _ids_of(each))
            and ("slow" in each["why"] or not only_slow)
        ]
        return JSONResponse({"requests": found})

    async def activity(self, request: Request) -> Response:
        self._auth.check_status(request)
        with _needing_redis():
            traffic, events, requests = await self._journal.latest(ROWS_ON_THE_PAGE)
        points = [
            {
                "time": step.time,
                "requests_per_second": step.requests / STEP_SECONDS,
                "failures_per_second": step.failures / STEP_SECONDS,
                "first_token_p50": quantile(0.5, step.first_token),
                "first_token_p95": quantile(0.95, step.first_token),
            }
            for step in traffic
        ]
        return JSONResponse({"traffic": points, "events": events, "requests": requests})


def _ids_of(request: Json) -> tuple[str, ...]:
    """Its own, its reply's, and its trace's, which follows the version in a traceparent."""
    return request["id"], request.get("reply_id", ""), request.get("traceparent", "")[3:]


@contextlib.contextmanager
def _needing_redis() -> Iterator[None]:
    try:
        yield
    except RedisUnavailable:
        raise AdminError(503, "this is kept in Redis, which is unavailable") from None


class UsageRoutes:
    def __init__(self, book: UsageBook, auth: Auth) -> None:
        self._book = book
        self._auth = auth

    async def usage(self, request: Request) -> Response:
        self._auth.check_status(request)
        try:
            since, tenants = await self._book.read()
        except RedisUnavailable:
            raise AdminError(503, "usage is kept in Redis, which is unavailable") from None
        described = {
            name: {
                **{
                    each: sum(counts[each] for counts in tenant.models.values())
                    for each in COUNTERS
                },
                "inflight": tenant.inflight,
                "queued": tenant.queued,
                "models": tenant.models,
            }
            for name, tenant in tenants.items()
        }
        return JSONResponse({"since": since, "tenants": described})
