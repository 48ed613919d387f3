"""Floating-point arithmetic under a wave's MODE register, on bits.

An operation flushes its operands, finds the nearest float64 and the sign of what that lacks, and
rounds once. Rounding to nearest in f32, which is nearly all that kernels do, takes NumPy's own
arithmetic instead. A NaN comes from the first operand that is one, made quiet, and an invalid
operation gives the negative quiet NaN.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pytest_d4r.devices.cpu.numerics import exact
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, F64, FLOAT_FORMATS, FloatFormat
from pytest_d4r.devices.emulator.faults import Unjudged
from pytest_d4r.model import Array

# Bits of MODE, above its two pairs of rounding modes and two of denormal modes. RDNA4 has no
# DX10_CLAMP or IEEE, and acts as if the first were set.
DX10_CLAMP = 1 << 8
IEEE = 1 << 9
FP16_OVERFLOW = 1 << 23
_ROUNDINGS = ("rn", "rp", "rm", "rz")
_KEEPS_OPERANDS, _KEEPS_RESULTS = 1, 2


def require_host_mode() -> None:
    """NumPy follows the thread's own mode, which the program that calls HIP may have changed."""
    least, step = sys.float_info.min, sys.float_info.epsilon
    if (least / 2 * 2, 1 + step / 4, 1 + 3 * step / 4) != (least, 1, 1 + step):
        raise Unjudged(
            "this process flushes denormals or does not round to nearest, so the emulator would "
            "give wrong bits. A library that was built with -ffast-math does that"
        )


@dataclass(frozen=True)
class Arithmetic:
    """One format in one mode."""

    format: FloatFormat
    rounding: str = "rn"
    denormals: int = _KEEPS_OPERANDS | _KEEPS_RESULTS

    @classmethod
    def of(cls, type_: str, mode: int) -> Self:
        format_ = FLOAT_FORMATS[type_.removeprefix("pk_")]
        if format_ is F16 and mode & FP16_OVERFLOW:
            raise Unjudged("the emulator does not know the mode FP16_OVFL")
        mode >>= 0 if format_ is F32 else 2  # f16 and f64 share the upper pairs
        return cls(format_, _ROUNDINGS[mode & 3], mode >> 4 & 3)

    def flushing(self) -> Self:
        return replace(self, denormals=0)

    def keeping_operands(self) -> Self:
        return replace(self, denormals=self.denormals | _KEEPS_OPERANDS)

    @property
    def keeps_results(self) -> bool:
        return bool(self.denormals & _KEEPS_RESULTS)

    @property
    def quiet_bit(self) -> int:
        return self.format.smallest_normal >> 1

    @property
    def invalid(self) -> int:
        return self.format.sign | self.format.infinity | self.quiet_bit

    def operand(self, bits: Array) -> Array:
        return bits if self.denormals & _KEEPS_OPERANDS else self.format.flush(bits)

    def result(self, bits: Array) -> Array:
        return bits if self.keeps_results else self.format.flush(bits)

    def real(self, bits: Array) -> Array:
        return self.format.real(self.operand(bits))

    def double(self, bits: Array) -> Array:
        return self.format.double(self.operand(bits))

    def quiet(self, bits: Array) -> Array:
        return np.where(self.format.is_nan(bits), bits | self.quiet_bit, bits)

    def is_signaling(self, bits: Array) -> Array:
        signals: Array = self.format.is_nan(bits) & (bits & self.quiet_bit == 0)
        return signals

    def exponent(self, bits: Array) -> Array:
        """As it is stored."""
        return ((bits & self.format.infinity) >> self.format.mantissa).astype(np.int32)

    def round(self, nearest: Array, error: Array | None = None) -> Array:
        """`error` has the sign of what `nearest` lacks."""
        form = self.format
        if form is F64:
            if error is not None and self.rounding != "rn":
                nearest = exact.directed((nearest, error), self.rounding)
            return self.result(nearest.view(np.uint64))
        if error is not None:
            nearest = exact.to_odd(nearest, error)
        if not self.keeps_results:
            # A result is tiny if it is so once rounded with no limit on its exponent.
            nearest = form.quantize(nearest, self.rounding, denormals=False)
            nearest = nearest * (np.abs(nearest) >= 2.0**form.min_exponent)
        return form.round(nearest, self.rounding)

    def with_nans(self, bits: Array, operands: Sequence[Array]) -> Array:
        """`bits`, with each NaN replaced by the one that the hardware gives."""
        form = self.format
        if (bits & form.magnitude).max() <= form.infinity:
            return bits
        nans = np.array([self.invalid], form.bits)
        for operand in reversed(operands):
            nans = np.where(form.is_nan(operand), operand | self.quiet_bit, nans)
        return np.where(form.is_nan(bits), nans, bits)

    def _native(self, function: Callable[..., Array], operands: Sequence[Array]) -> Array | None:
        """NumPy's own result, if it is the hardware's."""
        form = self.format
        if self.rounding != "rn" or form not in (F32, F64):
            return None
        bits = function(*map(self.real, operands)).view(form.bits)
        # Only the smallest normal can be a tiny result that the host has rounded up.
        if not self.keeps_results:
            sizes = bits & form.magnitude
            if (sizes - 1).min() >= form.smallest_normal:
                return bits
            if (sizes == form.smallest_normal).any():
                return None
        return self.result(bits)

    def add(self, a: Array, b: Array) -> Array:
        bits = self._native(np.add, (a, b))
        if bits is None:
            x, y = self.double(a), self.double(b)
            total, error = exact.add64(x, y)
            bits = self.round(self._signed_zero(total, error, x, y), error)
        return self.with_nans(bits, (a, b))

    def subtract(self, a: Array, b: Array) -> Array:
        return self.add(a, b ^ self.format.sign)

    def multiply(self, a: Array, b: Array) -> Array:
        bits = self._native(np.multiply, (a, b))
        if bits is None:
            x, y = self.double(a), self.double(b)
            # Adding a zero of the product's own sign changes nothing, in any mode.
            is_exact = self.format is not F64
            bits = self.round(x * y) if is_exact else self._round_fused(x, y, np.copysign(0, x * y))
        return self.with_nans(bits, (a, b))

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        bits = self._native(exact.fma32, (a, b, c)) if self.format is F32 else None
        if bits is None:
            bits = self._round_fused(self.double(a), self.double(b), self.double(c))
        return self.with_nans(bits, (a, b, c))

    def _round_fused(self, x: Array, y: Array, z: Array) -> Array:
        bits = self.round(*self.fused(x, y, z))
        if self.format is F64 and not self.keeps_results:
            is_least = bits & F64.magnitude == F64.smallest_normal
            if is_least.any():  # a float64 has no room below it, so round twice the value too
                x_is_less = np.abs(x) < np.abs(y)
                twice = self.round(*self.fused(x * (1 + x_is_less), y * (2 - x_is_less), 2 * z))
                is_tiny = is_least & (twice & F64.magnitude < 2 * F64.smallest_normal)
                bits = np.where(is_tiny, bits & F64.sign, bits)
        return bits

    def fused(self, x: Array, y: Array, z: Array) -> exact.Inexact:
        """`x * y + z`. Unless this format is f64, the product must be exact."""
        total, error = exact.fma64(x, y, z) if self.format is F64 else exact.add64(x * y, z)
        return self._signed_zero(total, error, x * y, z), error

    def _signed_zero(self, total: Array, error: Array, x: Array, y: Array) -> Array:
        """Terms that cancel give -0 when rounding down."""
        if self.rounding != "rm":
            return total
        cancels = (total == 0) & (error == 0) & (np.signbit(x) | np.signbit(y))
        return np.where(cancels, -0.0, total)

    def scale(self, a: Array, exponent: Array) -> Array:
        x = self.double(a)
        reach = 4000 if self.format is F64 else 400  # past which every result is the same
        exponent = exponent.astype(np.int32).clip(-reach, reach)
        scaled = np.ldexp(x, exponent)
        error = np.where(np.isfinite(x), x - np.ldexp(scaled, -exponent), 0)
        if not self.keeps_results:  # scaling is exact, so the exponent says what is tiny
            is_kept = (np.frexp(x)[1] + exponent > self.format.min_exponent) | np.isinf(x)
            scaled, error = scaled * is_kept, error * is_kept
        return self.with_nans(self.round(scaled, error), (a,))

    def convert(self, bits: Array, source: "Arithmetic") -> Array:
        """A NaN keeps its sign and the top of its payload."""
        old, new = source.format, self.format
        if self.rounding == "rn" and self.keeps_results:
            converted = new.round(source.real(bits))
        else:
            converted = self.round(source.double(bits))
        if (bits & old.magnitude).max() <= old.infinity:
            return converted
        fraction = (bits & (old.smallest_normal - 1)).astype(np.uint64)
        payload = (fraction << (52 - old.mantissa) >> (52 - new.mantissa)).astype(new.bits)
        sign = (bits >= old.sign) * new.bits.type(new.sign)
        return np.where(old.is_nan(bits), sign | payload | new.infinity | self.quiet_bit, converted)

    def choose(self, a: Array, b: Array, *, larger: bool, nans: str) -> Array:
        """-0 is below +0. `nans` says which NaNs win: `all`, `signaling` or `none`."""
        form = self.format
        a, b = self.operand(a), self.operand(b)
        takes_b = self._ordered(a) < self._ordered(b)
        chosen = np.where(takes_b == larger, b, a)
        a_is_nan, b_is_nan = form.is_nan(a), form.is_nan(b)
        if a_is_nan.any() or b_is_nan.any():
            if nans == "all":
                chosen = np.where(a_is_nan, a, np.where(b_is_nan, b, chosen))
            else:
                chosen = np.where(b_is_nan, a, np.where(a_is_nan, b, chosen))
            if nans != "none":
                chosen = np.where(self.is_signaling(b), b, chosen)
                chosen = np.where(self.is_signaling(a), a, chosen)
            chosen = self.quiet(chosen)
        return self.result(chosen)

    def _ordered(self, bits: Array) -> Array:
        """Integers in the order of the floats."""
        signed = bits.view(self.format.signed)
        ordered: Array = signed ^ ((signed >> (8 * bits.itemsize - 1)) & self.format.magnitude)
        return ordered
