"""Floating-point formats. Values travel as their bits, and round from float32 or float64."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu.numerics.arrays import at_least, at_most
from pytest_d4r.launch import ELEMENTS, Array

ROUNDERS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


class Format:
    def __init__(self, name: str, mantissa: int, exponent_bits: int, largest: float = 0) -> None:
        """`name` is the element that stores it, which may have more digits."""
        self.name, self.mantissa, self.bits = name, mantissa, ELEMENTS[name].bits
        self.signed: np.dtype[Any] = np.dtype(f"i{self.bits.itemsize}")
        bias = (1 << exponent_bits - 1) - 1
        self.min_exponent = 1 - bias
        self.largest = largest or (2 - 2.0**-mantissa) * 2.0**bias
        self.sign = 1 << (8 * self.bits.itemsize - 1)
        self.nan = self.sign - 1  # NVIDIA's, in every format but f64
        self.smallest_normal = self.sign >> exponent_bits
        self.infinity = self.sign - self.smallest_normal
        self.one = bias * self.smallest_normal
        self._is_native = name in ("f32", "f64") and self.smallest_normal == 1 << mantissa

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
        return (bits & self.nan) > self.infinity

    def flush(self, bits: Array) -> Array:
        """Denormals as zeros of their sign."""
        doubled = bits + bits
        doubled -= 1
        if doubled.min() >= 2 * self.smallest_normal - 1:
            return bits
        flushed: Array = bits & (
            ((bits & self.infinity) != 0) * self.bits.type(self.nan) | self.sign
        )
        return flushed

    def saturate(self, bits: Array) -> Array:
        """Clamped to [+0, 1], with NaN as 0."""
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
        if self.name != "f64" and (largest := values.max()) != largest:
            return np.where(np.isnan(values), self.bits.type(self.nan), bits)
        return bits

    def quantize(self, values: Array, mode: str, *, denormals: bool = True) -> Array:
        """The values that this format holds, as float64."""
        values = values.astype(np.float64, copy=False)
        step = binade(values, self.min_exponent if denormals else -900) * 2.0**-self.mantissa
        rounded = ROUNDERS[mode](values / step) * step
        if (beyond := np.abs(rounded) > self.largest).any():
            stays = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
            limit = np.where(stays & np.isfinite(values), self.largest, np.inf)
            return np.where(beyond, np.copysign(limit, values), rounded)
        return rounded


def binade(values: Array, least: int) -> Array:
    """The largest power of two in each finite value's magnitude, and at least 2**least."""
    mask: Any = np.uint64(0x7FF << 52) if values.itemsize == 8 else np.uint32(0xFF << 23)
    powers = at_least((values.view(mask.dtype) & mask).view(values.dtype), 2.0**least)
    return at_most(powers, 2.0 ** (np.finfo(values.dtype).maxexp - 1))


def _nearest_half(values: Array) -> Array:
    """Adding a power of two whose last bit is one f16 step rounds. NumPy's cast is much slower."""
    digits, bias, word = (52, 1023, np.uint64) if values.itemsize == 8 else (23, 127, np.uint32)
    sizes: Any = np.abs(values)
    if not (is_in_range := sizes.max() < 65536):
        sizes = at_most(sizes, 65536)
    magic = at_least(sizes.view(word) & 2 * bias + 1 << digits, bias - 14 << digits)
    magic += digits - 10 << digits
    sizes += magic.view(values.dtype)
    magic >>= digits - 10
    bits = sizes.view(word).astype(np.uint16)
    bits += magic.astype(np.uint16)
    bits -= (bias + digits - 24 << 10) & 0xFFFF
    bits |= np.signbit(values).astype(np.uint16) << 15
    return bits if is_in_range else np.where(np.isnan(values), np.uint16(0x7FFF), bits)


FORMATS = {
    "f16": Format("f16", 10, 5),
    "bf16": Format("bf16", 7, 8),
    "tf32": Format("f32", 10, 8),
    "f32": Format("f32", 23, 8),
    "f64": Format("f64", 52, 11),
    "e4m3": Format("e4m3", 3, 4, largest=448),
    "e5m2": Format("e5m2", 2, 5),
}
F16, F32, F64 = FORMATS["f16"], FORMATS["f32"], FORMATS["f64"]
