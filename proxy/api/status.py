"""The routes that say how a replica and its fleet are."""

import asyncio
import contextlib
import dataclasses
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from proxy.api.auth import Auth, passes
from proxy.api.config import settings_in_force
from proxy.api.errors import is_on
from proxy.core.backend import ROLES, Role
from proxy.diagnosis.latency import describe_models, describe_speed
from proxy.diagnosis.verdict import add_up, degraded, judge, serving_roles
from proxy.fleet.kubernetes.discovery import Discovery
from proxy.fleet.membership import BackendLoad, Membership, Snapshot
from proxy.fleet.probe import Prober
from proxy.scheduler.scheduler import Scheduler
from proxy.store.journal import OUTCOME_SECONDS, Journal

QUICK_SECONDS = 0.3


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


def members(fleet: Snapshot, role: Role) -> list[BackendLoad]:
    """A tainted backend counts until it is gone, and a waiting one does not count yet."""
    return [
        entry
        for entry in fleet.backends
        if entry.backend.role == role and entry.backend.health != "unknown"
    ]


async def describe(
    entries: list[BackendLoad], prober: Prober, timeout: float | None = None
) -> list[dict[str, Any]]:
    async def describe_one(entry: BackendLoad) -> dict[str, Any]:
        backend = entry.backend
        sources = {"flags": backend.by_flags, "api": backend.by_api, "pod": backend.by_kubernetes}
        description: dict[str, Any] = {
            name: getattr(backend, name)
            for name in ("address", "url", "role", "state", "models", "group", "weight", "reason")
        }
        description |= {
            "load": entry.load,
            "inflight": entry.inflight,
            "declared_by": [source for source, declares in sources.items() if declares],
            "failing": backend.failing,
            "ejected": backend.ejected,
            "engine": entry.reading
            and {
                "running": entry.reading.running,
                "waiting": entry.reading.waiting,
                "kv_usage": entry.reading.kv_usage,
                "excess": entry.excess,
            },
            "ranks": msgspec.to_builtins(entry.ranks),
            "pod": backend.pod,
            "pod_problem": backend.pod_problem,
        }
        if backend.state == "drained":
            # A replica that is cut off from Redis may still be using it.
            count = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    count = await prober.count_requests(backend)
            description |= {"engine_requests": count, "confirmed": count == 0}
        return description

    return list(await asyncio.gather(*map(describe_one, entries)))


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
