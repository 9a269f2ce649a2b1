"""How fast the engines are, learned from finished legs. docs/latency.md has the method.

Engines of one base model share two curves, and each has a factor by which it is slower. A replica
only collects samples; Redis adds them up, and every replica fits the curves to the same sums.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict, deque
from typing import NamedTuple

import msgspec

from proxy.core.placement import Charge
from proxy.scheduler.cost import OUTPUT_TOKENS
from proxy.scheduler.curves import Sample, bounded, fit, sums_of
from proxy.store.endpoint import RedisUnavailable
from proxy.store.link import Link
from proxy.store.view import View, record_of

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1  # between two reports
MAX_SAMPLES = 50  # of each kind in a report; the newest are as good as any
MAX_BACKENDS = 25  # in a report; the others' samples add up until it is their turn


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


# A model of 8B on an H100. They stand in until a model's own are learned, and shape those.
USUAL_PREFILL, USUAL_DECODE = PrefillCurve(7e-3, 20e-6, 0.4e-9), DecodeCurve(7e-3, 45e-9)


class Traffic(msgspec.Struct, array_like=True):
    """Sums over one model's requests."""

    arrived: float = 0
    judged: float = 0  # those that have ended, and had a target
    in_time: float = 0
    prefills: float = 0
    work: float = 0  # their seconds on a usual engine
    work_squared: float = 0
    error: float = 0  # of their predicted times, relative, and at most 1 each
    answers: float = 0
    decode_work: float = 0  # their load times their tokens
    decode_squared: float = 0  # the same with their load squared
    reserved: float = 0  # their load times the seconds for which a decoder awaited them
    handoffs: float = 0
    handoff_seconds: float = 0  # from the end of a prefill to the first token
    output: float = 0  # tokens of the answers
    estimated: float = 0  # tokens of prompts
    counted: float = 0  # of the same prompts, by their engines


class Learned(NamedTuple):
    prefill: PrefillCurve | None = None
    decode: DecodeCurve | None = None
    traffic: Traffic = Traffic()  # in which older requests fade
    seconds: float = 1  # that it stands for

    @property
    def handoff(self) -> float:
        return self.traffic.handoff_seconds / (self.traffic.handoffs or 1)

    @property
    def usual_output(self) -> float:
        return (self.traffic.output + OUTPUT_TOKENS) / (self.traffic.answers + 1)

    @property
    def token_ratio(self) -> float:
        return self.traffic.counted / self.traffic.estimated if self.traffic.estimated else 1


class _Stored(msgspec.Struct):
    prefill: list[float]
    decode: list[float]
    traffic: Traffic
    seconds: float


class _Ratio(msgspec.Struct):
    count: int = 0
    observed: float = 0
    expected: float = 0


class _Unreported:
    def __init__(self) -> None:
        self.prefill: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.decode: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.traffic = Traffic()


_NOTHING = Learned()


class Speeds:
    def __init__(self, link: Link, view: View) -> None:
        self.learned: dict[str, Learned] = {}  # by base model
        self._link = link
        self._view = view
        self._models: defaultdict[str, _Unreported] = defaultdict(_Unreported)
        self._backends: defaultdict[str, dict[str, _Ratio]] = defaultdict(dict)
        self._texts: dict[str, str] = {}

    def of(self, model: str) -> Learned:
        return self.learned.get(model, _NOTHING)

    def traffic(self, model: str) -> Traffic:
        """For the caller to add to."""
        return self._models[model].traffic

    def note_count(self, model: str, estimated: int, counted: int) -> None:
        expected, traffic = estimated * self.of(model).token_ratio, self.traffic(model)
        traffic.estimated += estimated
        traffic.counted += expected * bounded(counted / expected)

    def note_prefill(
        self,
        model: str,
        charge: Charge,
        tokens: float,
        cached_share: float | None,
        seconds: float,
        batch: float = 1,
    ) -> None:
        """`cached_share` is what the engine reports, if it does.

        What the prompt waited behind counts as more of its own kind, which makes `batch` of them.
        """
        expected = (charge.cached or 0) if charge.likely is None else charge.likely
        if cached_share is None:
            cached_share = expected
        elif expected and expected == charge.cached:
            hits = min(cached_share, expected)
            self._add(charge.backend, "hit_rate", hits * tokens, expected * tokens)
        linear, square = _terms(tokens, cached_share)
        sample = Sample((1, batch * linear, batch * square), seconds, 1 / batch)
        self._models[model].prefill.append(sample)
        if curve := self.of(model).prefill:
            work, traffic = curve.work(tokens, cached_share), self.traffic(model)
            ratio = seconds / (curve.base + batch * work or seconds)
            self._add(
                charge.backend, "slowness", charge.slowness * bounded(ratio / charge.slowness)
            )
            traffic.prefills += 1
            traffic.work += work
            traffic.work_squared += work * work

    def note_decode(self, model: str, charge: Charge, load: int, pace: float, tokens: int) -> None:
        self._models[model].decode.append(Sample((1, load), pace, min(1, tokens / OUTPUT_TOKENS)))
        if curve := self.of(model).decode:
            known, ratio = charge.decode_slowness, pace / curve.pace(load)
            self._add(charge.backend, "decode_slowness", known * bounded(ratio / known))

    async def run(self) -> None:
        idle = 0.0
        while True:
            await asyncio.sleep(BUSY_SECONDS)
            idle += BUSY_SECONDS
            if self._models or self._backends or (self._view.predicts and idle >= IDLE_SECONDS):
                idle = 0
                with contextlib.suppress(RedisUnavailable):
                    await self.report()

    async def report(self) -> None:
        models = {
            model: {
                "prefill": sums_of(each.prefill, len(USUAL_PREFILL), self.of(model).prefill),
                "decode": sums_of(each.decode, len(USUAL_DECODE), self.of(model).decode),
                "traffic": each.traffic,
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
        ratios = self._backends[address]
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
    return Learned(
        PrefillCurve(*prefill) if prefill else None,
        DecodeCurve(*decode) if decode else None,
        stored.traffic,
        stored.seconds,
    )
