"""Placement without Redis: lua/reserve.lua's rules, on the last view and this replica's load."""

from collections import Counter
from collections.abc import Collection, Mapping

from proxy.backend import ROLES, Backend, Role
from proxy.scheduler.placement import Charge, Charges, Demand, Leg
from proxy.scheduler.view import View


class Fallback:
    def __init__(self, view: View, own_load: Mapping[str, int]) -> None:
        self._view = view
        self._own_load = own_load
        self._turns: Counter[Leg] = Counter()

    def place(self, demand: Demand) -> Charges | None:
        pools = {role: list(self._view.serving(role, demand.model)) for role in ROLES}
        candidates, has_prefiller = _eligible(pools, demand)
        decode = self._charge(candidates, demand, "decode", demand.decode_load)
        if not decode:
            return None
        if has_prefiller and decode.role == "decode":
            prefill = self._charge(pools["prefill"], demand, "prefill", demand.prefill_load)
            assert prefill
            return {"prefill": prefill, "decode": decode}
        decode.load += demand.prefill_load
        return {"decode": decode}

    def _charge(self, pool: list[Backend], demand: Demand, leg: Leg, load: int) -> Charge | None:
        candidates = _without(pool, demand.avoided) or _without(pool, demand.excluded)
        if not candidates:
            return None
        scores = [self._own_load.get(each.address, 0) / each.weight for each in candidates]
        lowest = min(scores)
        tied = [each for each, score in zip(candidates, scores, strict=True) if score == lowest]
        self._turns[leg] += len(tied) > 1
        chosen = tied[self._turns[leg] % len(tied)]
        return Charge(chosen.address, chosen.url, chosen.role, load)


def _eligible(pools: dict[Role, list[Backend]], demand: Demand) -> tuple[list[Backend], bool]:
    decoders, mixed = pools["decode"], pools["mixed"]
    if demand.plan != "split":
        return decoders + mixed if demand.plan == "whole" else decoders, False
    for shunned in (demand.avoided, demand.excluded):
        if _without(pools["prefill"], shunned):
            return decoders + mixed, True
        if _without(mixed, shunned):
            return mixed, False
    return decoders if demand.alone else [], False


def _without(pool: list[Backend], shunned: Collection[str]) -> list[Backend]:
    return [backend for backend in pool if backend.address not in shunned]
