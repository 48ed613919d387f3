"""`CUarray_format` codes, and images in them."""

from dataclasses import dataclass

import numpy as np

from pytest_d4r.launch.blobs import Array
from pytest_d4r.launch.elements import ELEMENTS, Element

_PACKED_SHIFTS = np.array([0, 10, 20, 30], np.uint32)


def unpack_10_bits(words: Array) -> Array:
    """The four channels of packed texels, along a last axis that had one word."""
    return ((words >> _PACKED_SHIFTS) & 1023).astype(np.uint16)


@dataclass(frozen=True)
class TexelFormat:
    code: int
    element: Element
    channels: int | None = None  # None where the array's descriptor chooses
    stand_in: int | None = None  # an integer format with the same bytes

    @property
    def is_packed(self) -> bool:
        return self.element.name == "unorm10"


_PLAIN = {1: "u8", 2: "u16", 3: "u32", 8: "s8", 9: "s16", 10: "s32", 16: "f16", 32: "f32"}
_NORMALIZED = {192: ("unorm8", 1), 195: ("unorm16", 2), 198: ("snorm8", 8), 201: ("snorm16", 9)}

FORMATS = {
    **{code: TexelFormat(code, ELEMENTS[name]) for code, name in _PLAIN.items()},
    80: TexelFormat(80, ELEMENTS["unorm10"], 4),
    **{
        first + step: TexelFormat(first + step, ELEMENTS[name], channels, stand_in)
        for first, (name, stand_in) in _NORMALIZED.items()
        for step, channels in enumerate((1, 2, 4))
    },
}


@dataclass(frozen=True)
class ImageShape:
    width: int
    height: int
    channels: int
    format: TexelFormat

    @property
    def texel_bytes(self) -> int:
        return 4 if self.format.is_packed else self.channels * self.format.element.size

    @property
    def row_bytes(self) -> int:
        return self.width * self.texel_bytes

    @property
    def size(self) -> int:
        return self.height * self.row_bytes

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels} {self.format.element.name}"

    def texels(self, raw: Array) -> Array:
        """Bytes as a (height, width, channels) array of stored values."""
        if self.format.is_packed:
            return unpack_10_bits(raw.view(np.uint32).reshape(self.height, self.width, 1))
        return raw.view(self.format.element.dtype).reshape(self.height, self.width, self.channels)

    def raw(self, texels: Array) -> Array:
        """The inverse of `texels`."""
        if self.format.is_packed:
            texels = np.bitwise_or.reduce((texels & 1023).astype(np.uint32) << _PACKED_SHIFTS, -1)
        return np.ascontiguousarray(texels).reshape(-1).view(np.uint8)
