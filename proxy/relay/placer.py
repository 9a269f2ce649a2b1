"""One request's dealings with the scheduler: what it asks for, and the leases that it holds."""

from proxy.relay.blame import Blame
from proxy.relay.cost import Cost, cost_of
from proxy.relay.dialects.base import Dialect
from proxy.relay.failure import Failure, Fault
from proxy.relay.request import Request
from proxy.scheduler.ledger import Lease
from proxy.scheduler.placement import Charge, Demand, Plan
from proxy.scheduler.scheduler import Scheduler
from proxy.settings import Settings


class Placer:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        dialect: Dialect,
        request: Request,
        blame: Blame,
    ) -> None:
        model: str | None = request.body.get("model", None, str)
        # A name that no backend lists goes to any engine, which knows best what it serves.
        self.model = model if model in scheduler.view.models else None
        self._scheduler = scheduler
        self._settings = settings
        self._blame = blame
        can_split = request.route.can_split(request.body, batches=dialect.takes_batches)
        # Without a model to go by, the KV of one model might be handed to another.
        can_pair = self.model is not None or not scheduler.view.has_unlike_engines
        self._plan: Plan = "split" if can_split and can_pair else "whole"
        self._allow_alone = dialect.decoders_can_prefill and not settings.require_prefiller
        self._cost = Cost(0, 0)
        # The first has the prefiller. Each swap of the decoder adds one.
        self._leases: list[Lease] = []
        self._has_token = False

    @property
    def prefiller(self) -> Charge | None:
        return self._leases[0].prefill

    @property
    def decoder(self) -> Charge:
        return self._leases[-1].decode

    @property
    def is_degraded(self) -> bool:
        return self._plan == "split" and not self.prefiller and self.decoder.role == "decode"

    async def reserve(self, request: Request, is_last_attempt: bool) -> None:
        self._cost, self._has_token = cost_of(request, self._settings), False
        # Rather than stake its last attempt on a prefiller that is ill, a request does without.
        given_up = self._blame.ill_prefillers if is_last_attempt and self._allow_alone else set()
        if not await self._reserve(self._plan, self._cost.prefill, given_up):
            needed = "decode" if self._allow_alone or self._plan == "whole" else "prefill or decode"
            raise Failure(Fault.NO_BACKEND, 503, f"no {needed} backend is available")

    async def swap_decoder(self) -> bool:
        """Keeps the prefill. The same decoder comes back only if nothing else could answer."""
        self._leases[-1].reduce("decode", 0)
        has_mixed = any(self._scheduler.view.serving("mixed", self.model))
        return await self._reserve("decode", 0, self._blame.failed if has_mixed else set())

    def prefilled(self) -> None:
        self._leases[0].reduce("prefill", self._cost.holding)

    def got_first_token(self) -> None:
        self._has_token = True
        self._leases[0].reduce("prefill", 0)
        self._leases[-1].reduce("decode", self._cost.decode)

    def blame(self, failure: Failure) -> None:
        if self._leases:
            self._blame.assign(failure, self.prefiller, self.decoder, self._has_token)

    def has_somewhere_to_go(self) -> bool:
        view = self._scheduler.view
        return any(view.serving("decode", self.model)) or any(view.serving("mixed", self.model))

    def release(self) -> None:
        while self._leases:
            self._leases.pop().release()

    async def _reserve(self, plan: Plan, prefill_load: int, given_up: set[str]) -> bool:
        suspicions = self._scheduler.suspicions
        excluded = given_up | suspicions.unreachable
        demand = Demand(
            plan=plan,
            model=self.model,
            prefill_load=prefill_load,
            decode_load=self._cost.decode,
            excluded=self._serving(excluded),
            avoided=self._serving(excluded | self._blame.failed | suspicions.avoided),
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
