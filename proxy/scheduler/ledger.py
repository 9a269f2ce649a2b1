"""The leases that this replica holds. They are the truth, and Redis has a copy."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable

import msgspec

from proxy.core.placement import (
    Charges,
    Leg,
    Limited,
    Queued,
    QueueFull,
    Reduce,
    Release,
    Reserve,
    SchedulingRequest,
    Settle,
)
from proxy.scheduler.fallback import Fallback
from proxy.scheduler.waiters import Waiters
from proxy.store.endpoint import RedisUnavailable
from proxy.store.link import Link
from proxy.store.view import View, record_of

# Makes the block in which a request waits in the queue, which may end the wait by raising.
QueueTimeout = Callable[[Queued], contextlib.AbstractContextManager[object]]

# Whether a lease that was long in coming still suits its request. If not, it updates the request.
Review = Callable[[Charges], bool]

# Room on a mixed backend comes with time, and Redis has no timers.
RECONSIDERATIONS, MIN_RECONSIDER_SECONDS = 8, 0.02  # in a request's time scale

_decode_charges = msgspec.json.Decoder(Charges).decode


class Lease:
    """Its methods never wait, so no cancellation can interrupt them."""

    def __init__(self, ledger: "Ledger", lease_id: str, charges: Charges) -> None:
        self.prefill = charges.get("prefill")
        self.decode = charges["decode"]
        self._ledger = ledger
        self._id = lease_id

    def reduce(self, leg: Leg, load: int) -> None:
        self._ledger.reduce(self._id, leg, load)

    def release(self, will_return: bool = False) -> None:
        self._ledger.release(self._id, will_return)


class Ledger:
    def __init__(self, link: Link, view: View) -> None:
        self.held: dict[str, Charges] = {}
        # Redis may have a lease for these, which this replica has yet to hear of.
        self.pending: set[str] = set()
        self.waiters = Waiters()
        self.fallback = Fallback(view)
        self._link = link
        self._view = view
        self._queued = Queued()  # where the request that has just asked stands
        self._reconsidering: asyncio.TimerHandle | None = None
        self._ids = itertools.count(1)

    async def reserve(
        self,
        request: SchedulingRequest,
        queue_timeout: QueueTimeout = contextlib.nullcontext,
        review: Review | None = None,
    ) -> Lease | None:
        """Returns None if nothing can serve the request, and may raise QueueFull."""
        lease_id = str(next(self._ids))
        try:
            is_accepted = request.is_resumed or request.is_accepted
            if waiting := await self._ask(lease_id, request, is_accepted):
                with queue_timeout(self._queued):
                    while waiting:
                        if not await waiting:
                            waiting = self._ask_fallback(lease_id, request, is_accepted=True)
                            continue
                        if lease_id in self.held:
                            if not review or review(self.held[lease_id]):
                                break
                            self.release(lease_id)
                        # The request has changed, or Redis has gone or come back: the id is void.
                        self.pending.discard(lease_id)
                        lease_id = str(next(self._ids))
                        waiting = await self._ask(lease_id, request, is_accepted=True)
        except BaseException:
            self.release(lease_id)  # a script runs even if nobody waits for it any more
            raise
        charges = self.held.get(lease_id)
        return Lease(self, lease_id, charges) if charges else None

    async def collect(self) -> None:
        """Fetches what Redis has granted to this replica's waiters."""
        for name, granted in record_of(await self._link.call("collect")).items():
            lease_id, _, mishap = name.partition(" ")
            if mishap == "full":
                self.waiters.turn_away(lease_id)
            elif mishap:
                self._link.note_error(granted)
                self._withdraw(lease_id)
                self.waiters.wake(lease_id, can_use_redis=False)
            elif lease_id in self.pending:
                self._hold(lease_id, _decode_charges(granted))
                self.waiters.wake(lease_id)

    def reduce(self, lease_id: str, leg: Leg, load: int) -> None:
        charges = self.held.get(lease_id, {})
        charge = charges.get(leg)
        if charge and (load < charge.load or (leg == "prefill" and not charge.is_holding)):
            self.fallback.count(charge, -1)
            if load:
                charge.load, charge.is_holding = min(load, charge.load), leg == "prefill"
                charge.work = None
                self.fallback.count(charge, 1)
            else:
                del charges[leg]
            self._link.send(Reduce(lease_id, leg, load))
            self.admit_local()

    def release(self, lease_id: str, will_return: bool = False) -> None:
        charges = self.held.pop(lease_id, None)
        if charges is not None or lease_id in self.pending:
            self.pending.discard(lease_id)
            self._link.send(Release(lease_id, will_return))
        self.waiters.wake(lease_id)
        if charges:
            for charge in charges.values():
                self.fallback.count(charge, -1)
            self.admit_local()

    def stop_avoiding(self, address: str, at_most: int | None = None, retries: bool = True) -> None:
        """Has the waiters that shun a backend ask again, now that it may be tried."""
        waiters = self.waiters.avoiding(address).items()
        chosen = (each for each in waiters if retries or not each[1].is_resumed)
        for lease_id, request in itertools.islice(chosen, at_most):
            for shunned in (request.avoided, request.failed, request.excluded):
                shunned[:] = [each for each in shunned if each != address]
            self.release(lease_id)

    def ask_again(self) -> None:
        """For all waiters, when Redis has gone or come back."""
        self.waiters.wake_all()

    def queue_anew(self) -> None:
        """For all waiters, when the queue's keys or the tenants change. They keep their arrival."""
        for lease_id, request in self.waiters.all():
            if (terms := request.tenant) and (now := self._view.config.tenant_named(terms.name)):
                terms.share, terms.priority = now.share, now.priority
                terms.max_inflight = now.max_inflight
            self.release(lease_id)

    def settle(self, settlement: Settle) -> None:
        self._link.send(settlement)
        if not self._view.is_live:
            self.fallback.settle(settlement)

    def admit_local(self) -> None:
        self.waiters.admit_local(self._place_locally)

    def inflight(self) -> Counter[str]:
        return Counter(charge.backend for lease in self.held.values() for charge in lease.values())

    async def _ask(
        self, lease_id: str, request: SchedulingRequest, is_accepted: bool
    ) -> asyncio.Future[bool] | None:
        """Gets a lease, or finds that there is none to get, or returns what to wait for."""
        self.pending.add(lease_id)
        try:
            result = await self._link.call(Reserve(lease_id, request))
        except RedisUnavailable:
            self._withdraw(lease_id)
            return self._ask_fallback(lease_id, request, is_accepted)
        if isinstance(result, str):
            self._hold(lease_id, _decode_charges(result))
        elif result and result[0] == "queued":
            request.arrived, self._queued = result[1], Queued(result[2], result[3] / 1e6)
            if request.may_hold and request.timing and request.timing.is_mixed:
                self._reconsider_every(request.timing.scale / 1e6 / RECONSIDERATIONS)
            return None if lease_id in self.held else self.waiters.add(lease_id, request)
        self.pending.discard(lease_id)
        if result == ["full"]:
            raise QueueFull
        if isinstance(result, list) and result[0] == "limited":
            raise Limited(*result[1:])
        return None

    def _reconsider_every(self, seconds: float) -> None:
        def reconsider() -> None:
            self._reconsidering = None
            if self.waiters:
                self._link.send("reconsider")
                self._reconsider_every(seconds)

        if not self._reconsidering:
            delay = max(seconds, MIN_RECONSIDER_SECONDS)
            self._reconsidering = asyncio.get_running_loop().call_later(delay, reconsider)

    def _withdraw(self, lease_id: str) -> None:
        """Undoes what a failed step may have left. The next heartbeat enters a lease made here."""
        if lease_id in self.pending:
            self.pending.remove(lease_id)
            self._link.send(Release(lease_id))

    def _ask_fallback(
        self, lease_id: str, request: SchedulingRequest, is_accepted: bool
    ) -> asyncio.Future[bool] | None:
        if request.tenant and not is_accepted:
            self.fallback.take_rates(request.tenant)
        placed, self._queued = self.fallback.place(request), Queued()
        if isinstance(placed, dict):
            self._hold(lease_id, placed)
        if placed != "wait" or request.plan == "decode" or request.is_overdue:
            return None
        is_full = not is_accepted and len(self.waiters) >= self._view.config.queue_size
        if is_full and not (request.tenant and self.waiters.turn_away_another(request.tenant.name)):
            raise QueueFull
        order, lane = self._view.rules.queue_position(request, self._view.config)
        return self.waiters.add_local(lease_id, request, order, lane)

    def _place_locally(self, lease_id: str, request: SchedulingRequest) -> bool:
        placed = self.fallback.place(request)
        if isinstance(placed, dict):
            self._hold(lease_id, placed)
        return isinstance(placed, dict)

    def _hold(self, lease_id: str, charges: Charges) -> None:
        self.pending.discard(lease_id)
        self.held[lease_id] = charges
        for charge in charges.values():
            self.fallback.count(charge, 1)
