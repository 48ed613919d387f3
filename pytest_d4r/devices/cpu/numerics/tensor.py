"""How Hopper's tensor cores add, as fitted to recordings. Matrices are (rows, columns, warps).

One step aligns all products and the accumulator to the largest exponent among them, cuts each
off 25 bits below it, adds them exactly, and rounds once: toward zero to f32, to nearest to f16.

compiled/tensor.h repeats this in C, and must follow any change here.
"""

from functools import cached_property

import numpy as np

from pytest_d4r.devices.cpu.numerics.arrays import at_least
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, FloatFormat
from pytest_d4r.model import Array

_KEPT_BITS = 25
_LEAST_EXPONENT = {"f32": -133, "f16": -21}
_OF_ZERO = -1000  # added to the exponent of a zero
_OF_ZERO_IN_BYTES = 48  # taken from it, where the sum of two exponents must fit a byte
_F32_DIGITS = ~np.uint64((1 << 29) - 1)  # of a float64
_LEAST_IN_FLOAT32 = -100  # below this exponent, the scale of a step is no float32


class Factor:
    """A float32 matrix that holds values of `form`."""

    def __init__(self, values: Array, form: FloatFormat) -> None:
        self.values = values
        self.form = form

    @cached_property
    def exponents(self) -> Array:
        """In bytes where those will do. A zero's is so low that its products never count."""
        biased = (self.values.view(np.uint32) >> 23).astype(np.uint8)
        exponents = at_least(biased, 127 + self.form.min_exponent)
        if self.form.min_exponent < F16.min_exponent:
            wide: Array = exponents.astype(np.int16) - 127
            wide += (self.values == 0).astype(np.int16) * _OF_ZERO
            return wide
        exponents -= (biased == 0).view(np.uint8) * _OF_ZERO_IN_BYTES + 127
        return exponents.view(np.int8)

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @cached_property
    def sizes(self) -> Array:
        return np.abs(self.values)

    @cached_property
    def grain(self) -> float:
        """A power of two that divides every value."""
        # The least that is not zero: taking one away wraps the zeros to the top.
        least = int((self.sizes.view(np.uint32) - 1).min()) + 1
        exponent = min(least >> 23, 255) - 127
        return 2.0 ** (max(exponent, self.form.min_exponent) - self.form.mantissa)


def multiply_add(a: Factor, b: Factor, c: Array, total: FloatFormat) -> Array:
    """The bits of `a @ b + c`."""
    addend = Factor(c, total)
    top = _top_exponents(a, b, addend)
    is_finite = a.is_finite and b.is_finite and addend.is_finite
    is_usual = top.min() >= _LEAST_IN_FLOAT32 or not c[top < _LEAST_IN_FLOAT32].any()
    if a.form is F16 and is_finite and is_usual:
        return _step_in_float32(a, b, addend=addend, top=top)
    return _step_in_float64(a, b, addend=addend, top=top, is_finite=is_finite)


def _top_exponents(a: Factor, b: Factor, addend: Factor) -> Array:
    """For each sum, the exponent that its terms are aligned to."""
    top = a.exponents[:, 0, None] + b.exponents[0]
    for k in range(1, len(b.values)):
        np.maximum(top, a.exponents[:, k, None] + b.exponents[k], out=top)
    all_zero = top < 2 * a.form.min_exponent
    top = top.astype(np.int16) + all_zero.astype(np.int16) * _OF_ZERO
    return at_least(np.maximum(top, addend.exponents), _LEAST_EXPONENT[addend.form.name])


def _step_in_float32(a: Factor, b: Factor, *, addend: Factor, top: Array) -> Array:
    """Products of f16 are exact in float32, which is twice as fast."""
    # 2**(_KEPT_BITS - top), written straight into the exponent's field.
    biased = 127 + _KEPT_BITS - at_least(top, _LEAST_IN_FLOAT32)
    scale = (biased.astype(np.uint32) << 23).view(np.float32)
    sums = _aligned_sum(a.values, b.values, c=addend.values, scale=scale)
    if addend.form is F16:
        return _unsigned_zero(F16.round(sums / scale.astype(np.float64)), F16)
    cut = (sums.view(np.uint64) & _F32_DIGITS).view(np.float64)
    result: Array = cut.astype(np.float32) / scale
    return result.view(np.uint32)


def _step_in_float64(a: Factor, b: Factor, *, addend: Factor, top: Array, is_finite: bool) -> Array:
    left = a.values.astype(np.float64)
    right = b.values.astype(np.float64)
    biased = 1023 + _KEPT_BITS - top
    scale = (biased.astype(np.int64) << 52).view(np.float64)
    sums = _aligned_sum(left, right, c=addend.values, scale=scale) / scale
    if not is_finite:
        plain = plain_product(left, right) + addend.values
        sums = np.where(np.isfinite(plain), sums, plain)
    bits = addend.form.round(sums)
    if addend.form is F32:  # one step back where it rounded outward, unless the sum overflows
        overshot = (np.abs(F32.real(bits)) > np.abs(sums)) & (np.abs(sums) < 2.0**128)
        bits = bits - overshot
    return _unsigned_zero(bits, addend.form)


def plain_product(a: Array, b: Array) -> Array:
    product: Array = np.einsum("mkw,knw->mnw", a, b)
    return product


def _unsigned_zero(bits: Array, form: FloatFormat) -> Array:
    cleared: Array = bits * (bits != form.sign).astype(bits.dtype)
    return cleared


def _aligned_sum(a: Array, b: Array, *, c: Array, scale: Array) -> Array:
    """Row by row, so that the terms stay in the cache. Sixteen of them just fit an int32."""
    terms = np.empty_like(b)
    cut = np.empty(b.shape, np.int32)
    sums = np.empty(c.shape, np.int32)
    for row in range(len(a)):
        np.multiply(a[row, :, None], b, out=terms)
        terms *= scale[row]
        np.copyto(cut, terms, "unsafe")
        np.add.reduce(cut, axis=0, dtype=np.int32, out=sums[row])
    total: Array = sums.astype(np.float64)
    total += np.trunc(c * scale)
    return total


def fp8_steps(depth: int) -> Array:
    """The terms of each of the two steps. The first takes two of every four."""
    return np.arange(depth).reshape(-1, 2, 2).transpose(1, 0, 2).reshape(2, -1)


def multiply_add_fp8(a: Factor, b: Factor, c: Array, total: FloatFormat) -> Array:
    """As `mma.sync` runs it: two f16 steps from zero, and then an ordinary sum with `c`."""
    # FP8 has so few digits that nothing is cut off in most warps, and a plain product is right.
    reach = a.sizes.sum(axis=1).max(axis=0) * b.sizes.max(axis=(0, 1))
    hard = np.flatnonzero(~(reach < 2.0**23 * a.grain * b.grain))
    partial = np.zeros_like(c)
    for half in fp8_steps(len(b.values)):
        left = a.values[:, half]
        right = b.values[half]
        before = partial
        partial = plain_product(left, right) + before
        if total is F16:
            partial = F16.real(_unsigned_zero(F16.round(partial), F16))
        if hard.size:
            left, right, before = (each.take(hard, axis=2) for each in (left, right, before))
            bits = multiply_add(Factor(left, F16), Factor(right, F16), c=before, total=total)
            partial[..., hard] = total.real(bits)
    return total.round(partial + c)


def multiply_add_in_fours(a: Factor, b: Factor, c: Array) -> Array:
    """`wmma` of tf32 compiles to steps of four."""
    for k in range(0, len(b.values), 4):
        parts = Factor(a.values[:, k : k + 4], a.form), Factor(b.values[k : k + 4], b.form)
        c = F32.real(multiply_add(*parts, c=c, total=F32))
    return c.view(np.uint32)
