"""This replica's requests that wait for a slot: in Redis's queue or, without Redis, in its own."""

import asyncio
import bisect
from collections.abc import Callable
from typing import NamedTuple

from proxy.core.placement import Demand


class _Local(NamedTuple):
    order: tuple[float, str, int]
    lane: str
    id: str
    demand: Demand


class Waiters:
    """One that is woken looks whether it has a lease, and otherwise asks again."""

    def __init__(self) -> None:
        self._futures: dict[str, asyncio.Future[bool]] = {}
        self._demands: dict[str, Demand] = {}
        self._local: list[_Local] = []

    def __len__(self) -> int:
        return len(self._futures)

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._futures

    def avoiding(self, address: str) -> dict[str, Demand]:
        return {id: demand for id, demand in self._demands.items() if address in demand.avoided}

    def add(self, lease_id: str, demand: Demand) -> asyncio.Future[bool]:
        self._demands[lease_id] = demand
        future = self._futures[lease_id] = asyncio.get_running_loop().create_future()
        return future

    def add_local(
        self, lease_id: str, demand: Demand, order: float, lane: str
    ) -> asyncio.Future[bool]:
        if len(self._local) > 2 * len(self):
            self._forget_the_woken()
        place = (order, demand.arrived or "later", int(lease_id))
        bisect.insort(self._local, _Local(place, lane, lease_id, demand))
        return self.add(lease_id, demand)

    def wake(self, lease_id: str, can_use_redis: bool = True) -> None:
        future = self._futures.pop(lease_id, None)
        self._demands.pop(lease_id, None)
        if future and not future.done():
            future.set_result(can_use_redis)

    def wake_all(self) -> None:
        for lease_id in [each.id for each in self._local] + list(self._futures):
            self.wake(lease_id)
        self._local.clear()

    def admit_local(self, try_to_place: Callable[[str, Demand], bool]) -> None:
        if not self._local:
            return
        blocked = set()
        for waiter in self._local:
            if waiter.lane not in blocked and waiter.id in self:
                if try_to_place(waiter.id, waiter.demand):
                    self.wake(waiter.id)
                else:
                    blocked.add(waiter.lane)
        self._forget_the_woken()

    def _forget_the_woken(self) -> None:
        self._local = [waiter for waiter in self._local if waiter.id in self]
