"""What a replica tells a store as it joins: the steps of lua/join.lua, in their order.

They are sent at once, so that no request gets in between. So they are cut into calls here.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from proxy.core.aliases import Json
from proxy.core.placement import Charges
from proxy.store import budget
from proxy.store.view import View


class Step(NamedTuple):
    given: Json
    cost: float


def step(name: str, cost: float = 0, **given: Any) -> Step:
    return Step({"step": name, **given}, cost)


def steps_of_fleet(view: View) -> Iterator[Step]:
    records, forgotten_at = view.memory.records, view.memory.forgotten_at
    saves = 0
    for record in records.values():
        saves += (cost := budget.SAVE + budget.MODEL * record["models"].count(","))
        yield step("restore_record", cost, record=record)
    glances = budget.CANDIDATE * len(records)
    yield step("restore_removals", glances, known=list(records), forgotten_at=forgotten_at)
    for backend in view.declared:
        yield step("declare", budget.SAVE, **msgspec.structs.asdict(backend))
    if reports := view.pod_reports():
        yield step("report_pods", budget.SCRIPT, reports=reports)
        # At worst, all the pods that Redis knows have left, and all that it does not have come.
        yield from _until_done("follow_pods", saves + budget.SAVE * len(view.backends))
    for address, backend in view.backends.items():
        if backend.health == "up":
            cost = budget.SAVE + budget.MODEL * len(backend.models)
            models = msgspec.json.encode(backend.models).decode()
            yield step("vouch", cost, address=address, pod_uid=backend.pod_uid, models=models)


def steps_of_waiters(left_in_redis: int) -> Iterator[Step]:
    """They go before the leases, or a waiter might be granted over its lease."""
    return _until_done("drop_waiters", budget.LEASE * left_in_redis)


def steps_of_leases(
    held: dict[str, Charges], left_in_redis: int = 0, pending: Iterable[str] = ()
) -> Iterator[Step]:
    """The others are dropped last, or a backend would look idle in between."""
    for lease_id, charges in held.items():
        yield step("put_lease", budget.LEASE, id=lease_id, lease=charges)
    yield from _until_done("drop_leases", budget.LEASE * left_in_redis, spared=[*held, *pending])


def calls_of(*steps: Step) -> list[list[Json]]:
    calls: list[list[Json]] = [[]]
    total = 0.0
    for given, cost in steps:
        if calls[-1] and total + cost > budget.SCRIPT:
            calls.append([])
            total = 0
        calls[-1].append(given)
        total += cost
    return calls


def _until_done(name: str, cost: int, **given: Any) -> Iterator[Step]:
    """For a job that may cost this much, of which each call does what it has time for."""
    for _ in range(cost // budget.SCRIPT):
        yield step(name, budget.SCRIPT, **given)
    yield step(name, cost % budget.SCRIPT, is_final=True, **given)
