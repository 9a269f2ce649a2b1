"""How much load a request puts on its backends."""

from typing import NamedTuple

from msgspec import Raw

from proxy.config.fleet import FleetConfig
from proxy.protocol.body import Body, is_list
from proxy.protocol.request import Request

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 1000  # an image or a sound, whatever the length of its base64
OUTPUT_TOKENS = 256
# What stays on a prefiller that has done its work, but still holds the KV.
HOLDING_SHARE = 0.3

_PROMPTS = frozenset(("prompt", "token_ids", "tokens"))
_TEXTS = frozenset(
    (
        "messages",
        "input",
        "tools",
        "system",
        "instructions",
        "query",
        "documents",
        "text_1",
        "text_2",
    )
)


class Cost(NamedTuple):
    tokens: int
    prefill: int
    decode: int


def cost_of(request: Request, config: FleetConfig) -> Cost:
    tokens = len(request.prompt_ids) if request.prompt_ids else estimate_tokens(request.body)
    prefill = config.prefill_base_cost + config.prefill_token_cost * tokens
    return Cost(tokens, max(1, round(prefill)), tokens + OUTPUT_TOKENS)


def holding_load(prefill_load: int) -> int:
    return max(1, round(prefill_load * HOLDING_SHARE))


def estimate_tokens(body: Body) -> int:
    fields, media = body.fields, body.conversation.media()
    tokens, text_bytes = body.count_media() * MEDIA_TOKENS, -sum(map(len, media))
    for name in _PROMPTS.intersection(fields):
        tokens += sum(map(_prompt_tokens, body.prompts(name)))
    for name in _TEXTS.intersection(fields):
        text_bytes += len(fields[name])
    return tokens + text_bytes // BYTES_PER_TOKEN


def _prompt_tokens(prompt: Raw) -> int:
    is_ids = is_list(prompt) and b'"' not in memoryview(prompt)[:64].tobytes()
    return bytes(prompt).count(b",") + 1 if is_ids else len(prompt) // BYTES_PER_TOKEN
