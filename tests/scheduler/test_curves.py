import random

import pytest

from proxy.scheduler.curves import Sample, fit, sums_of
from proxy.scheduler.speeds import USUAL_PREFILL, PrefillCurve


def fitted(sizes, seconds_of):
    noise = random.Random(1)
    samples = [Sample((1, n, n * n), seconds_of(n) * noise.gauss(1, 0.03)) for n in sizes]
    halves = zip(sums_of(samples[::2], 3), sums_of(samples[1::2], 3), strict=True)
    return fit(list(map(sum, halves)), USUAL_PREFILL)


@pytest.mark.parametrize("speed", [0.1, 1, 10, 1000])
def test_a_curve_is_found_at_any_speed(speed):
    terms = [speed * each for each in (0.01, 2e-5, 1e-9)]
    sizes = [round(50 * 1.1**step) for step in range(80)]
    found = fitted(sizes, lambda n: terms[0] + terms[1] * n + terms[2] * n * n)
    assert found == pytest.approx(terms, rel=0.1)


def test_a_few_samples_give_no_curve():
    assert fitted([100] * 7, lambda n: 1) is None


def test_samples_of_one_size_set_the_height_of_the_usual_shape():
    found = PrefillCurve(*fitted([8000] * 30, lambda n: 2))
    assert found.base + found.work(8000) == pytest.approx(2, rel=0.05)
    assert [each / found.base for each in found] == pytest.approx(
        [each / USUAL_PREFILL.base for each in USUAL_PREFILL], rel=0.05
    )


def test_a_time_that_does_not_grow_is_found_against_the_usual_shape():
    found = PrefillCurve(*fitted(range(100, 4000, 50), lambda n: 2))
    assert found.base == pytest.approx(2, rel=0.05)
    assert found.work(4000) < 0.15


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_one_wild_sample_hardly_moves_a_known_curve(factor):
    def sample(n, factor=1):
        return Sample((1, n, n * n), factor * (USUAL_PREFILL.base + USUAL_PREFILL.work(n)))

    samples = [*map(sample, range(100, 5000, 100)), sample(2000, factor)]
    found = PrefillCurve(*fit(sums_of(samples, 3, USUAL_PREFILL), USUAL_PREFILL))
    assert found.work(2000) == pytest.approx(USUAL_PREFILL.work(2000), rel=0.1)
