"""Marks in a prompt, by which the scheduler knows it again without seeing any of its text."""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import xxhash
from msgspec import Raw

from proxy.relay.body import Body, is_crowded

# Lengths that grow by half: few marks cover any prompt, and all prompts share them.
_LADDER = [round(512 * 1.5**step) for step in range(64)]
MAX_RUNGS = 6
MAX_TURNS = 2

# Under another value of one of these, an engine finds nothing in its cache.
_SALTS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
# In the order in which a template puts them, wherever they stand in the body.
_PREAMBLES = ("tools", "system", "instructions")
_PROMPTS = ("messages", "input", "prompt", "token_ids")
_BY_THE_MODEL = re.compile(rb'"role":\s*"assistant"')
MAX_MESSAGES_SEARCHED = 64


class Marks(NamedTuple):
    hashes: list[str]
    lengths: list[int]  # in bytes, of the prefix that each stands for
    length: int


def marks_of(body: Body) -> Marks:
    fields = body.fields
    name = next(filter(fields.__contains__, _PROMPTS), None)
    if name is None:
        return Marks([], [], 0)
    is_conversation = name in ("messages", "input") and not is_crowded(fields[name])
    messages: list[Raw] = body.get(name, [], list[Raw]) if is_conversation else []
    pieces = [fields[each] for each in _PREAMBLES if each in fields] + (messages or [fields[name]])
    ends = list(itertools.accumulate(map(len, pieces)))

    rungs = _LADDER[: bisect.bisect_left(_LADDER, ends[-1])][-MAX_RUNGS:]
    turns = [ends[index] for index in itertools.islice(_turn_ends(messages), MAX_TURNS + 1)]
    lengths = sorted({*rungs, *turns})
    salt = b"\n".join([fields.get(each, b"") for each in _SALTS])
    return Marks(list(_hash_up_to(lengths, salt, pieces)), lengths, ends[-1])


def _turn_ends(messages: list[Raw]) -> Iterator[int]:
    """The messages that ended this prompt and those of the turns before, counted from the end.

    They tell apart conversations whose own part is small beside a shared system prompt.
    """
    if messages:
        yield -1
    for index in range(-1, -min(len(messages), MAX_MESSAGES_SEARCHED), -1):
        message = memoryview(messages[index])
        if _BY_THE_MODEL.search(message[:256]) or _BY_THE_MODEL.search(message[-256:]):
            yield index - 1


def _hash_up_to(lengths: list[int], salt: bytes, pieces: list[Raw]) -> Iterator[str]:
    state, hashed, rest = xxhash.xxh3_64(salt), 0, memoryview(b"")
    unread = iter(pieces)
    for length in lengths:
        while hashed < length:
            rest = rest or memoryview(next(unread))
            part, rest = rest[: length - hashed], rest[length - hashed :]
            state.update(part)
            hashed += len(part)
        yield state.hexdigest()
