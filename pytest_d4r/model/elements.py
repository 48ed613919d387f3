"""The number types that outputs are compared in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pytest_d4r.model.blobs import Array

_FROM_ML_DTYPES = {"bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


@dataclass(frozen=True)
class Element:
    name: str
    kind: str  # NumPy's: u, i or f
    size: int
    scale: int = 1  # the stored integer that stands for 1.0 in a normalized type

    def __reduce__(self) -> tuple[Any, ...]:
        return Element, (self.name, self.kind, self.size, self.scale)  # without the cached table

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.name not in _FROM_ML_DTYPES:
            return np.dtype(f"{self.kind}{self.size}")
        import ml_dtypes  # it can take longer to import than all else together

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _FROM_ML_DTYPES[self.name]))
        return dtype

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
        a = self._rank(first)
        b = self._rank(second)
        distance: Array = (np.maximum(a, b) - np.minimum(a, b)).view(self.bits)
        return distance

    def _rank(self, bits: Array) -> Array:
        """Integers in the order of the values, in which neighbours are 1 apart and -0 is 0."""
        if not self.is_float:
            return bits.view(self.dtype)
        signed = bits.view(f"i{self.size}")
        magnitude_mask = np.iinfo(signed.dtype).max
        sign = signed >> (8 * self.size - 1)  # -1 where it is negative, and otherwise 0
        # `(x ^ -1) + 1` is `-x`, so this negates the negative ones with no branch.
        rank: Array = ((signed & magnitude_mask) ^ sign) - sign
        return rank

    def show(self, bits: int) -> str:
        stored = np.array([bits], self.bits)
        if self.is_float or self.scale != 1:
            digits = 17 if self.size == 8 else 9  # enough to tell any two apart
            value = f"{self.values(stored)[0]:.{digits}g}"
        else:
            value = str(stored.view(self.dtype)[0])
        return f"{value} (0x{bits:0{2 * self.size}x})"


ELEMENTS = {
    element.name: element
    for element in (
        *(Element(f"u{8 * size}", "u", size) for size in (1, 2, 4, 8)),
        *(Element(f"s{8 * size}", "i", size) for size in (1, 2, 4, 8)),
        *(Element(f"f{8 * size}", "f", size) for size in (2, 4, 8)),
        Element("bf16", "f", 2),
        Element("e4m3", "f", 1),
        Element("e5m2", "f", 1),
        Element("unorm8", "u", 1, scale=255),
        Element("unorm10", "u", 2, scale=1023),
        Element("unorm16", "u", 2, scale=65535),
        Element("snorm8", "i", 1, scale=127),
        Element("snorm16", "i", 2, scale=32767),
    )
}
