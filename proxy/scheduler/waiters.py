import asyncio
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from proxy.core.placement import QueueFull, SchedulingRequest


class _Local(NamedTuple):
    order: tuple[float, str, int]
    lane: str
    id: str
    request: SchedulingRequest


class Waiters:
    """This replica's requests that wait for a slot: in Redis's queue or, without Redis, in its own.

    One that is woken looks whether it has a lease, and otherwise asks again.
    """

    def __init__(self) -> None:
        self._futures: dict[str, asyncio.Future[bool]] = {}
        self._requests: dict[str, SchedulingRequest] = {}
        # Without Redis: a heap for each lane, which may still hold some that have been woken.
        self._lanes: dict[str, list[_Local]] = {}
        self._added = 0

    def __len__(self) -> int:
        return len(self._futures)

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._futures

    def all(self) -> list[tuple[str, SchedulingRequest]]:
        return list(self._requests.items())

    def turn_away(self, lease_id: str) -> None:
        self._requests.pop(lease_id, None)
        if (future := self._futures.pop(lease_id, None)) and not future.done():
            future.set_exception(QueueFull())

    def turn_away_another(self, tenant: str) -> bool:
        """The newest of the tenant that has most, if that would have more than this one."""
        ids: defaultdict[str, list[str]] = defaultdict(list, {tenant: [""]})
        for lease_id, request in self._requests.items():
            if request.tenant and not request.is_resumed:
                ids[request.tenant.name].append(lease_id)
        greediest = max(ids, key=lambda name: len(ids[name]))
        if greediest != tenant:
            self.turn_away(ids[greediest][-1])
        return greediest != tenant

    def avoiding(self, address: str) -> dict[str, SchedulingRequest]:
        return {id: request for id, request in self._requests.items() if address in request.avoided}

    def add(self, lease_id: str, request: SchedulingRequest) -> asyncio.Future[bool]:
        self._requests[lease_id] = request
        future = self._futures[lease_id] = asyncio.get_running_loop().create_future()
        return future

    def add_local(
        self, lease_id: str, request: SchedulingRequest, order: float, lane: str
    ) -> asyncio.Future[bool]:
        self._added += 1
        if self._added > 2 * len(self):
            self._forget_the_woken()
        place = (order, request.arrived or "later", int(lease_id))
        heapq.heappush(self._lanes.setdefault(lane, []), _Local(place, lane, lease_id, request))
        return self.add(lease_id, request)

    def wake(self, lease_id: str, can_use_redis: bool = True) -> None:
        future = self._futures.pop(lease_id, None)
        self._requests.pop(lease_id, None)
        if future and not future.done():
            future.set_result(can_use_redis)

    def wake_all(self) -> None:
        local = sorted(itertools.chain(*self._lanes.values()))
        for lease_id in [each.id for each in local] + list(self._futures):
            self.wake(lease_id)
        self._lanes.clear()

    def admit_local(self, try_to_place: Callable[[str, SchedulingRequest], bool]) -> None:
        """Only the first of each lane is looked at."""
        if not self._lanes:
            return
        heads = [lane[0] for lane in self._lanes.values()]
        heapq.heapify(heads)
        while heads:
            head = heapq.heappop(heads)
            if head.id in self and not try_to_place(head.id, head.request):
                continue
            self.wake(head.id)
            heapq.heappop(lane := self._lanes[head.lane])
            if lane:
                heapq.heappush(heads, lane[0])
            else:
                del self._lanes[head.lane]

    def _forget_the_woken(self) -> None:
        kept = {name: sorted(e for e in lane if e.id in self) for name, lane in self._lanes.items()}
        self._lanes, self._added = {name: lane for name, lane in kept.items() if lane}, len(self)
