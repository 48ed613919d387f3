"""Correctly rounded sums, products, quotients and roots, from error-free transformations."""

import math
from fractions import Fraction

import numpy as np

from pytest_d4r.model import Array

Inexact = tuple[Array, Array]  # the nearest float64, and a number with the sign of what it lacks


def two_sum(a: Array, b: Array) -> Inexact:
    total = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    if np.isfinite(error).all():
        return total, error
    # Knuth's steps can overflow where the sum does not. These cannot, but they need a choice.
    return total, np.where(np.abs(a) >= np.abs(b), b - from_b, a - (total - b))


def two_product(a: Array, b: Array) -> Inexact:
    """Dekker's product. It holds while no partial product overflows or underflows."""
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    product = a * b
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product, error


def _split(x: Array) -> tuple[Array, Array]:
    """Veltkamp's halves, which have so few digits that their products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def to_odd(nearest: Array, error: Array) -> Array:
    """An odd last bit stands for what was lost, so a second rounding gives the right answer."""
    inexact = (np.abs(error) > 0) & np.isfinite(nearest)
    overshot = inexact & ((error < 0) != (nearest < 0))
    # One less in the bits is one step toward zero, so this cuts the true value and marks it.
    odd: Array = (nearest.view(np.uint64) - overshot) | inexact
    return odd.view(np.float64)


def directed(value: Inexact, mode: str) -> Array:
    """Rounded as `rz`, `rp` or `rm` does, which is at most one step from the nearest."""
    nearest, error = value
    if mode == "rp":
        return np.where(error > 0, np.nextafter(nearest, np.inf), nearest)
    if mode == "rm":
        return np.where(error < 0, np.nextafter(nearest, -np.inf), nearest)
    overshot = np.where(nearest > 0, error < 0, error > 0)
    return np.where(overshot, np.nextafter(nearest, 0), nearest)


def fma32(a: Array, b: Array, c: Array) -> Array:
    """To nearest. Rounding twice goes wrong only at a tie, or among the denormals."""
    total = a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)
    result: Array = total.astype(np.float32)
    bits = result.view(np.uint32)
    # An f32 lacks the last 29 bits of a float64. At a tie they are a one and then zeros.
    at_tie = (total.view(np.uint64).astype(np.uint32) << 3) == (1 << 31)
    # Doubling drops the sign, and taking one away wraps a zero to the top.
    is_tiny = (bits + bits - 1) < (1 << 24)
    doubtful = np.flatnonzero(at_tie | is_tiny)
    if doubtful.size:
        a, b, c = (each.take(doubtful, mode="clip").astype(np.float64) for each in (a, b, c))
        nearest, error = two_sum(a * b, c)
        if error.any():
            result[doubtful] = to_odd(nearest, error)
    return result


def fma64(a: Array, b: Array, c: Array) -> Inexact:
    """Boldo and Melquiond's emulation, and fractions where its products leave the range."""
    a, b, c = np.broadcast_arrays(a, b, c)
    high, low = two_product(a, b)
    total, rest = two_sum(c, high)
    tail = to_odd(*two_sum(rest, low))
    nearest, error = two_sum(total, tail)
    nearest = np.where(tail == 0, total, nearest)  # keeps the sign of a zero
    finite_product = np.isfinite(a) & np.isfinite(b)
    is_finite = finite_product & np.isfinite(c)
    if not is_finite.all():
        nearest = np.where(is_finite, nearest, np.where(finite_product, c, high + c))
        error[~is_finite] = 0
    underflows = (np.abs(high) < 2.0**-900) & (a != 0) & (b != 0)
    for at in np.flatnonzero(is_finite & (underflows | ~np.isfinite(error))):
        nearest[at], error[at] = _fma_in_fractions(float(a[at]), float(b[at]), float(c[at]))
    return nearest, error


def _fma_in_fractions(a: float, b: float, c: float) -> tuple[float, int]:
    if not (a and b):
        return a * b + c, 0
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        nearest = float(exact)
    except OverflowError:
        return (math.inf, -1) if exact > 0 else (-math.inf, 1)
    return nearest, (exact > nearest) - (exact < nearest)


def add64(a: Array, b: Array) -> Inexact:
    total, error = two_sum(a, b)
    return total, np.where(np.isfinite(a) & np.isfinite(b), error, 0)


def divide64(a: Array, b: Array) -> Inexact:
    quotient = a / b
    # The remainder is taken between mantissas, where no product can leave the range.
    top, top_exponent = np.frexp(a)
    bottom, bottom_exponent = np.frexp(b)
    high, low = two_product(np.ldexp(quotient, bottom_exponent - top_exponent), bottom)
    error = np.where(np.isinf(quotient), -quotient, ((top - high) - low) * bottom)
    return quotient, np.where(np.isfinite(a) & np.isfinite(b) & (b != 0), error, 0)


def sqrt64(a: Array) -> Inexact:
    root = np.sqrt(a)
    scaled, exponent = np.frexp(root)
    high, low = two_product(scaled, scaled)
    return root, (np.ldexp(a, -2 * exponent) - high) - low


def from_integer(values: Array) -> Inexact:
    if values.itemsize < 8:
        return values.astype(np.float64), np.zeros(1)
    # Each half is exact in a float64.
    high = (values >> 32).astype(np.float64) * 2.0**32
    low = (values & 0xFFFFFFFF).astype(np.float64)
    return two_sum(high, low)
