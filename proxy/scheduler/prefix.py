"""Marks in a prompt, by which the scheduler knows it again without seeing any of its text."""

import bisect
import itertools
import re
from typing import NamedTuple

import xxhash
from msgspec import Raw

from proxy.protocol.body import Body
from proxy.scheduler.prompt import pieces_of, salt_of

# Lengths that grow by half: few marks cover any prompt, and all prompts share them.
_LADDER = [round(512 * 1.5**step) for step in range(64)]
MAX_RUNGS = 6
MAX_TURNS = 2

_BY_THE_MODEL = re.compile(rb'"role":\s*"assistant"')
MAX_MESSAGES_SEARCHED = 64


class Marks(NamedTuple):
    hashes: list[str]
    lengths: list[int]  # in bytes, of the prefix that each stands for
    length: int


def marks_of(body: Body) -> Marks:
    pieces, message_count = pieces_of(body)
    ends = list(itertools.accumulate(map(len, pieces)))
    if not ends:
        return Marks([], [], 0)

    top = bisect.bisect_left(_LADDER, ends[-1])
    turns = map(ends.__getitem__, _turn_ends(pieces[len(pieces) - message_count :]))
    lengths = sorted({*_LADDER[max(0, top - MAX_RUNGS) : top], *turns})
    return Marks(_hashes_at(lengths, salt_of(body), pieces), lengths, ends[-1])


def _turn_ends(messages: list[bytes | Raw]) -> list[int]:
    """The messages that ended this prompt and those of the turns before, counted from the end.

    They tell apart conversations whose own part is small beside a shared system prompt.
    """
    found = [-1] if messages else []
    for index in range(-1, -min(len(messages), MAX_MESSAGES_SEARCHED), -1):
        message = memoryview(messages[index])
        if _BY_THE_MODEL.search(message[:256]) or _BY_THE_MODEL.search(message[-256:]):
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
