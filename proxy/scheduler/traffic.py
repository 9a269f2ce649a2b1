"""What is added up over a model's requests. Older ones fade; see lua/report_speeds.lua."""

import math
from collections.abc import Sequence
from typing import Self, get_args

import msgspec

from proxy.core.placement import Charge, Reason

# Prompts are counted in classes of length, each a quarter longer than the one before.
_SHORTEST, _GROWTH, LENGTH_CLASSES = 256, 1.25, 36
_REASONS = {each: f"for_{each.replace('-', '_')}" for each in get_args(Reason)}


class CacheUse(msgspec.Struct):
    """A prompt's tokens: those that its engine had, and those that it lacked, by cause."""

    cached: int = 0
    new: int = 0  # no engine had been sent them
    evicted: int = 0  # none had them any more
    elsewhere: int = 0  # another engine had them

    @classmethod
    def of(cls, charge: Charge, tokens: float, cached_share: float) -> Self:
        is_elsewhere = charge.held > charge.expected_share
        held = max(cached_share, charge.held if is_elsewhere else 0)
        known = max(held, charge.known)
        shares = cached_share, 1 - known, known - held, held - cached_share
        return cls(*[round(each * tokens) for each in shares])

    def add(self, other: "CacheUse") -> None:
        self.cached += other.cached
        self.new += other.new
        self.evicted += other.evicted
        self.elsewhere += other.elsewhere


class Traffic(msgspec.Struct, array_like=True):
    arrived: float = 0
    judged: float = 0  # those that have ended, and had a target
    in_time: float = 0
    prefills: float = 0
    error: float = 0  # of their predicted times, relative, and at most 1 each
    answers: float = 0
    handoffs: float = 0
    handoff_seconds: float = 0  # from the end of a prefill to the first token
    output: float = 0  # tokens of the answers
    estimated: float = 0  # tokens of prompts
    counted: float = 0  # of the same prompts, by their engines

    placed: float = 0
    on_decoder: float = 0  # of those, whole
    on_prefiller: float = 0
    for_history: float = 0  # and so on for each Reason
    for_prefillers_busy: float = 0
    for_decoders_busy: float = 0
    for_saves_cache: float = 0
    own_tokens: float = 0  # of their prompts, beyond what every engine has
    history_tokens: float = 0  # of those, sent before
    returns: float = 0  # of a history
    return_seconds: float = 0  # for which those had not been used

    cached: float = 0  # and the other fields of CacheUse
    new: float = 0
    evicted: float = 0
    elsewhere: float = 0

    @property
    def reasons(self) -> dict[str, float]:
        return {reason: getattr(self, name) for reason, name in _REASONS.items()}

    def add_route(self, prefilling: Charge) -> None:
        self.placed += 1
        self.on_decoder += prefilling.role == "decode"
        if reason := prefilling.whole:
            self.on_prefiller += prefilling.role == "prefill"
            setattr(self, _REASONS[reason], getattr(self, _REASONS[reason]) + 1)

    def add_cache_use(self, use: CacheUse) -> None:
        self.cached += use.cached
        self.new += use.new
        self.evicted += use.evicted
        self.elsewhere += use.elsewhere


class Demand(msgspec.Struct, array_like=True):
    """What sizes the fleet. It fades sooner than Traffic, so that the advice follows the load."""

    arrived: float = 0
    waiting: float = 0  # seconds, of all requests that waited for an engine
    placed: float = 0
    work: float = 0  # the seconds of their prefills on a usual engine
    work_squared: float = 0
    kept: float = 0  # the tokens of their histories times the seconds for which those were idle
    answers: float = 0
    held: float = 0  # seconds for which those had a decoder
    decode_work: float = 0  # their load times their tokens
    decode_squared: float = 0  # the same with their load squared
    reserved: float = 0  # their load times the seconds for which a decoder awaited them


def note_length(lengths: list[float], tokens: float, is_in_time: bool) -> None:
    """`lengths` has the requests that were judged, and those in time, for each class."""
    number = min(int(math.log(max(1, tokens / _SHORTEST), _GROWTH)), LENGTH_CLASSES - 1)
    lengths[2 * number] += 1
    lengths[2 * number + 1] += is_in_time


def longest_tenth(lengths: Sequence[float]) -> tuple[float, float]:
    """Those in time among the tenth with the longest prompts, and how many that tenth is."""
    tenth = left = sum(lengths[::2]) / 10
    in_time = 0.0
    for judged, its_in_time in zip(lengths[-2::-2], lengths[::-2], strict=True):
        if taken := min(left, judged):
            in_time, left = in_time + its_in_time * taken / judged, left - taken
    return in_time, tenth
