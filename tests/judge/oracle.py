"""The gate's rule once more, one element at a time and in exact arithmetic.

It imports nothing of the product and no NumPy, so that the two cannot share a mistake.
"""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import NamedTuple

NAN = "nan"
INFINITIES = ("inf", "-inf")


@dataclass(frozen=True)
class Integer:
    width: int
    is_signed: bool = False
    one: int = 1  # the integer that stands for 1.0

    def position(self, bits):
        if self.is_signed and bits >= 2 ** (self.width - 1):
            return bits - 2**self.width
        return bits

    def value(self, bits):
        return Fraction(self.position(bits), self.one)


@dataclass(frozen=True)
class Float:
    exponent_bits: int
    fraction_bits: int
    has_infinities: bool = True  # without them, only the very last pattern is a NaN
    one = 1

    @property
    def width(self):
        return 1 + self.exponent_bits + self.fraction_bits

    def position(self, bits):
        """Its place in the row of all values. The two zeros share one."""
        is_negative, magnitude = divmod(bits, 2 ** (self.width - 1))
        return -magnitude if is_negative else magnitude

    def value(self, bits):
        is_negative, magnitude = divmod(bits, 2 ** (self.width - 1))
        exponent, fraction = divmod(magnitude, 2**self.fraction_bits)
        if exponent == 2**self.exponent_bits - 1:
            if self.has_infinities:
                return NAN if fraction else INFINITIES[is_negative]
            if fraction == 2**self.fraction_bits - 1:
                return NAN
        bias = 2 ** (self.exponent_bits - 1) - 1
        significand = Fraction(fraction, 2**self.fraction_bits) + (1 if exponent else 0)
        size = significand * Fraction(2) ** (max(exponent, 1) - bias)
        return -size if is_negative else size


TYPES = {
    **{f"u{width}": Integer(width) for width in (8, 16, 32, 64)},
    **{f"s{width}": Integer(width, is_signed=True) for width in (8, 16, 32, 64)},
    "f16": Float(5, 10),
    "f32": Float(8, 23),
    "f64": Float(11, 52),
    "bf16": Float(8, 7),
    "e4m3": Float(4, 3, has_infinities=False),
    "e5m2": Float(5, 2),
    "unorm8": Integer(8, one=255),
    "unorm10": Integer(16, one=1023),
    "unorm16": Integer(16, one=65535),
    "snorm8": Integer(8, is_signed=True, one=127),
    "snorm16": Integer(16, is_signed=True, one=32767),
}


class Allowance(NamedTuple):
    """A declared tolerance."""

    abs: float = 0
    rel: float = 0
    ulp: int = 0
    any_nan: bool = False


# An error is a pair, so that these sort around every distance.
ZERO = (0, 0)
LEAST = (1, 0)
INFINITE = (3, 0)
UNWRITTEN = None  # in place of an element's bits


@cache
def value(type_name, bits):
    return TYPES[type_name].value(bits)


def is_finite(number):
    return isinstance(number, Fraction)


def steps(type_name, first, second):
    kind = TYPES[type_name]
    return abs(kind.position(first) - kind.position(second))


def _reach(allowance, want):
    return Fraction(allowance.abs) + Fraction(allowance.rel) * abs(want)


def is_on_the_line(type_name, expected, actual, allowance):
    """Whether it misses a tolerance's very edge by no more than a double's rounding."""
    if not allowance or actual is UNWRITTEN:
        return False
    want = value(type_name, expected)
    got = value(type_name, actual)
    if not (is_finite(want) and is_finite(got)):
        return False
    reach = _reach(allowance, want)
    return 0 < abs(abs(got - want) - reach) <= max(reach / 2**50, Fraction(1, 2**1074))


@cache
def error(type_name, expected, actual, allowance=None):
    if actual is UNWRITTEN:
        return INFINITE
    if actual == expected:
        return ZERO
    want = value(type_name, expected)
    got = value(type_name, actual)
    if want is NAN and got is NAN:
        return ZERO if allowance and allowance.any_nan else LEAST
    if not (is_finite(want) and is_finite(got)):
        return INFINITE
    distance = abs(got - want)
    # A tolerance that only names `any_nan` says nothing of numbers, and so of a zero's sign.
    if allowance and (allowance.abs or allowance.rel or allowance.ulp):
        if distance <= _reach(allowance, want):
            return ZERO
        if steps(type_name, expected, actual) <= allowance.ulp:
            return ZERO
    return (2, distance) if distance else LEAST


def move(type_name, expected, old, new, allowance=None):
    """Whether one element's error "rose", "fell" or stayed "level" from `old` to `new`."""
    was = error(type_name, expected, old, allowance)
    now = error(type_name, expected, new, allowance)
    # Where the capture holds a zero, the GPU may have written nothing either.
    if old is UNWRITTEN and new is not UNWRITTEN and expected == 0 and now != ZERO:
        return "rose"
    if now == was:
        return "level"
    return "rose" if now > was else "fell"


def moves(type_name, triples, allowance=None):
    """Counts the changed elements of one output, which are (expected, old, new), by their move.

    With no type, the bytes that changed are "unranked" unless the whole output is now right.
    """
    triples = Counter(triples)
    is_right = all(new == expected for expected, _, new in triples)
    counts = Counter()
    for (expected, old, new), times in triples.items():
        if old == new:
            continue
        if type_name:
            counts[move(type_name, expected, old, new, allowance)] += times
        else:
            counts["fell" if is_right else "unranked"] += times
    return counts


def direction(counts):
    if counts["unranked"]:
        return "further"
    if counts["rose"]:
        return "mixed" if counts["fell"] else "further"
    return "closer" if counts["fell"] else "same"


def band(size):
    """The largest power of two that is no larger. A double rounds 64-bit integers, and so do we."""
    size = Fraction(float(size))
    if not size:
        return 0
    power = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    return power if power <= size else power / 2


def finite_errors(type_name, pairs):
    """The (band, error) of each pair of numbers that are apart."""
    numbers = ((value(type_name, expected), value(type_name, got)) for expected, got in pairs)
    return {
        (band(abs(want)), abs(got - want))
        for want, got in numbers
        if is_finite(want) and is_finite(got) and want != got
    }


def is_like(new, blessed, room):
    """Whether a blessed error, times `room`, excuses a new one. Both are (band, error)."""
    (new_band, new_error), (old_band, old_error) = new, blessed
    if new_error > old_error * room:
        return False
    is_rounding = new_error * 128 <= new_band
    return new_band == old_band or (
        is_rounding and new_error * old_band <= old_error * room * new_band
    )


def relative_error(type_name, expected, actual):
    grade, distance = error(type_name, expected, actual)
    if (grade, distance) == INFINITE:
        return 1
    if not distance:
        return 0
    size = abs(value(type_name, expected))
    return distance / size if distance < size else 1


def figures(type_name, pairs, allowance=None):
    """What an envelope limits, of the (expected, actual) pairs that are measured."""
    pairs = Counter(pairs)
    found = Counter(measured=pairs.total())
    for (expected, actual), times in pairs.items():
        want = value(type_name, expected)
        got = value(type_name, actual)
        found["differing"] += times if expected != actual else 0
        found["nan"] += times if got is NAN else 0
        found["inf"] += times if got in INFINITIES else 0
        if error(type_name, expected, actual, allowance) != ZERO:
            found["beyond_tolerance"] += times
            found["relative"] += times * relative_error(type_name, expected, actual)
        if is_finite(want):
            found["peak"] = max(found["peak"], abs(want))
        if is_finite(want) and is_finite(got):
            found["max_abs"] = max(found["max_abs"], abs(got - want))
            found["max_ulp"] = max(found["max_ulp"], steps(type_name, expected, actual))
            if expected != actual:
                found["digits", steps(type_name, expected, actual).bit_length()] += times
            found["far"] += times if abs(got - want) * 128 > abs(want) else 0
            found["squared"] += times * (got - want) ** 2
        elif expected != actual:
            found["nonfinite"] += times
            found["payloads"] += times if want is NAN and got is NAN else 0
    if TYPES[type_name].one != 1:
        found["peak"] = 1
    if pairs:
        found["share"] = Fraction(found["differing"], found["measured"])
    found["errors"] = finite_errors(type_name, pairs)
    found["psnr"] = _psnr(found)
    return found


def _psnr(found):
    if not found["squared"]:
        return math.inf
    if not found["peak"]:
        return -math.inf
    ratio = Fraction(found["peak"] ** 2 * found["measured"], found["squared"])
    return 10 * (math.log10(ratio.numerator) - math.log10(ratio.denominator))
