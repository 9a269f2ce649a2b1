"""Puts the whole fleet to sleep, and wakes it. Every step can be repeated, from any replica."""

import asyncio
import logging
from dataclasses import dataclass
from typing import NamedTuple

import httpx

from proxy.fleet.broadcast import broadcast
from proxy.fleet.gatekeeper import Gatekeeper
from proxy.fleet.membership import Membership
from proxy.fleet.probe import Prober
from proxy.store.view import SleepMode, View

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    failed: list[str]  # URLs
    is_done: bool  # the engines confirm that they are idle, or that they are fully awake


@dataclass
class Sleeper:
    _view: View
    _membership: Membership
    _gatekeeper: Gatekeeper
    _prober: Prober
    _client: httpx.AsyncClient

    async def is_sleeping(self) -> bool:
        await self._membership.refresh()
        return self._view.gate.state == "asleep" or any(
            backend.asleep for backend in self._view.backends.values()
        )

    async def sleep(self, path: str, query: bytes, mode: SleepMode, clears_cache: bool) -> Outcome:
        async with self._gatekeeper.locked(is_urgent=mode != "wait") as token:
            # Such an engine could not be woken either.
            if unable := await self._without_the_routes():
                return Outcome(unable, False)
            await self._gatekeeper.close(token, mode, clears_cache)
            engines = self._view.engines()
            failed = await broadcast(
                self._client, engines, path, query, self._view.config.sleep_timeout
            )
        # A replica that is cut off from Redis may still be sending them requests.
        counts = await asyncio.gather(*map(self._prober.count_requests, engines))
        return Outcome(failed, all(count == 0 for count in counts))

    async def wake(self, path: str, query: bytes) -> Outcome:
        async with self._gatekeeper.locked(is_urgent=True) as token:
            engines = self._view.engines()
            failed = set(
                await broadcast(self._client, engines, path, query, self._view.config.sleep_timeout)
            )
            answers = await asyncio.gather(*map(self._prober.is_sleeping, engines))
            said = list(zip(engines, answers, strict=True))
            failed |= {engine.url for engine, is_sleeping in said if is_sleeping is None}
            awake = [engine for engine, is_sleeping in said if is_sleeping is False]
            # A staged wake-up holds the fleet back. An engine that fails holds back only itself.
            is_staged = any(
                is_sleeping and engine.url not in failed for engine, is_sleeping in said
            )
            can_answer = not failed or any(engine.role != "prefill" for engine in awake)
            opens = can_answer and not is_staged
            await self._gatekeeper.wake(token, {engine.address for engine in awake}, opens)
        return Outcome(sorted(failed), opens)

    async def _without_the_routes(self) -> list[str]:
        engines = self._view.engines()
        are_able = await asyncio.gather(*map(self._prober.can_sleep, engines))
        unable = sorted(each.url for each, able in zip(engines, are_able, strict=True) if not able)
        if unable:
            logger.warning("%s cannot sleep; start vLLM with VLLM_SERVER_DEV_MODE=1", unable[0])
        return unable
