"""Placement without Redis: lua/lib/offer.lua's rules, on the last view and this replica's load."""

from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from proxy.backend import Backend, Role
from proxy.scheduler.placement import Charge, Charges, Demand, Leg, Rules
from proxy.scheduler.view import View


class Offer(NamedTuple):
    answering: list[Backend]
    prefilling: list[Backend] | None = None


class Fallback:
    def __init__(self, view: View, rules: Rules) -> None:
        self.load: Counter[str] = Counter()
        self._requests: Counter[str] = Counter()  # that count against a cap
        self._view = view
        self._rules = rules
        self._turns: Counter[Leg] = Counter()

    def count(self, charge: Charge, sign: int) -> None:
        address = charge.backend
        self.load[address] += sign * charge.load
        self._requests[address] += 0 if charge.is_holding else sign
        if not self.load[address] and not self._requests[address]:
            del self.load[address], self._requests[address]

    def place(self, demand: Demand) -> Charges | Literal["wait"] | None:
        if not self._view.gate.lets_in(demand.is_resumed):
            return "wait"
        offer = self._best_offer(demand)
        if not offer.answering:
            return None
        prefillers = list(filter(self._has_room, offer.prefilling or ()))
        is_paired = self._is_paired(demand, offer)
        answering = [
            each
            for each in filter(self._has_room, offer.answering)
            if each.role == "mixed"
            or not offer.prefilling
            or _partners(each, prefillers, is_paired)
        ]
        if not answering:
            return "wait"
        decoder = self._least_loaded(answering, "decode")
        if decoder.role == "mixed" or not offer.prefilling:
            return {"decode": _charge(decoder, demand.decode_load + demand.prefill_load)}
        partners = _partners(decoder, prefillers, is_paired)
        unpaired = demand.unpaired.get(decoder.address, ())
        partners = [each for each in partners if each.address not in unpaired] or partners
        prefiller = self._least_loaded(partners, "prefill")
        return {
            "prefill": _charge(prefiller, demand.prefill_load),
            "decode": _charge(decoder, demand.decode_load),
        }

    def _best_offer(self, demand: Demand) -> Offer:
        def serving(role: Role) -> list[Backend]:
            found = self._view.serving(role, demand.model)
            return [each for each in found if demand.group in (None, each.group)]

        def answering(pool: list[Backend]) -> list[Backend]:
            preferred = _field(demand, "decode", pool, demand.avoided)
            return preferred or _field(demand, "decode", pool, demand.excluded)

        decoders, mixed = serving("decode"), serving("mixed")
        if demand.plan == "mixed":
            return Offer(answering(mixed))
        if demand.plan != "split":
            return Offer(answering(decoders + mixed if demand.plan == "whole" else decoders))
        is_pinned = "prefill" in demand.pinned
        for shunned in (demand.avoided, demand.excluded):
            prefillers = _field(demand, "prefill", serving("prefill"), shunned)
            is_paired = self._rules.pair_by_group and not demand.pinned
            paired = [each for each in decoders if _partners(each, prefillers, is_paired)]
            if prefillers and (found := answering(paired if is_pinned else paired + mixed)):
                return Offer(found, prefillers)
            if is_pinned:
                return Offer([])
            if found := _field(demand, "decode", mixed, shunned):
                return Offer(found)
        return Offer(answering(decoders) if demand.alone else [])

    def _is_paired(self, demand: Demand, offer: Offer) -> bool:
        """A pinned backend gets a partner from another group if its own has none."""
        return self._rules.pair_by_group and (
            not demand.pinned
            or any(_partners(each, offer.prefilling or [], True) for each in offer.answering)
        )

    def _has_room(self, backend: Backend) -> bool:
        cap = self._rules.cap_of(backend.role)
        replicas = max(1, len(self._view.replicas))
        return cap is None or self._requests[backend.address] < max(1, cap // replicas)

    def _least_loaded(self, field: list[Backend], leg: Leg) -> Backend:
        scores = [self.load[each.address] / each.weight for each in field]
        lowest = min(scores)
        tied = [each for each, score in zip(field, scores, strict=True) if score == lowest]
        self._turns[leg] += len(tied) > 1
        return tied[self._turns[leg] % len(tied)]


def _field(
    demand: Demand, leg: Leg, pool: list[Backend], shunned: Collection[str]
) -> list[Backend]:
    pinned = demand.pinned.get(leg)
    only = pinned or demand.wanted.get(leg)
    is_shunned = only in (demand.excluded if pinned else demand.failed)
    found = [each for each in pool if each.address == only and not is_shunned]
    return found if found or pinned else [each for each in pool if each.address not in shunned]


def _partners(decoder: Backend, prefillers: list[Backend], by_group: bool) -> list[Backend]:
    return [each for each in prefillers if each.group == decoder.group] if by_group else prefillers


def _charge(backend: Backend, load: int) -> Charge:
    return Charge(backend.address, backend.url, backend.role, load)
