"""Elementary functions of float64, good to about 2**-32.

They are series because libm and NumPy's own kernels differ in the last bit from host to host.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from pytest_d4r.devices.cpu.numerics.arrays import at_least, at_most
from pytest_d4r.model import Array

_LN2 = 0.6931471805599453
_SQRT_HALF = 0.7071067811865476
_STEPS = 64  # of the table of powers, from one whole exponent to the next
_TABLE_SIZE = 1 << 15
_ROUNDS_TO_STEPS = 1.5 * 2.0**52 / _STEPS  # its last bit is worth one step

# Taylor coefficients. Those of the odd functions are for the powers of x**2.
_EXP2 = [math.prod([_LN2] * n) / math.factorial(n) for n in range(15)]
_EXPM1 = [1 / math.factorial(n + 1) for n in range(10)]
_ATANH = [2 / _LN2 / (2 * n + 1) for n in range(8)]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, in place."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


def exp2(x: Array) -> Array:
    x = at_most(at_least(x, -200), 200)
    shifted = x + _ROUNDS_TO_STEPS  # its low bits count the steps
    rest = shifted - _ROUNDS_TO_STEPS
    np.subtract(x, rest, out=rest)
    steps = shifted.view(np.int64)
    steps &= _TABLE_SIZE - 1
    result: Array = _series(rest, _EXP2[:4])
    result *= _powers().take(steps, mode="wrap")
    return result


@cache
def _powers() -> Array:
    """2**(n / 64) for every n in the range of `exp2`, with negative ones at the end."""
    steps = (np.arange(_TABLE_SIZE).astype(np.int16) << 1) >> 1  # bit 14 becomes the sign
    powers: Array = np.ldexp(_series((steps % _STEPS) / _STEPS, _EXP2), steps // _STEPS)
    return powers


def log2(x: Array) -> Array:
    mantissa, exponent = np.frexp(x)
    # The series is quickest with a mantissa around 1, so a low one is doubled.
    is_low = mantissa < _SQRT_HALF
    mantissa = mantissa * (1 + is_low)
    exponent = exponent - is_low
    ratio = (mantissa - 1) / (mantissa + 1)
    usual = exponent + ratio * _series(ratio * ratio, _ATANH)
    return np.select([x == 0, x < 0, x == np.inf], [-np.inf, np.nan, np.inf], usual)


def _sine_of_half_turns(turns: Array) -> Array:
    whole = np.rint(turns)
    angle = np.where(whole == 0, turns, turns - whole) * math.pi  # the choice keeps a -0
    sign = 1 - 2 * (whole % 2)
    sine: Array = angle * _series(angle * angle, _SINE) * sign
    return sine


def sin(x: Array) -> Array:
    return _sine_of_half_turns(x / math.pi)


def cos(x: Array) -> Array:
    return _sine_of_half_turns(x / math.pi + 0.5)


def tanh(x: Array) -> Array:
    twice = np.minimum(2 * np.abs(x), 80)
    # e**twice - 1. Near zero, the subtraction would cancel the digits.
    grown = np.where(twice < 0.5, twice * _series(twice, _EXPM1), exp2(twice / _LN2) - 1)
    signed: Array = np.copysign(grown / (grown + 2), x)
    return signed
