"""Which of two values is nearer to an expected one, element by element and without rounding."""

from enum import IntEnum

import numpy as np

from pytest_d4r.model import Array, Element, Tolerance


class Grade(IntEnum):
    """The kinds of error, from least to most. Only two `FINITE` ones differ by an amount."""

    NONE = 0  # the same bits, or inside a declared tolerance
    LEAST = 1  # a zero's sign, or a NaN's sign or payload
    FINITE = 2
    INFINITE = 3  # any other mismatch with a NaN or an infinity, or a texel that was not written


def distances(element: Element, expected: Array, actual: Array) -> Array:
    """As float64. Integers go by their steps, which are exact where their values are not."""
    if not element.is_float:
        scaled: Array = element.steps(expected, actual) / element.scale
        return scaled
    with np.errstate(all="ignore"):
        distance: Array = np.abs(element.values(actual) - element.values(expected))
    return distance


def grades(element: Element, expected: Array, actual: Array, tolerance: Tolerance | None) -> Array:
    want = element.values(expected)
    got = element.values(actual)
    steps = element.steps(expected, actual)
    are_finite = np.isfinite(want) & np.isfinite(got)
    are_nan = np.isnan(want) & np.isnan(got)
    graded = np.full(expected.shape, Grade.INFINITE, np.int8)
    graded[are_finite] = Grade.FINITE
    graded[are_nan | (steps == 0)] = Grade.LEAST  # the two zeros are no step apart
    if tolerance:
        # A tolerance that allows no error at all still tells the two zeros apart.
        if tolerance.abs or tolerance.rel or tolerance.ulp:
            with np.errstate(all="ignore"):
                close = tolerance.covers(distances(element, expected, actual), np.abs(want), steps)
            graded[are_finite & close] = Grade.NONE
        if tolerance.any_nan:
            graded[are_nan] = Grade.NONE
    graded[expected == actual] = Grade.NONE
    return graded


def finite_order(element: Element, expected: Array, old: Array, new: Array) -> Array:
    """1 where `new` is further from `expected` than `old`, -1 where it is nearer, and else 0."""
    by_steps = _order(element.steps(expected, old), element.steps(expected, new))
    if not element.is_float:
        return by_steps
    # On one side of the expected value, more steps mean a larger distance. Across it they do not,
    # as floats lie closer together toward zero.
    want = element.values(expected)
    was = element.values(old)
    now = element.values(new)
    old_distance, old_rest = _exact_distance(want, was)
    new_distance, new_rest = _exact_distance(want, now)
    by_distance = _order(old_distance, new_distance)
    by_distance = np.where(by_distance == 0, _order(old_rest, new_rest), by_distance)
    return np.where((was > want) == (now > want), by_steps, by_distance)


def _order(old: Array, new: Array) -> Array:
    order: Array = (new > old).astype(np.int8) - (new < old)
    return order


def _exact_distance(first: Array, second: Array) -> tuple[Array, Array]:
    """The rounded distance, and what rounding took from it (Dekker's two-sum)."""
    high = np.maximum(first, second)
    low = np.minimum(first, second)
    with np.errstate(all="ignore"):
        rounded = high - low
        # The subtraction in brackets is exact when it takes away the larger magnitude.
        rest = np.where(np.abs(high) > np.abs(low), -low - (rounded - high), high - (rounded + low))
    return rounded, rest
