"""How much load a request puts on its backends."""

import msgspec

from proxy.config.fleet import FleetConfig
from proxy.protocol.request import Request

OUTPUT_TOKENS = 256
# What stays on a prefiller that has done its work, but still holds the KV.
HOLDING_SHARE = 0.3


class Cost(msgspec.Struct, frozen=True):
    tokens: int
    prefill: int
    decode: int


def cost_of(request: Request, config: FleetConfig) -> Cost:
    ids = request.prompt_ids
    tokens = ids.count(b",") + 1 if ids else request.body.prompt.tokens
    prefill = config.prefill_base_cost + config.prefill_token_cost * tokens
    return Cost(tokens, max(1, round(prefill)), tokens + OUTPUT_TOKENS)


def holding_load(prefill_load: int) -> int:
    return max(1, round(prefill_load * HOLDING_SHARE))
