"""Keeps the scores in adapters' pools fresh for people. Requests do not depend on it."""

import asyncio
import contextlib
from collections.abc import Iterable

from proxy.core.aliases import Json
from proxy.core.backend import ROLES, Backend
from proxy.fleet.membership import change_all
from proxy.scheduler.scheduler import Scheduler
from proxy.store.endpoint import RedisUnavailable
from proxy.store.heartbeat import BEATS_PER_TTL
from proxy.store.view import View


async def refresh_adapter_pools(scheduler: Scheduler) -> None:
    view, link = scheduler.view, scheduler.link
    interval = 2 * scheduler.settings.replica_ttl / BEATS_PER_TTL
    while True:
        await asyncio.sleep(interval)
        if not (view.is_live and view.adapters):
            continue
        with contextlib.suppress(RedisUnavailable):
            if await link.call("refresh_pools", interval=round(interval * 900)):
                await change_all(link, "refresh_pools", "pools", _adapter_pools(view))


def _adapter_pools(view: View) -> list[Json]:
    pools: list[Json] = []
    is_paired = view.config.pair_by_group
    for role in ROLES:
        members = list(view.serving(role))
        pools += [{"role": role, "model": each} for each in _adapters_of(members)]
        for group in {each.group for each in members if is_paired and role != "mixed"}:
            adapters = _adapters_of(each for each in members if each.group == group)
            pools += [{"role": role, "model": each, "group": group} for each in adapters]
    return pools


def _adapters_of(backends: Iterable[Backend]) -> set[str]:
    return {name for models in {each.models for each in backends} for name in models[1:]}
