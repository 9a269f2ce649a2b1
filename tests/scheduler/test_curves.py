import random

import pytest

from proxy.scheduler.curves import Sample, fit, sums_of


def fitted(sizes, seconds_of):
    noise = random.Random(1)
    samples = [Sample((1, n, n * n), seconds_of(n) * noise.gauss(1, 0.03)) for n in sizes]
    halves = zip(sums_of(samples[::2], 3), sums_of(samples[1::2], 3), strict=True)
    return fit(list(map(sum, halves)), 3)


@pytest.mark.parametrize("speed", [0.1, 1, 10, 1000])
def test_a_curve_is_found_at_any_speed(speed):
    terms = [speed * each for each in (0.01, 2e-5, 1e-9)]
    sizes = [round(50 * 1.1**step) for step in range(80)]
    found = fitted(sizes, lambda n: terms[0] + terms[1] * n + terms[2] * n * n)
    assert found == pytest.approx(terms, rel=0.1)


def test_nothing_is_made_up():
    assert fitted([100] * 7, lambda n: 1) is None
    assert fitted([100] * 30, lambda n: 2) == pytest.approx([2, 0, 0], rel=0.05)
    assert fitted(range(100, 4000, 50), lambda n: 2) == pytest.approx([2, 0, 0], rel=0.05)
