"""How much load a request puts on its backends."""

from typing import NamedTuple

import msgspec
from msgspec import Raw

from proxy.relay.body import Body, decode_or, is_crowded
from proxy.relay.request import Request
from proxy.settings import Settings

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 1000  # an image or a sound, whatever the length of its base64
OUTPUT_TOKENS = 256
# What stays on a prefiller that has done its work, but still holds the KV.
HOLDING_SHARE = 0.3

_PROMPTS = frozenset(("prompt", "token_ids", "tokens"))
_CONVERSATIONS = ("messages", "input")
_TEXTS = frozenset(
    (*_CONVERSATIONS, "tools", "system", "instructions", "query", "documents", "text_1", "text_2")
)


class Cost(NamedTuple):
    tokens: int
    prefill: int
    decode: int


class _Message(msgspec.Struct):
    content: Raw = Raw(b"null")


class _Part(msgspec.Struct):
    type: str = "text"


def cost_of(request: Request, settings: Settings) -> Cost:
    tokens = len(request.prompt_ids) if request.prompt_ids else estimate_tokens(request.body)
    prefill = settings.prefill_base_cost + settings.prefill_token_cost * tokens
    return Cost(tokens, max(1, round(prefill)), tokens + OUTPUT_TOKENS)


def holding_load(prefill_load: int) -> int:
    return max(1, round(prefill_load * HOLDING_SHARE))


def estimate_tokens(body: Body) -> int:
    fields, media = body.fields, media_parts(body)
    prompts = (prompt for name in _PROMPTS & fields.keys() for prompt in body.prompts(name))
    text_bytes = sum(len(fields[name]) for name in _TEXTS & fields.keys()) - sum(map(len, media))
    return (
        sum(map(_prompt_tokens, prompts))
        + text_bytes // BYTES_PER_TOKEN
        + len(media) * MEDIA_TOKENS
    )


def media_parts(body: Body) -> list[Raw]:
    parts: list[Raw] = []
    for name in _CONVERSATIONS:
        if name not in body.fields or is_crowded(body.fields[name]):
            continue
        messages: list[_Message] = body.get(name, [], list[_Message])
        for message in messages:
            if _is_list(message.content):
                parts += decode_or([], message.content, list[Raw])
    return [part for part in parts if _is_media(decode_or(_Part(), part, _Part).type)]


def _is_list(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[")


def _prompt_tokens(prompt: Raw) -> int:
    is_ids = _is_list(prompt) and b'"' not in memoryview(prompt)[:64].tobytes()
    return bytes(prompt).count(b",") + 1 if is_ids else len(prompt) // BYTES_PER_TOKEN


def _is_media(kind: str) -> bool:
    return any(medium in kind for medium in ("image", "audio", "video", "file", "document"))
