"""Least squares on sums, so that replicas can add up their samples without keeping them."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

MIN_SAMPLES = 8
RELATIVE_POWER = 0.6


class Sample(NamedTuple):
    features: Sequence[float]
    seconds: float
    trust: float = 1


def sums_of(samples: Collection[Sample], features: int) -> list[float]:
    """Errors count in part relative to the time, so that both short and long samples have a say."""
    weights = [each.trust / each.seconds**RELATIVE_POWER for each in samples]
    rows = [
        [weight * value for value in (*each.features, each.seconds)]
        for each, weight in zip(samples, weights, strict=True)
    ]
    pairs = itertools.product(range(features + 1), repeat=2)
    return [len(samples), *(sum(row[i] * row[j] for row in rows) for i, j in pairs)]


def fit(sums: Sequence[float], features: int) -> list[float] | None:
    """The simplest curve without a negative term that no other clearly beats.

    So samples that are all alike give a constant, and nothing is made up about other sizes.
    """
    count, products = (
        sums[0],
        [sums[at : at + features + 1] for at in range(1, len(sums), features + 1)],
    )
    *targets, total = products[-1]
    if count < MIN_SAMPLES:
        return None
    best, least_error = None, float("inf")
    for first, end in [(first, end) for end in range(1, features + 1) for first in (0, 1)]:
        used = range(first, end)
        terms = _solve([[*(products[i][j] for j in used), targets[i]] for i in used])
        if terms and min(terms) >= 0:
            error = total - sum(term * targets[i] for i, term in zip(used, terms, strict=True))
            if error < least_error * (1 - 5 / count) - total * 1e-6:
                best, least_error = [0] * first + terms + [0] * (features - end), error
    return best


def _solve(rows: list[list[float]]) -> list[float] | None:
    """Gauss-Jordan elimination. None if one feature only repeats the others."""
    sizes = [row[i] for i, row in enumerate(rows)]
    for i, size in enumerate(sizes):
        if rows[i][i] <= size * 1e-6:
            return None
        pivot = rows[i] = [each / rows[i][i] for each in rows[i]]
        for j, row in enumerate(rows):
            if j != i:
                rows[j] = [ours - row[i] * its for ours, its in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]
