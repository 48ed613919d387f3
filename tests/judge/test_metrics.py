import math

import numpy as np
import pytest

from pytest_d4r.judge.metrics import measure
from pytest_d4r.model import ELEMENTS, Tolerance


def measured(name, expected, actual, **options):
    element = ELEMENTS[name]
    return measure(
        element,
        *(np.array(each, element.dtype).view(element.bits) for each in (expected, actual)),
        **options,
    )


def test_errors_are_those_worked_out_on_paper():
    metrics = measured("f16", [1, 2, 4, 0.5], [1, 2 + 2**-9, 4, 0.25])
    errors = metrics.errors
    assert (errors.differing, errors.max_abs, errors.max_ulp, metrics.first, metrics.worst) == (
        2,
        0.25,
        1024,
        1,
        3,
    )
    assert errors.psnr == pytest.approx(10 * math.log10(16 / ((2**-18 + 2**-4) / 4)))


def test_zeros_and_nans_differ_by_their_bits():
    assert measured("f32", [0.0], [-0.0]).errors.differing == 1
    assert measured("f32", [math.nan], [math.nan]) is None
    errors = measured("f32", [1, math.inf], [math.nan, 1]).errors
    assert (errors.nonfinite, errors.infinite, errors.nan) == (2, 2, 1)


def test_steps_cross_zero_and_reach_the_ends_of_64_bits():
    assert measured("e4m3", [2**-9], [-(2**-9)]).errors.max_ulp == 2
    assert measured("s64", [-(2**63)], [2**63 - 1]).errors.max_ulp == 2**64 - 1


@pytest.mark.parametrize(
    ("tolerance", "beyond"),
    [(Tolerance(), 3), (Tolerance(abs=0.5), 2), (Tolerance(rel=0.02), 2), (Tolerance(abs=9), 1)],
)
def test_no_tolerance_lets_a_nan_through(tolerance, beyond):
    assert (
        measured(
            "f32", [1, 100, 1], [1.5, 101, math.nan], tolerance=tolerance
        ).errors.beyond_tolerance
        == beyond
    )


@pytest.mark.parametrize("name", ["e4m3", "f16", "f32"])
def test_a_large_arena_is_measured_only_where_it_changed(name):
    element, chance = ELEMENTS[name], np.random.default_rng(1)
    before = np.zeros(3_000_001, element.dtype)
    expected, actual = before.copy(), before.copy()
    expected[1_000_000:2_500_000], actual[1_000_000:2_500_000] = chance.uniform(
        1, 2, (2, 1_500_000)
    )
    actual[-1] = 8
    metrics = measure(element, *(each.view(element.bits) for each in (expected, actual, before)))
    squared = ((expected.astype(float) - actual.astype(float)) ** 2).sum()
    assert (metrics.errors.measured, metrics.errors.differing) == (
        1_500_001,
        (expected != actual).sum(),
    )
    assert (metrics.errors.squared, metrics.worst, metrics.last) == (
        pytest.approx(squared),
        3_000_000,
        3_000_000,
    )
