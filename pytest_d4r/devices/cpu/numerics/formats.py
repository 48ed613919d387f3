"""Floating-point formats. Values travel as their bits, and round from float32 or float64."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu import compiled
from pytest_d4r.devices.cpu.numerics.arrays import at_least, at_most
from pytest_d4r.model import ELEMENTS, Array

TF32_DIGITS = 0xFFFFE000  # the bits of an f32 that a tf32 has
ROUNDERS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


class FloatFormat:
    """`sign`, `magnitude`, `nan`, `smallest_normal`, `infinity` and `one` are bit patterns.

    `infinity` is also the mask of the exponent.
    """

    def __init__(self, name: str, mantissa: int, exponent_bits: int, largest: float = 0) -> None:
        """`name` is the element that stores it, which may have more digits."""
        self.name = name
        self.mantissa = mantissa
        self.bits = ELEMENTS[name].bits
        self.signed: np.dtype[Any] = np.dtype(f"i{self.bits.itemsize}")
        bias = (1 << (exponent_bits - 1)) - 1
        self.min_exponent = 1 - bias
        self.largest = largest or (2 - 2.0**-mantissa) * 2.0**bias
        self.sign = 1 << (8 * self.bits.itemsize - 1)
        self.magnitude = self.sign - 1  # all bits but the sign
        self.nan = self.magnitude  # NVIDIA's, in every format but f64
        self.smallest_normal = self.sign >> exponent_bits
        self.infinity = self.sign - self.smallest_normal
        self.one = bias * self.smallest_normal
        self._is_native = name in ("f32", "f64") and self.smallest_normal == (1 << mantissa)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return ELEMENTS[self.name].dtype

    @cached_property
    def _table(self) -> Array:
        return np.arange(2 * self.sign).astype(self.bits).view(self.dtype).astype(np.float32)

    def real(self, bits: Array) -> Array:
        """As float32, or float64 for f64."""
        if self.bits.itemsize >= 4:
            return bits.view(self.dtype)
        return self._table.take(bits, mode="wrap")

    def double(self, bits: Array) -> Array:
        return self.real(bits).astype(np.float64, copy=False)

    def is_nan(self, bits: Array) -> Array:
        return (bits & self.magnitude) > self.infinity

    def flush(self, bits: Array) -> Array:
        """Denormals as zeros of their sign."""
        # Most arrays have none. Doubling drops the sign, and taking one away wraps a zero to the
        # top, so one minimum tells.
        doubled = bits + bits
        doubled -= 1
        if doubled.min() >= 2 * self.smallest_normal - 1:
            return bits
        has_exponent = (bits & self.infinity) != 0
        kept = (has_exponent * self.bits.type(self.magnitude)) | self.sign
        flushed: Array = bits & kept
        return flushed

    def saturate(self, bits: Array) -> Array:
        """Clamped to [+0, 1], with NaN as 0."""
        # As unsigned bits, negative values and NaNs are all above infinity.
        clamped: Array = at_most(bits, self.one) * (bits <= self.infinity)
        return clamped

    def relu(self, bits: Array) -> Array:
        return bits * (bits < self.sign)

    def round(self, values: Array, mode: str = "rn", *, finite: bool = False) -> Array:
        """Inexact `values` must be rounded to odd, or be far from this format's ties."""
        if finite:
            values = np.clip(values, -self.largest, self.largest)
        if mode != "rn" or not (self._is_native or self.name == "f16"):
            values = self.quantize(values, mode)
        if self.name == "f16":
            return _nearest_half(values)
        bits = values.astype(self.dtype, copy=False).view(self.bits)
        if self.name != "f64" and math.isnan(values.max()):  # any NaN makes the maximum one
            return np.where(np.isnan(values), self.bits.type(self.nan), bits)
        return bits

    def quantize(self, values: Array, mode: str, *, denormals: bool = True) -> Array:
        """The values that this format holds, as float64."""
        values = values.astype(np.float64, copy=False)
        step = binade(values, self.min_exponent if denormals else -900) * 2.0**-self.mantissa
        rounded = ROUNDERS[mode](values / step) * step
        if (beyond := np.abs(rounded) > self.largest).any():
            # Rounding toward zero stops at the largest value, and never reaches infinity.
            stays = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
            limit = np.where(stays & np.isfinite(values), self.largest, np.inf)
            return np.where(beyond, np.copysign(limit, values), rounded)
        return rounded


def binade(values: Array, least: int) -> Array:
    """The largest power of two in each finite value's magnitude, and at least 2**least."""
    # A float with its sign and its fraction cleared is that power.
    mask: Any = np.uint64(0x7FF << 52) if values.itemsize == 8 else np.uint32(0xFF << 23)
    powers = at_least((values.view(mask.dtype) & mask).view(values.dtype), 2.0**least)
    return at_most(powers, 2.0 ** (np.finfo(values.dtype).maxexp - 1))


def _nearest_half(values: Array) -> Array:
    """Adding a power of two whose last bit is one f16 step rounds. NumPy's cast is much slower.

    The low bits of that sum then count the steps, and the power gives the exponent.
    """
    if values.dtype == np.float32 and (loops := compiled.loops()):
        return loops.nearest_halves(values)
    digits, bias, word = (52, 1023, np.uint64) if values.itemsize == 8 else (23, 127, np.uint32)
    exponent_mask = (2 * bias + 1) << digits
    least_normal = (bias - 14) << digits  # f16 denormals have the step of this binade
    spare_digits = digits - 10
    sizes: Any = np.abs(values)
    is_in_range = sizes.max() < 65536
    if not is_in_range:
        sizes = at_most(sizes, 65536)  # which comes out as infinity
    power = at_least(sizes.view(word) & exponent_mask, least_normal)
    power += spare_digits << digits
    sizes += power.view(values.dtype)
    bits = sizes.view(word).astype(np.uint16)
    power >>= spare_digits  # its exponent now lies where an f16 has it
    bits += power.astype(np.uint16)
    # To the bias of f16, less one because the count of steps includes the leading 1.
    bits -= ((bias + spare_digits - 14) << 10) & 0xFFFF
    bits |= np.signbit(values).astype(np.uint16) << 15
    return bits if is_in_range else np.where(np.isnan(values), np.uint16(0x7FFF), bits)


FLOAT_FORMATS = {
    "f16": FloatFormat("f16", mantissa=10, exponent_bits=5),
    "bf16": FloatFormat("bf16", mantissa=7, exponent_bits=8),
    "tf32": FloatFormat("f32", mantissa=10, exponent_bits=8),
    "f32": FloatFormat("f32", mantissa=23, exponent_bits=8),
    "f64": FloatFormat("f64", mantissa=52, exponent_bits=11),
    "e4m3": FloatFormat("e4m3", mantissa=3, exponent_bits=4, largest=448),
    "e5m2": FloatFormat("e5m2", mantissa=2, exponent_bits=5),
}
F16 = FLOAT_FORMATS["f16"]
F32 = FLOAT_FORMATS["f32"]
F64 = FLOAT_FORMATS["f64"]
