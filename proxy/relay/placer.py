"""One request's dealings with the scheduler: what it asks for, and the leases that it holds."""

import asyncio
from collections.abc import Callable

from proxy.connectors.base import Connector
from proxy.core.backend import Role
from proxy.core.placement import (
    ANY_RANK,
    Charge,
    Charges,
    Leg,
    Limited,
    Plan,
    Queued,
    QueueFull,
    SchedulingRequest,
)
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.protocol.routes.base import Obstacle
from proxy.relay.hints import model_of, tag_for
from proxy.relay.retries import Avoidance
from proxy.relay.watchdog import Watch, Watchdog
from proxy.scheduler.account import Account
from proxy.scheduler.cost import Cost, cost_of, holding_load
from proxy.scheduler.forecast import Forecast
from proxy.scheduler.ledger import Lease
from proxy.scheduler.ranks import name_of
from proxy.scheduler.scheduler import Scheduler

_QUEUE_TIMEOUT = (Fault.NO_ROOM, 503)
_SIGNS_OF_UNFITNESS = (Fault.REJECTED, Fault.REFUSED, Fault.ERROR)
_NEEDS_MIXED = (
    "this request needs a mixed backend, and the fleet has none for it: the decoders cannot "
    "prefill, and one KV transfer cannot serve %s"
)


class Placer:
    # Of its latest placement:
    prefiller: Charge | None
    decoder: Charge

    def __init__(
        self,
        scheduler: Scheduler,
        connector: Connector,
        watchdog: Watchdog,
        request: Request,
        account: Account | None = None,
        parent: "Placer | None" = None,
    ) -> None:
        view = self._view = scheduler.view
        self.model = model_of(request.body, view)
        self.cost = Cost(0, 0, 0)
        self.was_admitted: bool = bool(parent and parent.was_admitted)
        self._scheduler = scheduler
        self._watchdog = watchdog
        self._hints = hints = request.hints
        route = request.route
        self._rank = self._hints.rank if route.obeys_rank else ANY_RANK
        self._decoders_can_serve = not route.runs_model or (
            connector.decoders_can_prefill
            if route.generates
            else connector.decoders_survive_prefill
        )
        self._allow_alone = connector.decoders_can_prefill and not view.config.require_prefiller
        keeps_roles = view.config.keep_roles or view.config.require_prefiller
        self._may_change_roles = connector.can_change_roles and not keeps_roles
        self._obstacle = self._find_obstacle(connector, request)
        self._needs_mixed = bool(self._obstacle) and not self._decoders_can_serve
        self.avoidance = Avoidance(scheduler, (self.model, request.route.path), self._needs_mixed)
        self._first = request
        self.base_model = view.base_models.get(self.model, "")
        self.account = account
        self._sequences = route.count_sequences(request.body)
        self.forecast: Forecast | None = None
        if view.predicts and route.generates and not parent:
            overload = scheduler.overloads[hints.tenant, self.base_model, hints.has_own_targets]
            self.forecast = Forecast(
                scheduler.speeds, overload, self.base_model, self._hints.targets, self._sequences
            )
        if parent:
            self.avoidance.inherit(parent.avoidance)
        self.avoidance.unfit.update(self._hints.unfit)
        # While another of its request's choices is on an engine, it may be waiting for that one.
        self.is_behind_sibling: Callable[[], bool] = lambda: False
        # Is told of the backend that has the prompt cached, or does the whole request.
        self.on_prefilled: Callable[[Charge], None] | None = None
        self._plan: Plan = "split"
        # The first has the prefiller. Each swap of the decoder adds one.
        self._leases: list[Lease] = []
        self._failed_at_other_role: Charge | None = None
        self._lasting_prefill: asyncio.Task[object] | None = None
        self._prefill_end: asyncio.TimerHandle | None = None

    @property
    def is_placed(self) -> bool:
        return bool(self._leases)

    @property
    def route_reason(self) -> str:
        if self._plan != "split":
            return "cannot-split" if self._obstacle else "short"
        is_alone = not self.prefiller and self.decoder.role == "decode"
        return self.decoder.whole or ("no-prefiller" if is_alone else "usual")

    @property
    def awaits_counts(self) -> bool:
        """Whether only the answer's usage will tell if a prefix was cached as predicted."""
        return bool(self.forecast and not self.prefiller and self.decoder.likely is not None)

    @property
    def tags(self) -> bytes:
        """By which a later request can ask for the same backends."""
        prefiller, decoder = self.prefiller.backend if self.prefiller else "", self.decoder.backend
        if self.decoder.role == "prefill":
            prefiller, decoder = decoder, ""
        tenant, view = self._hints.tenant, self._view
        return tag_for(tenant, prefiller, view) + tag_for(tenant, decoder, view)

    async def reserve(self, request: Request, is_last_attempt: bool) -> None:
        self.cost = cost_of(request, self._view.config)
        self._plan = self._choose_plan()
        # Rather than stake its last attempt on a prefiller that is ill, a request does without.
        may_give_up = is_last_attempt and self._allow_alone
        given_up = self.avoidance.ill_prefillers if may_give_up else set()
        scheduling = self._scheduling_request(self._plan, self.cost.prefill)
        if self._view.config.uses_prefixes and request.route.generates:
            # A continuation keeps the prefixes of its first attempt, which the index knows.
            prefixes = self._first.body.prompt.prefixes
            scheduling.prefix_hashes = self._first.body.prefix_hashes
            scheduling.lengths, scheduling.length = prefixes.lengths, prefixes.length
            scheduling.last_turn, scheduling.answered = prefixes.last_turn, prefixes.answered
        if self._view.has_unlike_contexts:
            self.avoidance.fit_context(self.cost.tokens, request.route.output_limit(request.body))
        if self.forecast:
            scheduling.timing = self.forecast.timing(
                self.cost, self._view.config, self._may_change_roles
            )
            if self._plan == "split" and scheduling.timing.lead:
                scheduling.whole_on = self._roles_that_may_run_it(request)
            scheduling.waits_for_room = not self.was_admitted
        try:
            if not await self._take(scheduling, given_up, is_last_attempt):
                raise Failure(Fault.NO_BACKEND, 503, f"no {self._needed()} backend is available")
        except Limited as limited:
            assert self.account
            raise self.account.refusal(limited) from None
        except QueueFull:
            self._note_acceptance()
            raise Failure(Fault.NO_ROOM, 429, "the queue is full") from None
        except Failure as failure:
            # A lack of room refuses nothing, but no tenant may flood the engines.
            may_go_on = scheduling.waits_for_room and not self.account
            if not (may_go_on and (failure.fault, failure.status) == _QUEUE_TIMEOUT):
                raise
            scheduling.waits_for_room, scheduling.is_overdue = False, True
            if not await self._take(scheduling, given_up, is_last_attempt):
                raise
        if self.account:
            self.account.placed(self.decoder)
        # An unstreamed answer does not show when its prefill ends. A cap is not left to a guess.
        is_capped = self.decoder.role == "prefill" and self._view.config.max_prefill_inflight
        if self.decoder.work and not (is_capped and request.body.is_streamed):
            seconds = (self.decoder.ahead + self.decoder.work) / 1e6
            self._prefill_end = asyncio.get_running_loop().call_later(seconds, self.got_first_token)
        if self.on_prefilled and not self.prefiller:
            self.on_prefilled(self.decoder)

    async def swap_decoder(self, is_last_attempt: bool) -> bool:
        """Keeps the prefill. The same decoder comes back only if nothing else could answer."""
        self._leases[-1].reduce("decode", 0)
        has_mixed = any(self._view.serving("mixed", self.model))
        scheduling = self._scheduling_request("decode", 0)
        prefiller = self._view.backends.get(self.prefiller.backend if self.prefiller else "")
        if self._view.config.pair_by_group and prefiller and not scheduling.pinned:
            scheduling.group = prefiller.group
        given_up = set(self.avoidance.failures if has_mixed else ())
        return await self._take(scheduling, given_up, is_last_attempt)

    def prefilled(self, seconds: float, tokens: int = 0, cached: int | None = None) -> None:
        """With the engine's own counts of the prompt, where it gives them."""
        if self.forecast:
            self.forecast.counted(tokens, cached)
            self.forecast.prefilled(seconds)
        if self.prefiller:
            self._leases[0].reduce("prefill", holding_load(self.prefiller.load))
            if self.on_prefilled:
                self.on_prefilled(self.prefiller)

    def got_first_token(self) -> None:
        self._leases[0].reduce("prefill", 0)
        is_prefiller = self.decoder.role == "prefill"
        load = holding_load(self.cost.prefill) if is_prefiller else self.cost.decode
        self._leases[-1].reduce("decode", load)

    def answered(self, tokens: int, cached: int | None) -> None:
        """With the counts of the prompt in the answer's usage."""
        if self.forecast and not self.prefiller:
            self.forecast.counted(tokens, cached)
        if self._failed_at_other_role and not self.decoder.whole:
            self._scheduler.speeds.note_unfit(self._failed_at_other_role)

    def keep_roles_after(self, failure: Failure) -> bool:
        """Whether it failed on an engine that may only be unfit for the other role's work."""
        is_suspect = self.decoder.whole and failure.fault in _SIGNS_OF_UNFITNESS
        self._failed_at_other_role = self.decoder if is_suspect else self._failed_at_other_role
        return bool(is_suspect)

    def is_pinned(self, leg: Leg) -> bool:
        return leg in self._hints.pinned

    def is_retry_free(self, failure: Failure) -> bool:
        """Whether it goes to a backend that works, or replaces an attempt that cost no engine."""
        if failure.fault in (Fault.UNREACHABLE, Fault.DISCONNECTED):
            return True
        has_working = self.avoidance.has_working_peer
        if not failure.is_prefillers:
            return has_working("decode")
        may_do_without = self._allow_alone and failure.fault in (Fault.ERROR, Fault.STALLED)
        return has_working("prefill") or (may_do_without and has_working("decode"))

    def has_somewhere_to_go(self) -> bool:
        own_leg: Leg = "prefill" if self.decoder.role == "prefill" else "decode"
        return any(self.avoidance.peers("decode")) and not self.is_pinned(own_leg)

    def keep_prefiller_until(self, prefilling: asyncio.Task[object]) -> None:
        """Its load stays for as long as a prefill that outlives its attempt."""
        self._lasting_prefill = prefilling

    def release(self, will_return: bool) -> None:
        if self._prefill_end:
            self._prefill_end.cancel()
        if prefilling := self._lasting_prefill:
            lease, self._lasting_prefill = self._leases.pop(0), None
            lease.reduce("decode", 0)
            prefilling.add_done_callback(lambda _: lease.release())
        while self._leases:
            self._leases.pop().release(will_return)

    def _find_obstacle(self, connector: Connector, request: Request) -> Obstacle | None:
        if self.model is None and self._view.has_unlike_engines:
            # The KV of one model might be handed to another.
            return Obstacle("a request without a model, among engines of several")
        obstacle = connector.obstacle(request)
        if obstacle and not (obstacle.is_certain or self._decoders_can_serve):
            return obstacle if self._has_mixed_backend() else None
        return obstacle

    def _note_acceptance(self) -> None:
        if self.account:
            self.account.is_charged = True
        if self.forecast:
            self.forecast.accepted()

    def _choose_plan(self) -> Plan:
        if self._obstacle and self._needs_mixed:
            pinned = self._view.backends.get(self._hints.pinned.get("decode", ""))
            if not self._has_mixed_backend() or (pinned and pinned.role != "mixed"):
                message = _NEEDS_MIXED % self._obstacle.cause
                raise Failure(Fault.REJECTED, 400, message, "it needs a mixed backend")
            return "mixed"
        is_short = self.cost.tokens < self._view.config.local_prefill_tokens
        skips = is_short and self._decoders_can_serve and not self.is_pinned("prefill")
        return "whole" if self._obstacle or skips else "split"

    def _roles_that_may_run_it(self, request: Request) -> list[Role]:
        """Whole, in place of a split. A retry keeps to the roles, in case that was the trouble."""
        if self.was_admitted or not self._may_change_roles:
            return []
        roles: list[Role] = [] if self.is_pinned("prefill") else ["decode"]
        # A stored response is looked for on decoders.
        is_stored = request.route.stores_answers and request.body.is_on("store", default=True)
        return roles if is_stored or self.is_pinned("decode") else [*roles, "prefill"]

    def _has_mixed_backend(self) -> bool:
        """In any state, since one that is out of service may be back for a retry."""
        return any(
            each.role == "mixed"
            and (not self.model or not each.models or self.model in each.models)
            for each in self._view.backends.values()
        )

    def _scheduling_request(self, plan: Plan, prefill_load: int) -> SchedulingRequest:
        hints, draw = self._hints, self._scheduler.weights.draw(self.model)
        return SchedulingRequest(
            plan=plan,
            model=self.model,
            is_adapter=self.model in self._view.adapters,
            pool_model=self._view.common_adapters.get(self.model),
            tokens=self.cost.tokens,
            prefill_load=prefill_load,
            decode_load=self.cost.decode,
            alone=self._allow_alone,
            heaviest=draw.heaviest,
            drawn=draw.drawn,
            is_resumed=self.was_admitted,
            is_accepted=hints.is_later_choice,
            pinned=hints.pinned,
            wanted=hints.wanted,
            wanted_ranks=hints.wanted_ranks,
            rank=self._rank,
            session=hints.session,
            follows=hints.follows,
            reply=hints.reply,
            priority=hints.priority,
            tenant=self.account.terms(self._sequences) if self.account else None,
        )

    async def _take(
        self, scheduling: SchedulingRequest, given_up: set[str], is_last_attempt: bool
    ) -> bool:
        def still_suits(charges: Charges) -> bool:
            """A backend that has begun to fail has a slot for every waiter, one after another."""
            known, known_ranks = scheduling.avoided, scheduling.avoided_ranks
            self.avoidance.apply_to(scheduling, given_up, is_last_attempt)
            newly_avoided = set(scheduling.avoided).difference(known)
            newly_avoided |= set(scheduling.avoided_ranks).difference(known_ranks)
            return all(
                newly_avoided.isdisjoint((each.backend, name_of(each.backend, each.rank)))
                for each in charges.values()
            )

        self.avoidance.apply_to(scheduling, given_up, is_last_attempt)
        ledger = self._scheduler.ledger
        try:
            lease = await ledger.reserve(scheduling, self._watch_queue, still_suits)
        finally:
            if self.forecast:
                self.forecast.note_waiting(False)
        self._note_acceptance()
        if lease:
            self._leases.append(lease)
            self.prefiller, self.decoder = self._leases[0].prefill, lease.decode
            self.was_admitted = True
            if self.forecast:
                self.forecast.placed(self.prefiller, self.decoder)
        return lease is not None

    def _watch_queue(self, queued: Queued) -> Watch:
        self._note_acceptance()
        watch, forecast = self._watchdog.watch_queue(), self.forecast
        tenant = self.account.tenant if self.account else None
        own_timeout = tenant and tenant.queue_timeout
        timeout = watch.seconds_left = own_timeout or self._view.config.queue_timeout
        if self.account:
            self.account.was_capped |= queued.is_at_own_cap
        if forecast:
            forecast.note_waiting(not queued.is_at_own_cap)
        watch.extension = lambda _: timeout if self.is_behind_sibling() else 0
        if queued.displaces and not own_timeout:
            # Inside an engine it would wait as long, and cost others their turns.
            watch.seconds_left = max(timeout, self._view.config.prefill_timeout / 2)
        may_shed = self._view.config.shed and self._hints.targets.first_token
        is_new = not (self.was_admitted or self._hints.is_later_choice)
        if may_shed and forecast and queued.slack and is_new:
            if forecast.wait_behind(queued.ahead) > queued.slack:
                raise Failure(Fault.NO_ROOM, 429, "the request would miss its first-token target")
            watch.seconds_left = min(watch.seconds_left, queued.slack)
            watch.expiry, watch.awaited = (Fault.NO_ROOM, 429), "a backend within its target"
        return watch

    def _needed(self) -> str:
        if self._hints.pinned:
            return "pinned"
        if self._plan == "split" and not self._allow_alone:
            return "prefill or decode"
        return "mixed" if self._plan == "mixed" else "decode"
