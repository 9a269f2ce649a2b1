"""What a request asks the scheduler for, and what it is given."""

from typing import Literal

import msgspec

from proxy.backend import Role

Leg = Literal["prefill", "decode"]
Plan = Literal["split", "whole", "decode"]


class Demand(msgspec.Struct, kw_only=True):
    """The input of lua/reserve.lua, which explains each field."""

    plan: Plan
    prefill_load: int
    decode_load: int
    model: str | None = None
    avoided: list[str] = []
    excluded: list[str] = []
    alone: bool = True


class Charge(msgspec.Struct):
    backend: str
    url: str
    role: Role
    load: int


Charges = dict[Leg, Charge]
