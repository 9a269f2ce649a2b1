"""Puts the whole fleet to sleep, and wakes it. Every step can be repeated, from any replica."""

import asyncio
from typing import NamedTuple

import httpx

from proxy.backend import Backend
from proxy.fleet.broadcast import broadcast
from proxy.fleet.probe import Prober
from proxy.scheduler.membership import Refused
from proxy.scheduler.scheduler import Scheduler
from proxy.scheduler.view import SleepMode
from proxy.settings import Settings

POLL_SECONDS = 0.05


class Outcome(NamedTuple):
    failed: list[str]  # URLs
    is_done: bool  # the engines confirm that they are idle, or that they are fully awake


class Sleeper:
    def __init__(
        self, scheduler: Scheduler, prober: Prober, client: httpx.AsyncClient, settings: Settings
    ) -> None:
        self._view = scheduler.view
        self._membership = scheduler.membership
        self._prober = prober
        self._client = client
        self._timeout = settings.sleep_timeout

    async def is_sleeping(self) -> bool:
        await self._membership.refresh()
        return self._view.gate.state == "asleep" or any(
            backend.asleep for backend in self._view.backends.values()
        )

    async def sleep(self, path: str, query: bytes, mode: SleepMode, clears_cache: bool) -> Outcome:
        state = await self._membership.sleep(mode, clears_cache, is_first=True)
        while state == "falling_asleep":
            await asyncio.sleep(POLL_SECONDS)
            state = await self._membership.sleep(mode, clears_cache, is_first=False)
        if state == "awake":
            raise Refused("the fleet was woken before it fell asleep")
        engines = self._view.engines()
        failed = await broadcast(self._client, engines, path, query, self._timeout)
        # A replica that is cut off from Redis may still be sending them requests.
        counts = await asyncio.gather(*map(self._prober.count_requests, engines))
        return Outcome(failed, all(count == 0 for count in counts))

    async def wake(self, path: str, query: bytes) -> Outcome:
        await self._membership.refresh()
        engines = self._view.engines()
        failed = await broadcast(self._client, engines, path, query, self._timeout)
        told = [each for each in engines if each.url not in failed]
        answers = await asyncio.gather(*map(self._prober.is_sleeping, told))
        awake: list[Backend] = []
        for engine, is_sleeping in zip(told, answers, strict=True):
            if is_sleeping is None:
                failed.append(engine.url)
            elif not is_sleeping:
                awake.append(engine)
        # A staged wake-up holds the fleet back. An engine that has failed holds back only itself.
        can_answer = not failed or any(engine.role != "prefill" for engine in awake)
        opens = can_answer and not any(answers)
        await self._membership.wake({engine.address for engine in awake}, opens)
        return Outcome(sorted(failed), opens)
