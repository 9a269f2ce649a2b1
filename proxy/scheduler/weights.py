"""Draws backends in proportion to their weights; see lua/lib/scheduling/cost.lua."""

import heapq
import random
from typing import NamedTuple

from proxy.core.backend import Backend
from proxy.core.placement import Leg
from proxy.store.view import View


class Draw(NamedTuple):
    """The fields are those of a request, and name only the legs whose backends differ in weight."""

    heaviest: dict[Leg, float]
    drawn: dict[Leg, str]


class _Rotation:
    """Stride scheduling, which spaces a backend's turns evenly. Replicas start at random places."""

    def __init__(self, backends: list[Backend]) -> None:
        self.heaviest = max(each.weight for each in backends)
        self._due = sorted(
            (random.random() / each.weight, each.address, each.weight) for each in backends
        )

    def next(self) -> str:
        due, address, weight = self._due[0]
        heapq.heapreplace(self._due, (due + 1 / weight, address, weight))
        return address


class Weights:
    def __init__(self, view: View) -> None:
        self._view = view
        self._backends = view.backends
        self._rotations: dict[str | None, dict[Leg, _Rotation]] = {}  # by model

    def draw(self, model: str | None) -> Draw:
        if self._backends is not self._view.backends:
            self._backends, self._rotations = self._view.backends, {}
        if model not in self._rotations:
            self._rotations[model] = self._rotations_for(model)
        draw = Draw({}, {})
        for leg, rotation in self._rotations[model].items():
            draw.heaviest[leg], draw.drawn[leg] = rotation.heaviest, rotation.next()
        return draw

    def _rotations_for(self, model: str | None) -> dict[Leg, _Rotation]:
        serving = self._view.serving
        legs: dict[Leg, list[Backend]] = {
            "prefill": list(serving("prefill", model)),
            "decode": [*serving("decode", model), *serving("mixed", model)],
        }
        return {
            leg: _Rotation(backends)
            for leg, backends in legs.items()
            if len({each.weight for each in backends}) > 1
        }
