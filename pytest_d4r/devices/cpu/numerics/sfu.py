"""Hopper's special function unit, bit for bit. Functions take and give the bits of f32 values.

Each function reduces its operand to a fixed-point argument. The upper bits of that choose a row of
a table, and the lower 17 are the `x` of `c0 + c1 * x + c2 * x**2` (Oberman and Siu, 2005). The sum
is cut, not rounded. `benchmarks/approximations` fits the rows to a GPU and verifies them.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from pytest_d4r.devices.cpu import compiled
from pytest_d4r.devices.cpu.numerics.arrays import at_least, at_most
from pytest_d4r.devices.cpu.numerics.formats import F32
from pytest_d4r.model import Array

TABLES_FILE = Path(__file__).parent / "assets" / "sfu.txt"
X_BITS = 17
COEFFICIENT_UNIT = 2.0**-40
LOG_UNIT = 2.0**-36  # a logarithm is a fixed-point number before it is a float
# For each binade from 2**-8 to 8, the number of bits that choose its row of `tanh`.
TANH_ROW_BITS = (0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3)
TANH_FIRST_EXPONENT = 119

_FRACTION = (1 << 23) - 1
_LARGEST = F32.infinity - 1
_LARGEST_INVERTIBLE = 253 << 23  # 2**126
_F32_DIGITS = (1 << 64) - (1 << 29)  # of a float64
_TURNS_PER_RADIAN = float(np.float32(0.15915494))


@cache
def squares() -> Array:
    """About x**2 / 2**19. The squarer drops the low bits of each partial product."""
    x = np.arange(1 << X_BITS, dtype=np.int32)
    total = np.zeros_like(x)
    for bit in range(X_BITS):
        total += ((x >> bit) & 1) * (x >> (18 - bit))
    return (total >> 1).astype(np.int16)


@cache
def _tables() -> dict[str, Array]:
    rows = defaultdict(list)
    for line in TABLES_FILE.read_text("ascii").splitlines():
        if not line.startswith("#"):
            name, *coefficients = line.split()
            rows[name].append([int(each) * COEFFICIENT_UNIT for each in coefficients])
    return {name: np.array(table).T.copy() for name, table in rows.items()}


def _interpolate(name: str, argument: Array) -> Array:
    """As float64, which holds every term and the sum exactly."""
    if argument.itemsize == 4 and (loops := compiled.loops()):
        return loops.interpolate(argument, _tables()[name])
    constant, linear, quadratic = _tables()[name]
    x = argument.astype(np.intp)
    row = x >> X_BITS
    x &= (1 << X_BITS) - 1
    total: Array = quadratic.take(row, mode="clip")
    total *= squares().take(x, mode="clip")
    total += linear.take(row, mode="clip") * x
    total += constant.take(row, mode="clip")
    return total


def _cut(values: Array) -> Array:
    """The f32 next to each float64 toward zero."""
    kept = values.view(np.uint64) & _F32_DIGITS
    return kept.view(np.float64).astype(np.float32).view(np.uint32)


def _outside(bits: Array, low: int, high: int) -> Array:
    """Positions. One comparison will do, since bits below `low` wrap around to the top."""
    return np.flatnonzero(bits - low > high - low)


def _with_ends(result: Array, bits: Array, ends: Array, exact: Callable[[Array], Array]) -> Array:
    """Zeros, infinities and NaNs have IEEE 754's results, and denormals count as zeros."""
    if ends.size:
        result[ends] = F32.flush(F32.round(exact(F32.real(F32.flush(bits[ends])))))
    return result


def reciprocal(bits: Array) -> Array:
    result = _cut(_interpolate("rcp", (bits & _FRACTION) << 1))
    result += F32.one
    result -= bits & (F32.sign | F32.infinity)  # negates the exponent, and keeps the sign
    ends = _outside(bits & F32.magnitude, F32.smallest_normal, _LARGEST_INVERTIBLE)
    return _with_ends(result, bits, ends=ends, exact=np.reciprocal)


def _split_for_root(bits: Array) -> tuple[Array, Array]:
    """An argument that stands for [1, 4), and half of the exponent that is left, in its field."""
    # The argument is the fraction and the exponent's last bit. The shifts drop that bit.
    unbiased = bits - F32.one
    half_exponent = (unbiased.view(np.int32) >> 24) << 23
    return unbiased & 0xFFFFFF, half_exponent.view(np.uint32)


def root(bits: Array) -> Array:
    argument, half_exponent = _split_for_root(bits)
    result = _cut(_interpolate("sqrt", argument)) + half_exponent
    ends = _outside(bits, F32.smallest_normal, _LARGEST)
    return _with_ends(result, bits, ends=ends, exact=np.sqrt)


def reciprocal_root(bits: Array) -> Array:
    argument, half_exponent = _split_for_root(bits)
    result = _cut(_interpolate("rsqrt", argument))
    result[argument == 0] = F32.one
    result -= half_exponent
    ends = _outside(bits, F32.smallest_normal, _LARGEST)
    return _with_ends(result, bits, ends=ends, exact=lambda a: 1 / np.sqrt(a))


def exp2(bits: Array) -> Array:
    if loops := compiled.loops():
        return loops.exp2(bits, _tables()["ex2"])
    values = F32.real(bits)
    is_usual = np.abs(values).max() < 126
    if not is_usual:
        values = at_most(at_least(values, -127), 128)
    fixed = (values * 2.0**23).astype(np.int32)
    # A negative fraction is inverted, not negated, which leaves it one step lower.
    fixed += (fixed >> 31) * ((fixed & _FRACTION) != 0)
    fraction = fixed & _FRACTION
    # The whole part already lies where an f32 has its exponent.
    result: Array = _cut(_interpolate("ex2", fraction)) + (fixed - fraction).view(np.uint32)
    if not is_usual:
        result = F32.flush(result)
        result[np.isnan(values)] = F32.nan
    return result


def log2(bits: Array) -> Array:
    total = np.floor(_interpolate("lg2", bits & _FRACTION) / LOG_UNIT)
    total += ((bits.view(np.int32) >> 23) - 127) / LOG_UNIT
    total += total < 0  # its magnitude is taken by inverting the bits
    result = _cut(total * LOG_UNIT)
    result[bits == F32.one] = 0
    ends = _outside(bits, F32.smallest_normal, _LARGEST)
    # At the other ends, the root has the logarithm's values: infinity and NaN.
    return _with_ends(
        result, bits, ends=ends, exact=lambda a: np.where(a == 0, -np.inf, np.sqrt(a))
    )


def quarter_turns(bits: Array) -> Array:
    """Of an angle's magnitude, with 23 bits after the point."""
    turns = F32.real(_cut(F32.double(bits & F32.magnitude) * _TURNS_PER_RADIAN))
    # A float that large is a whole number of turns.
    return (at_most(turns, 2.0**30) * 2.0**25).astype(np.int64).astype(np.uint32)


def within_quadrant(quarters: Array) -> Array:
    """The sine falls in odd quadrants, so there the argument runs backward."""
    backward = (quarters << 8).view(np.int32) >> 31  # all ones where bit 23 is set
    argument: Array = (quarters ^ backward.view(np.uint32)) & _FRACTION
    return argument


def _sine(bits: Array, quarters: Array) -> Array:
    result = _cut(_interpolate("sin", within_quadrant(quarters)))
    result |= (quarters >> 24) << 31  # negative in the second half of a turn
    result[(bits & F32.magnitude) >= F32.infinity] = F32.nan
    return result


def sin(bits: Array) -> Array:
    half_turn_if_negative = (bits >> 31) << 24
    return _sine(bits, quarter_turns(bits) + half_turn_if_negative)


def cos(bits: Array) -> Array:
    return _sine(bits, quarter_turns(bits) + (1 << 23))


@cache
def _tanh_binades() -> tuple[Array, Array]:
    """For each binade, the fraction's bits that are dropped, and its first argument."""
    row_bits = np.array(TANH_ROW_BITS, np.uint32)
    rows = 1 << row_bits
    return 23 - X_BITS - row_bits, (np.cumsum(rows, dtype=np.uint32) - rows) << X_BITS


def tanh_argument(sizes: Array) -> Array:
    dropped, first = _tanh_binades()
    binade = (sizes >> 23).astype(np.intp) - TANH_FIRST_EXPONENT
    within = (sizes & _FRACTION) >> dropped.take(binade, mode="clip")
    argument: Array = first.take(binade, mode="clip") + within
    return argument


def tanh(bits: Array) -> Array:
    sizes = bits & F32.magnitude
    low = TANH_FIRST_EXPONENT << 23
    high = low + (len(TANH_ROW_BITS) << 23)
    result = _cut(_interpolate("tanh", tanh_argument(sizes)))
    result = np.where(sizes < low, sizes, result)
    result[sizes >= high] = F32.one
    result |= bits & F32.sign
    result[sizes > F32.infinity] = F32.nan
    return result
