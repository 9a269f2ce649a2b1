"""Keeps the scores in adapters' pools fresh for people. Requests do not depend on it."""

import asyncio
import contextlib
from collections import Counter

from proxy.core.aliases import Json
from proxy.scheduler.scheduler import Scheduler
from proxy.store.endpoint import RedisUnavailable
from proxy.store.heartbeat import BEATS_PER_TTL
from proxy.store.view import View

MEMBERS_A_CALL = 10_000
POOL_MEMBERS = 10  # what a pool costs by itself


async def refresh_adapter_pools(scheduler: Scheduler) -> None:
    view, link = scheduler.view, scheduler.link
    interval = 2 * scheduler.settings.replica_ttl / BEATS_PER_TTL
    made_for: object = None
    calls: list[list[Json]] = []
    while True:
        await asyncio.sleep(interval)
        if not (view.is_live and view.adapters):
            continue
        with contextlib.suppress(RedisUnavailable):
            if not await link.call("refresh_pools", interval=round(interval * 900)):
                continue
            if made_for != (now := (view.backends, view.config.pair_by_group)):
                made_for, calls = now, _calls_for(view)
            for pools in calls:
                await link.call("refresh_pools", pools=pools)


def _calls_for(view: View) -> list[list[Json]]:
    sizes: Counter[tuple[str, str, str | None]] = Counter()
    for backend in view.backends.values():
        is_paired = view.config.pair_by_group and backend.role != "mixed"
        for group in (None, backend.group) if is_paired else (None,):
            sizes.update((backend.role, adapter, group) for adapter in backend.models[1:])
    calls: list[list[Json]] = []
    room = 0
    for (role, model, group), size in sizes.items():
        if room <= 0:
            calls.append([])
            room = MEMBERS_A_CALL
        calls[-1].append(
            {"role": role, "model": model} | ({} if group is None else {"group": group})
        )
        room -= size + POOL_MEMBERS
    return calls
