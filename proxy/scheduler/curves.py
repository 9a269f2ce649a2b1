"""Least squares on sums, so that replicas can add up their samples without keeping them."""

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from proxy.core import tuning


class Sample(NamedTuple):
    features: Sequence[float]
    seconds: float
    trust: float = 1


def bounded(ratio: float) -> float:
    """Of what was observed to what was expected, so that no one sample can do much."""
    return min(max(ratio, 1 / tuning.OUTLIER_FACTOR), tuning.OUTLIER_FACTOR)


def sums_of(
    samples: Collection[Sample], features: int, known: Sequence[float] | None = None
) -> list[float]:
    """Errors count relative to the time that the `known` curve gives, so all sizes have a say."""
    rows = []
    for terms, seconds, trust in samples:
        expected = _dot(known or (), terms) or seconds
        rows.append([trust * each / expected for each in terms])
        rows[-1].append(trust * bounded(seconds / expected))
    pairs = itertools.product(range(features + 1), repeat=2)
    return [len(samples), *(sum(row[i] * row[j] for row in rows) for i, j in pairs)]


def fit(sums: Sequence[float], usual: Sequence[float]) -> list[float] | None:
    """The curve without a negative term that fits best, drawn towards the shape of `usual`.

    So samples that are all alike set its height, and `usual` says what other sizes take.
    """
    count, size = sums[0], len(usual)
    if count < tuning.MIN_SAMPLES:
        return None
    *rows, targets = [list(sums[at : at + size + 1]) for at in range(1, len(sums), size + 1)]
    height = _dot(usual, targets) / _dot(usual, [_dot(usual, row) for row in rows])
    for i, row in enumerate(rows):
        pull = row[i] * tuning.CURVE_PRIOR_SAMPLES / count or 1
        row[i] += pull
        row[-1] += pull * height * usual[i]
    used = list(range(size))
    while True:
        terms = _solve([[*(rows[i][j] for j in used), rows[i][-1]] for i in used])
        if min(terms) >= 0:
            return [terms[used.index(i)] if i in used else 0 for i in range(size)]
        del used[terms.index(min(terms))]


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return float(sum(map(operator.mul, one, other)))


def _solve(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination."""
    for i in range(len(rows)):
        pivot = rows[i] = [each / rows[i][i] for each in rows[i]]
        for j, row in enumerate(rows):
            if j != i:
                rows[j] = [ours - row[i] * its for ours, its in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]
