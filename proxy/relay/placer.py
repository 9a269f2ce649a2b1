"""One request's dealings with the scheduler: its leases, and whom it holds a failure against."""

from typing import Literal

from proxy.relay.body import Body
from proxy.relay.cost import Cost
from proxy.relay.failure import Failure, Fault
from proxy.scheduler.ledger import Lease
from proxy.scheduler.placement import Charge, Demand, Plan
from proxy.scheduler.scheduler import Scheduler
from proxy.settings import Settings

_SIGNS_OF_ILLNESS = (Fault.ERROR, Fault.DISCONNECTED, Fault.STALLED)


class Placer:
    def __init__(self, scheduler: Scheduler, settings: Settings, body: Body, cost: Cost) -> None:
        # A name that no backend lists goes to any engine, which knows best what it serves.
        self.model = body.model if body.model in scheduler.view.models else None
        self._scheduler = scheduler
        self._plan: Plan = "split" if body.can_be_split() else "whole"
        self._allow_alone = not settings.require_prefiller
        self._cost = cost
        # The first has the prefiller. Each swap of the decoder adds one.
        self._leases: list[Lease] = []
        self._phase: Literal["prefill", "first token", "stream"] = "prefill"
        self._failed: set[str] = set()
        self._ill_prefillers: set[str] = set()

    @property
    def prefiller(self) -> Charge | None:
        return self._leases[0].prefill

    @property
    def decoder(self) -> Charge:
        return self._leases[-1].decode

    @property
    def is_degraded(self) -> bool:
        return self._plan == "split" and not self.prefiller and self.decoder.role == "decode"

    async def reserve(self, is_last_attempt: bool) -> None:
        # Rather than stake its last attempt on a prefiller that is ill, a request does without.
        given_up = self._ill_prefillers if is_last_attempt and self._allow_alone else set()
        if not await self._reserve(self._plan, self._cost.prefill, given_up):
            needed = "decode" if self._allow_alone or self._plan == "whole" else "prefill or decode"
            raise Failure.own(Fault.NO_BACKEND, 503, f"no {needed} backend is available")
        self._phase = "prefill" if self.prefiller else "first token"

    async def swap_decoder(self) -> bool:
        """Keeps the prefill. The same decoder comes back only if nothing else could answer."""
        self._leases[-1].reduce("decode", 0)
        has_mixed = any(self._scheduler.view.serving("mixed", self.model))
        return await self._reserve("decode", 0, self._failed if has_mixed else set())

    def prefilled(self) -> None:
        self._phase = "first token"
        self._leases[0].reduce("prefill", self._cost.holding)

    def got_first_token(self) -> None:
        self._phase = "stream"
        self._leases[0].reduce("prefill", 0)
        self._leases[-1].reduce("decode", self._cost.decode)

    def blame(self, fault: Fault) -> None:
        if not self._leases:
            return
        suspicions = self._scheduler.suspicions
        culprit, *others = self._involved(fault)
        self._failed.update(charge.backend for charge in (culprit, *others))
        if fault in _SIGNS_OF_ILLNESS:
            suspicions.suspect(culprit.backend, stalled=fault is Fault.STALLED)
            suspicions.to_probe.update(charge.backend for charge in others)
            if culprit.role == "prefill":
                self._ill_prefillers.add(culprit.backend)

    def release(self) -> None:
        while self._leases:
            self._leases.pop().release()

    def _involved(self, fault: Fault) -> list[Charge]:
        """The backends that may have caused a fault, the likeliest first."""
        prefiller, decoder = self.prefiller, self.decoder
        if prefiller and self._phase == "prefill":
            return [prefiller]
        # A decoder that cannot pull the KV answers with an error, or waits.
        if prefiller and self._phase == "first token" and fault is Fault.ERROR:
            return [prefiller, decoder]
        if prefiller and self._phase == "first token" and fault is Fault.STALLED:
            return [decoder, prefiller]
        return [decoder]

    async def _reserve(self, plan: Plan, prefill_load: int, given_up: set[str]) -> bool:
        suspicions = self._scheduler.suspicions
        excluded = given_up | suspicions.unreachable
        demand = Demand(
            plan=plan,
            model=self.model,
            prefill_load=prefill_load,
            decode_load=self._cost.decode,
            excluded=self._serving(excluded),
            avoided=self._serving(excluded | self._failed | suspicions.avoided),
            alone=self._allow_alone,
        )
        if lease := await self._scheduler.ledger.reserve(demand):
            self._leases.append(lease)
        return lease is not None

    def _serving(self, addresses: set[str]) -> list[str]:
        """The others are in no pool, and would only make every reservation longer."""
        backends = self._scheduler.view.backends
        return [
            each for each in addresses if each in backends and backends[each].state == "serving"
        ]
