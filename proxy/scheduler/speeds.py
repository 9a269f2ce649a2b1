"""How fast the engines are, learned from finished legs. docs/internals.md has the method.

Engines of one base model share three curves, and each has a factor by which it is slower. A replica
only collects samples; Redis adds them up, and every replica fits the curves to the same sums.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from proxy.core import tuning
from proxy.core.placement import Charge
from proxy.scheduler.cost import OUTPUT_TOKENS
from proxy.scheduler.curves import Sample, bounded, fit, sums_of
from proxy.scheduler.traffic import LENGTH_CLASSES, Demand, Traffic
from proxy.store.endpoint import RedisUnavailable
from proxy.store.link import Link
from proxy.store.view import View, record_of

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1  # between two reports
MAX_SAMPLES = 50  # of each kind in a report; the newest are as good as any
MAX_BACKENDS = 25  # in a report; the others' samples add up until it is their turn
HIT_SHARE = 0.8  # of a prefix, whose tokens are only estimated
FAILURE_SLOWNESS = 1000  # one such sample makes an engine unfit for about 50 readings


class PrefillCurve(NamedTuple):
    """Seconds. `base` passes for each step of the engine, however many prompts share it."""

    base: float
    per_token: float
    per_square: float

    def work(self, tokens: float, cached_share: float = 0) -> float:
        linear, square = _terms(tokens, cached_share)
        return self.per_token * linear + self.per_square * square


class DecodeCurve(NamedTuple):
    """Seconds for each token."""

    step: float
    per_load: float

    def pace(self, load: float) -> float:
        return self.step + self.per_load * load


class HandoffCurve(NamedTuple):
    """Seconds from the end of a prefill to the first token."""

    base: float
    per_token: float  # that the decoder lacks


# A model of 8B on an H100. They stand in until a model's own are learned, and shape those.
USUAL_PREFILL, USUAL_DECODE = PrefillCurve(7e-3, 20e-6, 0.4e-9), DecodeCurve(7e-3, 45e-9)
USUAL_HANDOFF = HandoffCurve(20e-3, 3e-6)


@dataclasses.dataclass(frozen=True, eq=False)  # hashed by identity, for what is derived from it
class Learned:
    prefill: PrefillCurve | None = None
    decode: DecodeCurve | None = None
    pull: HandoffCurve | None = None
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    lengths: Sequence[float] = ()  # see note_length
    seconds: float = 1  # that those two stand for
    demand: Demand = dataclasses.field(default_factory=Demand)
    age: float = 0  # seconds since the model's first request

    @property
    def demand_seconds(self) -> float:
        return tuning.DEMAND_SECONDS * -math.expm1(-max(1, self.age) / tuning.DEMAND_SECONDS)

    @functools.cached_property
    def handoff(self) -> float:
        return self.traffic.handoff_seconds / (self.traffic.handoffs or 1)

    @property
    def usual_output(self) -> float:
        return (self.traffic.output + OUTPUT_TOKENS) / (self.traffic.answers + 1)

    @property
    def reuse(self) -> float:
        return self.traffic.history_tokens / (self.traffic.own_tokens or 1)

    @property
    def usual_gap(self) -> float:
        """Seconds between two turns of a conversation."""
        return self.traffic.return_seconds / (self.traffic.returns or 1)

    @functools.cached_property
    def token_ratio(self) -> float:
        return self.traffic.counted / self.traffic.estimated if self.traffic.estimated else 1


class _Stored(msgspec.Struct):
    prefill: list[float]
    decode: list[float]
    handoff: list[float]
    traffic: Traffic
    lengths: list[float]
    seconds: float
    demand: Demand
    age: float


class _Ratio(msgspec.Struct):
    count: int = 0
    observed: float = 0
    expected: float = 0


class _OfBackend(msgspec.Struct, omit_defaults=True):
    ratios: dict[str, _Ratio]
    hit_depth: float | None = None  # see Charge.depth
    miss_depth: float | None = None


class _Unreported:
    def __init__(self) -> None:
        self.prefill: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.decode: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.handoff: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.traffic = Traffic()
        self.demand = Demand()
        self.lengths = [0.0] * 2 * LENGTH_CLASSES


class Speeds:
    def __init__(self, link: Link, view: View) -> None:
        self.learned: dict[str, Learned] = {}  # by base model
        self.waiting = Counter[str]()  # likewise: this replica's requests that lack an engine
        self._link = link
        self._view = view
        self._models: defaultdict[str, _Unreported] = defaultdict(_Unreported)
        self._backends: defaultdict[str, _OfBackend] = defaultdict(lambda: _OfBackend({}))
        self._texts: dict[str, str] = {}
        self._nothing = Learned()

    def of(self, model: str) -> Learned:
        return self.learned.get(model, self._nothing)

    def traffic(self, model: str) -> Traffic:
        """For the caller to add to."""
        return self._models[model].traffic

    def demand(self, model: str) -> Demand:
        """Likewise."""
        return self._models[model].demand

    def lengths(self, model: str) -> list[float]:
        """Likewise."""
        return self._models[model].lengths

    def note_count(self, model: str, estimated: int, counted: int) -> None:
        expected, traffic = estimated * self.of(model).token_ratio, self.traffic(model)
        traffic.estimated += estimated
        traffic.counted += expected * bounded(counted / expected)

    def note_cache(self, charge: Charge, tokens: float, cached_share: float) -> None:
        """`cached_share` is what the engine reports."""
        expected = charge.expected_share
        if expected and expected == charge.cached:
            hits = min(cached_share, expected)
            self._add(charge.backend, "hit_rate", hits * tokens, expected * tokens)
        if charge.sent:
            own = self._backends[charge.backend]
            if cached_share >= HIT_SHARE * charge.sent:
                own.hit_depth = max(own.hit_depth or 0, charge.depth)
            else:
                own.miss_depth = min(own.miss_depth or charge.depth, charge.depth)

    def note_prefill(
        self,
        model: str,
        charge: Charge,
        tokens: float,
        cached_share: float,
        seconds: float,
        batch: float = 1,
    ) -> None:
        """What the prompt waited behind counts as more of its own kind, which makes `batch`."""
        learned, (linear, square) = self.of(model), _terms(tokens, cached_share)
        if charge.role != "decode":  # which may be tuned for its own work alone
            sample = Sample((1, batch * linear, batch * square), seconds, 1 / batch)
            self._models[model].prefill.append(sample)
        if curve := learned.prefill:
            expected = curve.base + batch * curve.work(tokens, cached_share) or seconds
            if charge.role == "decode":
                # In seconds and unbounded, so that one long pause of its streams is enough to tell.
                expected += (learned.decode or USUAL_DECODE).pace(charge.beside)
                self._add(charge.backend, "slowness", seconds, expected)
            else:
                ratio = charge.slowness * bounded(seconds / expected / charge.slowness)
                self._add(charge.backend, "slowness", ratio)
            self.traffic(model).prefills += 1

    def note_handoff(self, model: str, pulled_tokens: float, seconds: float) -> None:
        self._models[model].handoff.append(Sample((1, pulled_tokens), seconds))

    def note_decode(self, model: str, charge: Charge, load: int, pace: float, tokens: int) -> None:
        if charge.role != "prefill":
            sample = Sample((1, load), pace, min(1, tokens / OUTPUT_TOKENS))
            self._models[model].decode.append(sample)
        if curve := self.of(model).decode:
            known, ratio = charge.decode_slowness, pace / curve.pace(load)
            self._add(charge.backend, "decode_slowness", known * bounded(ratio / known))

    def note_unfit(self, charge: Charge) -> None:
        """It has failed at the other role's work, with a request that was then answered."""
        figure = "slowness" if charge.role == "decode" else "decode_slowness"
        self._add(charge.backend, figure, FAILURE_SLOWNESS)

    async def run(self) -> None:
        idle = 0.0
        while True:
            await asyncio.sleep(BUSY_SECONDS)
            idle += BUSY_SECONDS
            self.waiting = +self.waiting
            for model, count in self.waiting.items() if self._view.gate.state == "awake" else ():
                self.demand(model).waiting += count * BUSY_SECONDS
            if self._models or self._backends or (self._view.predicts and idle >= IDLE_SECONDS):
                idle = 0
                with contextlib.suppress(RedisUnavailable):
                    await self.report()

    async def report(self) -> None:
        models = {
            model: {
                "prefill": sums_of(each.prefill, len(USUAL_PREFILL), self.of(model).prefill),
                "decode": sums_of(each.decode, len(USUAL_DECODE), self.of(model).decode),
                "handoff": sums_of(each.handoff, len(USUAL_HANDOFF), self.of(model).pull),
                "traffic": each.traffic,
                "lengths": each.lengths,
                "demand": each.demand,
            }
            for model, each in self._models.items()
        }
        due = list(itertools.islice(self._backends, MAX_BACKENDS))
        backends = {address: self._backends.pop(address) for address in due}
        self._models.clear()
        served = {"", *self._view.base_models.values()}
        stored = await self._link.call(
            "report_speeds", models=models, backends=backends, served=served
        )
        texts, known = record_of(stored), self._texts
        self._texts, self.learned = (
            texts,
            {
                model: self.learned[model] if known.get(model) == text else _learned_from(text)
                for model, text in texts.items()
            },
        )

    def _add(self, address: str, figure: str, observed: float, expected: float = 1) -> None:
        ratios = self._backends[address].ratios
        ratio = ratios.get(figure) or ratios.setdefault(figure, _Ratio())
        ratio.count += 1
        ratio.observed += observed
        ratio.expected += expected


def predicted_prefill(curve: PrefillCurve, charge: Charge) -> float:
    return curve.base * charge.slowness + (charge.ahead + (charge.work or 0)) / 1e6


def _terms(tokens: float, cached_share: float) -> tuple[float, float]:
    return tokens * (1 - cached_share), tokens * tokens * (1 - cached_share * cached_share)


def _learned_from(text: str) -> Learned:
    stored = msgspec.json.decode(text, type=_Stored)
    prefill = fit(stored.prefill, USUAL_PREFILL)
    decode = fit(stored.decode, USUAL_DECODE)
    pull = fit(stored.handoff, USUAL_HANDOFF)
    return Learned(
        PrefillCurve(*prefill) if prefill else None,
        DecodeCurve(*decode) if decode else None,
        HandoffCurve(*pull) if pull else None,
        stored.traffic,
        stored.lengths,
        stored.seconds,
        stored.demand,
        stored.age,
    )
