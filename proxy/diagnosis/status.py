"""How the fleet is, as /status tells it."""

import asyncio
import contextlib
from typing import Any

import msgspec

from proxy.config.flags import flags_of
from proxy.config.fleet import FleetConfig
from proxy.core.aliases import Json
from proxy.core.backend import Role
from proxy.fleet.membership import BackendLoad, Snapshot
from proxy.fleet.probe import Prober
from proxy.store.view import View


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


def settings_in_force(view: View) -> dict[str, Json]:
    applied, settings = view.applied_names, {}
    for field in flags_of(FleetConfig):
        value = getattr(view.config, field.name)
        source = "default" if value == field.default else "flags"
        source = "applied" if field.name in applied else source
        settings[field.name.replace("_", "-")] = {"value": value, "source": source}
    return settings
