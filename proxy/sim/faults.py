"""Faults to order from a simulated engine, with POST /sim/faults."""

from collections import deque
from typing import Annotated, Literal

import msgspec

MAX_FAULTS = 1000


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    """docs/simulator.md says what each kind does."""

    kind: Literal["status", "cut", "end", "error", "stall", "evict", "abort", "die", "freeze"]
    after: Annotated[int, msgspec.Meta(ge=0)] = 0  # tokens of the answer
    status: Annotated[int, msgspec.Meta(ge=200, le=599)] = 500
    times: Annotated[int, msgspec.Meta(ge=1)] | None = 1  # requests; None is all of them


class Faults:
    def __init__(self) -> None:
        self._waiting: deque[Fault] = deque(maxlen=MAX_FAULTS)

    @property
    def is_frozen(self) -> bool:
        return any(fault.kind == "freeze" for fault in self._waiting)

    def add(self, fault: Fault) -> None:
        self._waiting.append(fault)

    def clear(self) -> None:
        self._waiting.clear()

    def take(self) -> Fault | None:
        if not self._waiting:
            return None
        fault = self._waiting[0]
        if fault.times == 1:
            self._waiting.popleft()
        elif fault.times:
            fault.times -= 1
        return fault
