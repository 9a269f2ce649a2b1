"""A replica's real link, whose calls go to a store in this process."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

import hiredis

from proxy.store.endpoint import Endpoint, RedisUnavailable
from proxy.store.link import Link
from proxy.store.memory import MemoryStore

EPOCH = 1.8e9  # the Unix time at which every run begins


class SharedStore(MemoryStore):
    def __init__(self) -> None:
        self.is_reachable = True
        self.subscribers: dict[str, list[Callable[[], None]]] = {}
        self.after_script: Callable[[], None] = lambda: None
        loop = asyncio.get_running_loop()
        self.clock = lambda: EPOCH + loop.time()
        super().__init__(self.clock, self._publish)

    def _publish(self, channel: str) -> None:
        for subscriber in self.subscribers.get(channel, ()):
            subscriber()


class VirtualLink(Link):
    def __init__(self, store: SharedStore, replica: str) -> None:
        super().__init__(Endpoint("redis://simulated", 1), "pd", replica, 1)
        self._store = store

    async def listen(self, on_event: Callable[[], None], on_grant: Callable[[], None]) -> None:
        for channel, subscriber in zip(self.channels, (on_event, on_grant), strict=True):
            self._store.subscribers.setdefault(channel, []).append(subscriber)

    async def _open(self, stack: contextlib.AsyncExitStack) -> list[Coroutine[Any, Any, None]]:
        if not self._store.is_reachable:
            raise RedisUnavailable("the simulation has cut it off")
        return [self._run_calls()]

    async def _run_calls(self) -> None:
        store, caller = self._store, (self.prefix, self.replica)
        while calls := await self._take_unsent():
            for script, given in calls:
                if not store.is_reachable:
                    return self.close(RedisUnavailable("the simulation has cut it off"))
                result = store.run(script, *caller, self.generation, given)
                store.after_script()
                if isinstance(result, hiredis.ReplyError):
                    result = self.note_error(str(result))
                if not self._answer(result):
                    return None
        return None
