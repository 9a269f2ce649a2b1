"""Hashes of a prompt's prefixes, by which Redis knows it again without seeing any of its text."""

import bisect
import itertools
from typing import NamedTuple

import xxhash

# Lengths that grow by half: few hashes cover any prompt, and all prompts share them.
_LADDER = [round(512 * 1.5**step) for step in range(64)]
MAX_RUNGS = 6
# The ends of the latest turns tell apart conversations whose own part is small beside a shared
# system prompt.
MAX_TURNS = 3


class Prefixes(NamedTuple):
    digests: list[bytes]
    lengths: list[int]  # in bytes, of the prefix that each stands for
    length: int  # of the whole prompt
    opening: bytes  # a hash of what all turns share: all before the model's first answer

    def salted(self, salt: bytes) -> list[str]:
        seed = xxhash.xxh3_64_intdigest(salt)
        return [xxhash.xxh3_64_hexdigest(digest, seed) for digest in self.digests]


def hash_prefixes(pieces: list[bytes], turn_ends: list[int]) -> Prefixes:
    """`turn_ends` has the index of the last piece of each turn's prompt."""
    ends = list(itertools.accumulate(map(len, pieces)))
    if not (ends and ends[-1]):
        return Prefixes([], [], 0, b"")
    top = bisect.bisect_left(_LADDER, ends[-1])
    turns = map(ends.__getitem__, turn_ends[-MAX_TURNS:])
    lengths = sorted({*_LADDER[max(0, top - MAX_RUNGS) : top], *turns})
    opening = ends[turn_ends[0] if turn_ends else -1]
    digests = _digests_at(sorted({*lengths, opening}), pieces)
    return Prefixes([digests[each] for each in lengths], lengths, ends[-1], digests[opening])


def _digests_at(lengths: list[int], pieces: list[bytes]) -> dict[int, bytes]:
    digests: dict[int, bytes] = {}
    state, hashed, start = xxhash.xxh3_64(), 0, 0
    for piece in pieces:
        data, end = memoryview(piece), start + len(piece)
        for length in lengths[len(digests) : bisect.bisect_right(lengths, end)]:
            state.update(data[hashed - start : length - start])
            digests[length], hashed = state.digest(), length
        state.update(data[hashed - start :])
        hashed = start = end
    return digests
