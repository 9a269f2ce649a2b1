"""Hashes of a prompt's prefixes, by which Redis knows it again without seeing any of its text.

They follow what an engine will see, however the client spelt the JSON.
"""

import bisect
import itertools
import os
import re
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec import Raw

from proxy.protocol.body import Body

# Lengths that grow by half: few hashes cover any prompt, and all prompts share them.
_LADDER = [round(512 * 1.5**step) for step in range(64)]
MAX_RUNGS = 6
MAX_TURNS = 2

_BY_THE_MODEL = re.compile(rb'"role":\s*"assistant"')
MAX_MESSAGES_SEARCHED = 64


# About 500,000 tokens. Respelling more would stall other requests, so the rest counts as it came.
MAX_RESPELT_BYTES = 2 * 1024**2

# Under another value of one of these, an engine finds nothing in its cache.
_SALTS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
# In the order in which a template puts them, wherever they stand in the body.
_PREAMBLES = ("tools", "system", "instructions")
_PROMPTS = ("messages", "input", "prompt", "token_ids")
# A coding agent starts each turn with a new such block, and vLLM drops it.
_BILLING_BLOCK = "x-anthropic-billing-header"
_NOTHING = (b"null", b'""', b"[]", b"{}")


class PrefixHashes(NamedTuple):
    hashes: list[str]
    lengths: list[int]  # in bytes, of the prefix that each stands for
    length: int


def hash_prefixes(body: Body) -> PrefixHashes:
    pieces, message_count = pieces_of(body)
    ends = list(itertools.accumulate(map(len, pieces)))
    if not ends:
        return PrefixHashes([], [], 0)

    top = bisect.bisect_left(_LADDER, ends[-1])
    turns = map(ends.__getitem__, _turn_ends(pieces[len(pieces) - message_count :]))
    lengths = sorted({*_LADDER[max(0, top - MAX_RUNGS) : top], *turns})
    return PrefixHashes(_hashes_at(lengths, salt_of(body), pieces), lengths, ends[-1])


def _turn_ends(messages: list[bytes | Raw]) -> list[int]:
    """The messages that ended this prompt and those of the turns before, counted from the end.

    They tell apart conversations whose own part is small beside a shared system prompt.
    """
    found = [-1] if messages else []
    for index in range(-1, -min(len(messages), MAX_MESSAGES_SEARCHED), -1):
        if _is_by_the_model(messages[index]):
            found.append(index - 1)
            if len(found) > MAX_TURNS:
                break
    return found


def _hashes_at(lengths: list[int], salt: bytes, pieces: list[bytes | Raw]) -> list[str]:
    hashes: list[str] = []
    state, hashed, start = xxhash.xxh3_64(salt), 0, 0
    for piece in pieces:
        data, end = memoryview(piece), start + len(piece)
        for length in lengths[len(hashes) : bisect.bisect_right(lengths, end)]:
            state.update(data[hashed - start : length - start])
            hashes.append(state.hexdigest())
            hashed = length
        state.update(data[hashed - start :])
        hashed = start = end
    return hashes


class _Item(msgspec.Struct, omit_defaults=True, gc=False):
    """A message, a part of one, a tool or a call, in any of the APIs.

    It lacks what templates may leave out: `type`, `cache_control`, ids and earlier reasoning.
    """

    role: str | None = None
    name: str | None = None
    content: "str | list[str | _Item] | None" = None
    text: str | None = None
    tool_calls: "list[_Item] | None" = None
    function: "_Item | None" = None
    description: str | None = None
    parameters: Any = None
    input_schema: Any = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    source: Any = None
    image_url: Any = None
    audio_url: Any = None
    video_url: Any = None
    input_audio: Any = None
    file: Any = None

    def __post_init__(self) -> None:
        content = self.content
        self.content = (_as_text(content) if isinstance(content, list) else content) or None
        self.tool_calls = self.tool_calls or None


_decode_any = msgspec.json.Decoder().decode
_decode_items = msgspec.json.Decoder(str | _Item | list[str | _Item]).decode
_encode = msgspec.json.Encoder(order="deterministic").encode


def opening_of(body: Body) -> bytes:
    """A hash of what all turns of a conversation share: all before the model's first answer."""
    pieces, message_count = pieces_of(body)
    state = xxhash.xxh3_64(b"" if any(map(len, pieces)) else os.urandom(8))  # as for a rerank
    for index, piece in enumerate(pieces):
        if index > len(pieces) - message_count and _is_by_the_model(piece):
            break
        state.update(memoryview(piece))
    return state.digest()


def _is_by_the_model(message: bytes | Raw) -> bool:
    data = memoryview(message)
    return bool(_BY_THE_MODEL.search(data[:256]) or _BY_THE_MODEL.search(data[-256:]))


def salt_of(body: Body) -> bytes:
    return b"\n".join([setting_of(body, name) for name in _SALTS])


def setting_of(body: Body, name: str) -> bytes:
    spelling = _encode(body.get(name, None, Any)) if name in body.fields else b""
    return b"" if spelling in _NOTHING else spelling


def pieces_of(body: Body) -> tuple[list[bytes | Raw], int]:
    """The prompt's pieces in order, and how many of them, at the end, are messages."""
    fields, messages = body.fields, body.conversation.messages
    names = _PREAMBLES if messages else _PREAMBLES + _PROMPTS
    named = [(name, fields[name]) for name in names if name in fields]
    pieces: list[bytes | Raw] = []
    budget = MAX_RESPELT_BYTES
    for name, raw in named + [("message", message) for message in messages]:
        if len(raw) <= budget:
            budget -= len(raw)
            pieces.append(_respelt(name, raw))
        else:
            pieces.append(raw)
    return pieces, len(messages)


def _respelt(name: str, raw: Raw) -> bytes | Raw:
    try:
        try:
            value = _decode_items(raw)
        except msgspec.ValidationError:  # token ids, or null
            value = _decode_any(raw)
        else:
            if isinstance(value, list):
                value = _as_text(value)
            elif name == "input":  # short for the first message of a conversation
                value = _Item(role="user", content=value)
        spelling = _encode(value)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return raw
    return b"" if spelling in _NOTHING else spelling


def _as_text(parts: list[str | _Item]) -> str | list[str | _Item]:
    """A text part counts as its text, and so does a list of just one."""
    plain = [part if isinstance(part, str) or part.text is None else part.text for part in parts]
    kept = [
        part for part in plain if not (isinstance(part, str) and part.startswith(_BILLING_BLOCK))
    ]
    return kept[0] if len(kept) == 1 and isinstance(kept[0], str) else kept
