"""How Hopper's tensor cores add, as fitted to recordings. Matrices are (rows, columns, warps).

One step aligns all products and the accumulator to the largest exponent among them, cuts each
off 25 bits below it, adds them exactly, and rounds once: toward zero to f32, to nearest to f16.
"""

import numpy as np

from pytest_d4r.launch import Array
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, Format

_KEPT_BITS = 25
_LEAST_EXPONENT = {"f32": -133, "f16": -21}
_OF_ZERO = -1000
_WARPS_AT_ONCE = 256  # keeps the partial sums in cache


def multiply_add(a: Array, b: Array, c: Array, factors: Format, total: Format) -> Array:
    """The bits of `a @ b + c`, for float32 matrices that hold values of the two formats."""
    pieces = (slice(at, at + _WARPS_AT_ONCE) for at in range(0, a.shape[2], _WARPS_AT_ONCE))
    parts = ([np.ascontiguousarray(x[..., piece]) for x in (a, b, c)] for piece in pieces)
    return np.concatenate([_step(a, b, c, factors, total) for a, b, c in parts], axis=2)


def multiply_add_fp8(a: Array, b: Array, c: Array, total: Format) -> Array:
    """As `mma.sync` runs it: two f16 steps from zero, and then an ordinary sum with `c`."""
    early, partial = np.arange(a.shape[1]) % 4 < 2, np.zeros_like(c)
    for half in (early, ~early):
        partial = total.real(multiply_add(a[:, half], b[half], partial, F16, total))
    return total.round(partial + c)


def _exponents(values: Array, least: int) -> Array:
    biased = (values.view(np.uint32) >> 23).astype(np.int16) & 255
    exponents: Array = np.maximum(biased - 127, least) + (values == 0) * np.int16(_OF_ZERO)
    return exponents


def _power_of_two(exponents: Array) -> Array:
    return ((exponents + 1023).astype(np.int64) << 52).view(np.float64)


def _step(a: Array, b: Array, c: Array, factors: Format, total: Format) -> Array:
    top = np.maximum(_exponents(c, total.min_exponent), _LEAST_EXPONENT[total.name])
    of_a, of_b = _exponents(a, factors.min_exponent), _exponents(b, factors.min_exponent)
    for k in range(len(b)):
        np.maximum(top, of_a[:, k, None] + of_b[k], out=top)
    scale = _power_of_two(_KEPT_BITS - top)
    sums = np.trunc(c * scale)
    if factors is F16:  # these products are exact in float32, which is twice as fast
        wide_a, wide_b, term_scale = a, b, np.minimum(scale, 2.0**100).astype(np.float32)
    else:
        wide_a, wide_b, term_scale = a.astype(np.float64), b.astype(np.float64), scale
    term = np.empty_like(term_scale)
    for first in range(0, len(b), 8):  # eight terms cannot overflow an int32
        whole = np.zeros(c.shape, np.int32)
        for k in range(first, min(first + 8, len(b))):
            np.multiply(wide_a[:, k, None], wide_b[k], out=term)
            term *= term_scale
            whole += term.astype(np.int32)
        sums += whole
    sums /= scale
    if not all(np.isfinite(x).all() for x in (a, b, c)):
        plain = (a.astype(np.float64)[:, :, None] * b).sum(axis=1) + c
        sums = np.where(np.isfinite(plain), sums, plain)
    bits = _toward_zero(sums) if total is F32 else total.round(sums)
    bits[bits == total.sign] = 0
    return bits


def _toward_zero(sums: Array) -> Array:
    bits = F32.round(sums)
    size = np.abs(sums)
    inward: Array = bits - ((np.abs(bits.view(np.float32)) > size) & (size < 2.0**128))
    return inward
