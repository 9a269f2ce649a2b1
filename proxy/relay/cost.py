"""How much load a request puts on its backends."""

from typing import NamedTuple

import msgspec
from msgspec import Raw

from proxy.relay.body import Body, decode_or
from proxy.settings import Settings

BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 1000  # an image or a sound, whatever the length of its base64
OUTPUT_TOKENS = 256
# What stays on a prefiller that has done its work, but still holds the KV.
HOLDING_SHARE = 0.3


class Cost(NamedTuple):
    prefill: int
    decode: int

    @property
    def holding(self) -> int:
        return max(1, round(self.prefill * HOLDING_SHARE))


class _Message(msgspec.Struct):
    content: Raw = Raw(b"null")


class _Part(msgspec.Struct):
    type: str = "text"


def cost_of(body: Body, settings: Settings) -> Cost:
    tokens = estimate_tokens(body)
    prefill = settings.prefill_base_cost + settings.prefill_token_cost * tokens
    return Cost(max(1, round(prefill)), tokens + OUTPUT_TOKENS)


def estimate_tokens(body: Body) -> int:
    tokens = sum(map(_prompt_tokens, body.prompts()))
    messages = body.fields.get("messages", Raw())
    media = _media_parts(messages) if messages else []
    text_bytes = len(messages) + len(body.fields.get("tools", b"")) - sum(map(len, media))
    return tokens + text_bytes // BYTES_PER_TOKEN + len(media) * MEDIA_TOKENS


def _is_list(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[")


def _prompt_tokens(prompt: Raw) -> int:
    return bytes(prompt).count(b",") + 1 if _is_list(prompt) else len(prompt) // BYTES_PER_TOKEN


def _media_parts(raw_messages: Raw) -> list[Raw]:
    messages: list[_Message] = decode_or([], raw_messages, list[_Message])
    parts: list[Raw] = []
    for message in messages:
        if _is_list(message.content):
            parts += decode_or([], message.content, list[Raw])
    return [part for part in parts if _is_media(decode_or(_Part(), part, _Part).type)]


def _is_media(kind: str) -> bool:
    return any(medium in kind for medium in ("image", "audio", "video", "file"))
