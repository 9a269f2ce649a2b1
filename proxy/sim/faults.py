"""Faults to order from a simulated engine, with POST /sim/faults."""

from collections import deque
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec

MAX_FAULTS = 1000

Kind = Literal[
    "status",
    "cut",
    "end",
    "error",
    "stall",
    "slow",
    "held",
    "empty",
    "evict",
    "abort",
    "untransferable",
    "die",
    "freeze",
    "slow_health",
    "hung_rank",
]
# These strike something other than a request, so the faults behind them need not wait.
_OUT_OF_TURN = ("untransferable", "slow_health", "hung_rank")


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    """docs/simulator.md says what each kind does."""

    kind: Kind
    after: Annotated[int, msgspec.Meta(ge=0)] = 0  # tokens of the answer
    status: Annotated[int, msgspec.Meta(ge=200, le=599)] = 500
    times: Annotated[int, msgspec.Meta(ge=1)] | None = 1  # requests; None is all of them
    seconds: Annotated[float, msgspec.Meta(ge=0)] = 1
    peer: str | None = None  # a prefiller's host:port; None is all of them
    rank: int = 0


class Faults:
    def __init__(self) -> None:
        self._waiting: deque[Fault] = deque(maxlen=MAX_FAULTS)

    def has(self, kind: Kind) -> bool:
        return any(fault.kind == kind for fault in self._waiting)

    def is_hung(self, rank: int) -> bool:
        return any(fault.kind == "hung_rank" and fault.rank == rank for fault in self._waiting)

    def add(self, fault: Fault) -> None:
        self._waiting.append(fault)

    def clear(self) -> None:
        self._waiting.clear()

    def take(self) -> Fault | None:
        """The fault for a request that arrives now."""
        return self._take_first(lambda fault: fault.kind not in _OUT_OF_TURN)

    def take_for_pull(self, peer: str) -> Fault | None:
        return self._take_first(
            lambda fault: fault.kind == "untransferable" and fault.peer in (None, peer)
        )

    def _take_first(self, fits: Callable[[Fault], bool]) -> Fault | None:
        fault = next(filter(fits, self._waiting), None)
        if fault and fault.times == 1:
            self._waiting.remove(fault)
        elif fault and fault.times:
            fault.times -= 1
        return fault
