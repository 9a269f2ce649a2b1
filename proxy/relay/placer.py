"""One request's dealings with the scheduler: what it asks for, and the leases that it holds."""

from proxy.relay.blame import Blame
from proxy.relay.cost import Cost, cost_of, holding_load
from proxy.relay.dialects.base import Dialect
from proxy.relay.failure import Failure, Fault
from proxy.relay.models import model_of
from proxy.relay.prefix import Marks, marks_of
from proxy.relay.request import Request
from proxy.relay.watchdog import Watchdog
from proxy.scheduler.ledger import Lease
from proxy.scheduler.placement import Charge, Demand, Plan, QueueFull
from proxy.scheduler.scheduler import Scheduler
from proxy.settings import Settings

_NO_MARKS = Marks([], [], 0)
_NO_TAG = b"0" * 8


class Placer:
    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        dialect: Dialect,
        watchdog: Watchdog,
        request: Request,
        blame: Blame,
    ) -> None:
        view = self._view = scheduler.view
        self.model = model_of(request.body, view)
        self.cost = Cost(0, 0, 0)
        self._scheduler = scheduler
        self._settings = settings
        self._watchdog = watchdog
        self._blame = blame
        self._hints = request.hints
        can_split = request.route.can_split(request.body, batches=dialect.takes_batches)
        # Without a model to go by, the KV of one model might be handed to another.
        self._can_split = can_split and (self.model is not None or not view.has_unlike_engines)
        self._decoders_can_prefill = dialect.decoders_can_prefill
        self._allow_alone = dialect.decoders_can_prefill and not settings.require_prefiller
        # A continuation keeps the marks of its first attempt, which the index knows.
        is_cache_aware = settings.policy == "cache-aware" and request.route.generates
        self._marks = marks_of(request.body) if is_cache_aware else _NO_MARKS
        self._plan: Plan = "split"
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

    @property
    def tags(self) -> bytes:
        """By which a later request can ask for the same backends."""
        tags, prefiller = self._view.tags, self.prefiller.backend if self.prefiller else ""
        return tags.get(prefiller, _NO_TAG) + tags.get(self.decoder.backend, _NO_TAG)

    async def reserve(self, request: Request, is_last_attempt: bool) -> None:
        self.cost, self._has_token = cost_of(request, self._settings), False
        is_short = self.cost.tokens < self._settings.local_prefill_tokens
        skips = is_short and self._decoders_can_prefill and "prefill" not in self._hints.pinned
        self._plan = "split" if self._can_split and not skips else "whole"
        # Rather than stake its last attempt on a prefiller that is ill, a request does without.
        given_up = self._blame.ill_prefillers if is_last_attempt and self._allow_alone else set()
        demand = self._demand(self._plan, self.cost.prefill, given_up)
        demand.marks, demand.lengths, demand.length = self._marks
        try:
            if not await self._take(demand):
                raise Failure(Fault.NO_BACKEND, 503, f"no {self._needed()} backend is available")
        except QueueFull:
            raise Failure(Fault.NO_ROOM, 429, "the queue is full") from None

    async def swap_decoder(self) -> bool:
        """Keeps the prefill. The same decoder comes back only if nothing else could answer."""
        self._leases[-1].reduce("decode", 0)
        has_mixed = any(self._view.serving("mixed", self.model))
        demand = self._demand("decode", 0, self._blame.failed if has_mixed else set())
        prefiller = self._view.backends.get(self.prefiller.backend if self.prefiller else "")
        if self._settings.pair_by_group and prefiller and not demand.pinned:
            demand.group = prefiller.group
        return await self._take(demand)

    def prefilled(self) -> None:
        if self.prefiller:
            self._leases[0].reduce("prefill", holding_load(self.prefiller.load))

    def got_first_token(self) -> None:
        self._has_token = True
        self._leases[0].reduce("prefill", 0)
        self._leases[-1].reduce("decode", self.cost.decode)

    def blame(self, failure: Failure) -> None:
        if self._leases:
            self._blame.assign(failure, self.prefiller, self.decoder, self._has_token)

    def has_somewhere_to_go(self) -> bool:
        others = (
            *self._view.serving("decode", self.model),
            *self._view.serving("mixed", self.model),
        )
        return bool(others) and "decode" not in self._hints.pinned

    def release(self, will_return: bool) -> None:
        while self._leases:
            self._leases.pop().release(will_return)

    def _demand(self, plan: Plan, prefill_load: int, given_up: set[str]) -> Demand:
        suspicions, hints = self._scheduler.suspicions, self._hints
        excluded = given_up | suspicions.unreachable
        failed = excluded | self._blame.failed | (suspicions.stalled & suspicions.avoided)
        return Demand(
            plan=plan,
            model=self.model,
            tokens=self.cost.tokens,
            prefill_load=prefill_load,
            decode_load=self.cost.decode,
            excluded=self._serving(excluded),
            failed=self._serving(failed),
            avoided=self._serving(failed | suspicions.avoided),
            alone=self._allow_alone,
            heaviest=self._view.heaviest(self.model),
            is_resumed=self._blame.was_admitted,
            pinned=hints.pinned,
            wanted=hints.wanted,
            session=hints.session,
            follows=hints.follows,
            reply=hints.reply,
            priority=hints.priority,
        )

    async def _take(self, demand: Demand) -> bool:
        if lease := await self._scheduler.ledger.reserve(demand, self._watchdog.watch_queue):
            self._leases.append(lease)
            self._blame.was_admitted = True
        return lease is not None

    def _needed(self) -> str:
        if self._hints.pinned:
            return "pinned"
        return "decode" if self._allow_alone or self._plan == "whole" else "prefill or decode"

    def _serving(self, addresses: set[str]) -> list[str]:
        """The others are in no pool, and would only make every reservation longer."""
        backends = self._view.backends
        if not addresses:
            return []
        return sorted(
            each for each in addresses if each in backends and backends[each].state == "serving"
        )
