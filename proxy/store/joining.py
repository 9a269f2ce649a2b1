"""Cuts what a replica tells Redis as it joins into calls that each take Redis a short time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from proxy.core.aliases import Json
from proxy.core.backend import Backend
from proxy.core.placement import Charges
from proxy.store.view import Record, View

# In what one backend's record costs Redis, which is about 0.2 ms.
CALL_WORK = 60
MODEL_WORK, GLANCE_WORK, LEASE_WORK = 0.03, 0.05, 0.2
DROPS_AT_ONCE = 300  # as in lua/lib/queue/lease.lua

# A part of the input of lua/join.lua, and its work. Lists and dicts add up within a call.
Part = tuple[str, Any, float]


def parts_of_view(view: View, declared: list[Backend], reports: Iterable[object]) -> Iterator[Part]:
    memory = view.memory
    for address, record in memory.records.items():
        yield "records", {address: record}, _work_of(record)
    known = {"addresses": list(memory.records), "forgotten_at": memory.forgotten_at}
    yield "known", known, GLANCE_WORK * len(memory.records)
    for backend in declared:
        yield "declared", [backend], 1
    if reports := list(reports):
        yield "reports", reports, 2 * GLANCE_WORK * len(memory.records)
        # At worst, all the pods that Redis knows have left, and all that it does not have come.
        saves = sum(map(_work_of, memory.records.values())) + len(view.backends)
        for _ in range(int(saves / CALL_WORK)):
            yield "pods", "some", math.inf
        yield "pods", "all", math.inf
    for address, backend in view.backends.items():
        if backend.health == "up":
            models = msgspec.json.encode(backend.models).decode()
            yield "reached", {address: models}, 1 + MODEL_WORK * len(backend.models)


def _work_of(record: Record) -> float:
    return 1 + MODEL_WORK * record["models"].count(",")


def parts_of_waiters(left_in_redis: int) -> Iterator[Part]:
    for _ in range(left_in_redis // DROPS_AT_ONCE):
        yield "waiters", "some", math.inf
    yield "waiters", "all", 0


def parts_of_leases(held: dict[str, Charges], left_in_redis: int) -> Iterator[Part]:
    for lease_id, charges in held.items():
        yield "leases", {lease_id: charges}, LEASE_WORK
    for _ in range(left_in_redis // DROPS_AT_ONCE):
        yield "drops", list(held), math.inf


def calls_of(*parts: Iterable[Part]) -> Iterator[Json]:
    call: Json = {}
    total = 0.0
    for name, value, work in itertools.chain(*parts):
        if call and total + work > CALL_WORK:
            yield call
            call, total = {}, 0
        total += work
        if name not in call:
            call[name] = value
        elif isinstance(value, dict):
            call[name] |= value
        else:
            call[name] += value
    yield call
