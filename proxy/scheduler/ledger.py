"""The leases that this replica holds. They are the truth, and Redis has a copy."""

import itertools
from collections import Counter

import msgspec

from proxy.scheduler.endpoint import RedisUnavailable
from proxy.scheduler.fallback import Fallback
from proxy.scheduler.link import Link
from proxy.scheduler.placement import Charges, Demand, Leg
from proxy.scheduler.view import View

_decode_charges = msgspec.json.Decoder(Charges).decode
_PRIME = 67108859


class Lease:
    """Its methods never wait, so no cancellation can interrupt them."""

    def __init__(self, ledger: "Ledger", lease_id: str, charges: Charges) -> None:
        self.prefill = charges.get("prefill")
        self.decode = charges["decode"]
        self._ledger = ledger
        self._id = lease_id

    def reduce(self, leg: Leg, load: int) -> None:
        self._ledger.reduce(self._id, leg, load)

    def release(self) -> None:
        self._ledger.release(self._id)


class Ledger:
    def __init__(self, link: Link, view: View) -> None:
        self.held: dict[str, Charges] = {}
        self.pending: set[str] = set()
        self.load: Counter[str] = Counter()
        self._link = link
        self._fallback = Fallback(view, self.load)
        self._ids = itertools.count(1)

    async def reserve(self, demand: Demand) -> Lease | None:
        lease_id = str(next(self._ids))
        arguments = msgspec.structs.asdict(demand)
        self.pending.add(lease_id)
        try:
            granted = await self._link.call("reserve", id=lease_id, **arguments)
            charges = _decode_charges(granted) if granted else None
        except RedisUnavailable:
            charges = self._fallback.place(demand)
        except BaseException:
            self._link.send("release", id=lease_id)  # the script runs all the same
            raise
        finally:
            self.pending.remove(lease_id)
        if charges is None:
            return None
        self.held[lease_id] = charges
        for charge in charges.values():
            self.load[charge.backend] += charge.load
        return Lease(self, lease_id, charges)

    def reduce(self, lease_id: str, leg: Leg, load: int) -> None:
        charges = self.held.get(lease_id, {})
        charge = charges.get(leg)
        if charge and load < charge.load:
            self._unload(charge.backend, charge.load - load)
            charge.load = load
            if not load:
                del charges[leg]
            self._link.send("reduce", id=lease_id, leg=leg, load=load)

    def release(self, lease_id: str) -> None:
        charges = self.held.pop(lease_id, None)
        if charges is not None:
            for charge in charges.values():
                self._unload(charge.backend, charge.load)
            self._link.send("release", id=lease_id)

    def inflight(self) -> Counter[str]:
        return Counter(charge.backend for lease in self.held.values() for charge in lease.values())

    def digest(self) -> int:
        """The same sum as in lua/heartbeat.lua. Cubes, so that {1, 4} differs from {2, 3}."""
        return sum(pow(int(lease_id) * 48271 + 11, 3, _PRIME) + 1 for lease_id in self.held)

    def _unload(self, backend: str, load: int) -> None:
        self.load[backend] -= load
        if not self.load[backend]:
            del self.load[backend]
