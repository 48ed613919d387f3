"""The number types that outputs are compared in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from pytest_d4r.launch.blobs import Array


@dataclass(frozen=True)
class Element:
    name: str
    dtype: np.dtype[Any]
    is_float: bool = False
    scale: int = 1  # the stored integer that stands for 1.0 in a normalized type

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.size}")

    def values(self, bits: Array) -> Array:
        """What `bits` stand for, as float64."""
        if self.size <= 2 and self.is_float:  # NumPy's casts of these are slow
            return self._table.take(bits.view(self.bits), mode="wrap")
        with np.errstate(invalid="ignore"):
            values: Array = bits.view(self.dtype).astype(np.float64)
        return values if self.scale == 1 else values / self.scale

    @cached_property
    def _table(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.arange(256**self.size).astype(self.bits).view(self.dtype).astype(np.float64)

    def steps(self, first: Array, second: Array) -> Array:
        """How many representable values apart two bit patterns are (their ULP distance)."""
        a, b = self._rank(first), self._rank(second)
        distance: Array = (np.maximum(a, b) - np.minimum(a, b)).view(self.bits)
        return distance

    def _rank(self, bits: Array) -> Array:
        if not self.is_float:
            return bits.view(self.dtype)
        signed = bits.view(f"i{self.size}")
        negative = signed >> 8 * self.size - 1
        rank: Array = (signed & np.iinfo(signed.dtype).max ^ negative) - negative
        return rank

    def show(self, bits: int) -> str:
        stored = np.array([bits], self.bits)
        if self.is_float or self.scale != 1:
            value = f"{self.values(stored)[0]:.{17 if self.size == 8 else 9}g}"
        else:
            value = str(stored.view(self.dtype)[0])
        return f"{value} (0x{bits:0{2 * self.size}x})"


ELEMENTS = {
    element.name: element
    for element in (
        *(Element(f"u{8 * size}", np.dtype(f"u{size}")) for size in (1, 2, 4, 8)),
        *(Element(f"s{8 * size}", np.dtype(f"i{size}")) for size in (1, 2, 4, 8)),
        *(Element(f"f{8 * size}", np.dtype(f"f{size}"), is_float=True) for size in (2, 4, 8)),
        Element("bf16", np.dtype(ml_dtypes.bfloat16), is_float=True),
        Element("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), is_float=True),
        Element("e5m2", np.dtype(ml_dtypes.float8_e5m2), is_float=True),
        Element("unorm8", np.dtype("u1"), scale=255),
        Element("unorm10", np.dtype("u2"), scale=1023),
        Element("unorm16", np.dtype("u2"), scale=65535),
        Element("snorm8", np.dtype("i1"), scale=127),
        Element("snorm16", np.dtype("i2"), scale=32767),
    )
}
