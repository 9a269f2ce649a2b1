"""What a request asks the scheduler for, and what it is given."""

from typing import Literal

import msgspec

from proxy.core.backend import Role

Leg = Literal["prefill", "decode"]
# split: a prefiller and a decoder, or one mixed backend
# whole: one decoder or mixed backend, which prefills by itself
# mixed: one mixed backend, where decoders must not prefill
# decode: one decoder, for a prefill that is done
Plan = Literal["split", "whole", "mixed", "decode"]


class SchedulingRequest(msgspec.Struct, kw_only=True, omit_defaults=True):
    """In Lua, a field that has its default is nil. Replicas of every release read this JSON."""

    plan: Plan
    tokens: int
    prefill_load: int
    decode_load: int
    alone: bool  # whether a decoder may serve a split request when no prefiller is left
    model: str | None = None
    group: str | None = None  # of the prefiller, for the plan "decode"
    excluded: list[str] = []  # must not be chosen
    failed: list[str] = []  # those, and what is reason enough for a session to move
    avoided: list[str] = []  # all those, and what to choose only when no other is left
    unpaired: dict[str, list[str]] = {}  # decoder -> prefillers to avoid together with it
    pinned: dict[Leg, str] = {}  # these or none
    wanted: dict[Leg, str] = {}  # these, while they serve
    heaviest: dict[Leg, float] = {}  # weight among the candidates, where their weights differ
    drawn: dict[Leg, str] = {}  # there, the backend whose turn it is by weight

    session: str | None = None  # a hash, as are the next two
    follows: str | None = None  # the request id of the reply before, if its client chose it
    reply: str | None = None  # the request id of this one, likewise

    prefix_hashes: list[str] = msgspec.field(default_factory=list, name="marks")
    lengths: list[int] = []  # of those prefixes
    length: int = 0  # of the whole prompt

    priority: int = 0
    is_resumed: bool = False  # it has been admitted before, so it goes first
    arrived: str | None = None  # when Redis first queued it


class Step(msgspec.Struct, tag_field="step", tag=str.lower, omit_defaults=True):
    """The input of the file of the same name in lua/requests/."""

    id: str


class Reserve(Step):
    request: SchedulingRequest


class Reduce(Step):
    leg: Leg
    load: int


class Release(Step):
    will_return: bool = False


class Charge(msgspec.Struct, omit_defaults=True):
    backend: str
    url: str
    role: Role
    load: int
    is_holding: bool = False  # a prefill that is done
    cached: float | None = None  # the share of the prompt that the backend is thought to have


Charges = dict[Leg, Charge]


class QueueFull(Exception):
    pass
