"""Works the sleep gate, for one command at a time in the whole fleet."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterable

from proxy.core.tasks import Tasks
from proxy.fleet.membership import Refused, change_all
from proxy.store.endpoint import RedisUnavailable
from proxy.store.heartbeat import Heartbeat
from proxy.store.link import Link
from proxy.store.view import SleepMode, View

POLL_SECONDS = 0.05


class Gatekeeper:
    def __init__(self, link: Link, heartbeat: Heartbeat, view: View, ttl: float) -> None:
        self._view = view
        self._link = link
        self._heartbeat = heartbeat
        self._ttl = round(ttl * 1000)
        self._renewal_seconds = ttl / 6

    @contextlib.asynccontextmanager
    async def locked(self, is_urgent: bool) -> AsyncIterator[str]:
        """Waits for the commands before it, and gives the token of its lock."""
        token, link = f"{'urgent' if is_urgent else 'patient'}-{secrets.token_hex(8)}", self._link
        while not await link.call("lock_gate", token=token, ttl=self._ttl):
            await asyncio.sleep(POLL_SECONDS)
        try:
            async with Tasks() as tasks:
                tasks.start(self._keep(token))
                await self._heartbeat.beat()
                yield token
        finally:
            link.send("lock_gate", token=token)

    async def close(self, token: str, mode: SleepMode, clears_cache: bool) -> None:
        """Returns once the engines may be told."""
        is_first, state = True, "waiting"
        while state == "waiting":
            await asyncio.sleep(0 if is_first else POLL_SECONDS)
            state = await self._link.call("sleep", token=token, mode=mode, is_first=is_first)
            is_first = False
            await self._heartbeat.beat()
        if state == "overtaken":
            raise Refused("a later command has overtaken this one")
        await self._report(
            "report_asleep", self._view.backends, token=token, clears_cache=clears_cache
        )

    async def wake(self, token: str, names: set[str], opens: bool) -> None:
        await self._report("wake", names, token=token, opens=opens)

    async def _report(self, script: str, names: Iterable[str], **others: str | bool) -> None:
        await change_all(self._link, script, "addresses", list(names), **others)
        await self._heartbeat.beat()

    async def _keep(self, token: str) -> None:
        while True:
            await asyncio.sleep(self._renewal_seconds)
            with contextlib.suppress(RedisUnavailable):
                if not await self._link.call("lock_gate", token=token, ttl=self._ttl):
                    return
