"""Generated input for the parsers. It is the same in each run, unless FUZZ_EXAMPLES is set."""

import itertools
import json
import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

_WANTED = int(os.environ.get("FUZZ_EXAMPLES", 0))

fuzzed = settings(
    max_examples=_WANTED or 60,
    derandomize=not _WANTED,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # the inputs are small, and shrinking one takes minutes
    suppress_health_check=list(HealthCheck),
)


def made_of(*pieces, most=12):
    """Text or bytes from a format's own pieces, which goes deeper than random characters."""
    return st.lists(st.sampled_from(pieces), max_size=most).map(pieces[0][:0].join)


def json_of(leaves, names):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
        max_leaves=6,
    )


@st.composite
def written(draw, value):
    """A value as any JSON library might write it."""
    style = draw(st.sampled_from([{"separators": (",", ":")}, {}, {"indent": 70}]))
    return json.dumps(value, ensure_ascii=draw(st.booleans()), **style).encode()


@st.composite
def damaged(draw, data, *pieces):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        new = draw(st.sampled_from([b"", b"\xff", b"\0", *pieces]) | st.binary(max_size=2))
        data = data[:start] + new + data[start + draw(st.integers(0, 3)) :]
    return data


@st.composite
def cut_up(draw, data):
    cuts = sorted({0, len(data), *draw(st.lists(st.integers(0, len(data)), max_size=8))})
    return [data[start:end] for start, end in itertools.pairwise(cuts)]
