"""Stretches of memory, and the accesses that reach them."""

from typing import NamedTuple

import numpy as np

from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import align_up

_WIDEST = 32  # bytes in one access


class Part(NamedTuple):
    """A named stretch of a region."""

    name: str
    start: int
    size: int

    def distance(self, offset: int) -> int:
        return max(self.start - offset, offset - (self.start + self.size - 1), 0)


class MemoryRegion:
    """`size` bytes, once or for each of several owners (blocks or lanes)."""

    def __init__(
        self,
        name: str,
        size: int,
        owners: int = 1,
        *,
        writable: bool = True,
        is_shared: bool = False,
        is_local: bool = False,
    ) -> None:
        self.name = name
        self.size = size
        self.writable = writable
        self.is_shared = is_shared
        self.is_local = is_local
        # So that the bytes can be viewed as items of any access's size.
        self.stride = align_up(max(size, 1), _WIDEST)
        self.rows = np.zeros((owners, self.stride), np.uint8)
        self.data = self.rows.reshape(-1)
        # Whether `malloc` has given out each byte of the heap, or whether it lies in a part.
        self.in_use: Array | None = None
        self.parts: list[Part] = []

    def divide(self, parts: list[Part]) -> None:
        """What lies between them is out of bounds."""
        self.parts = parts
        self.in_use = np.zeros(self.size, bool)
        for part in parts:
            self.in_use[part.start : part.start + part.size] = True

    def describe(self, offset: int) -> str:
        parts = self.parts or [Part(self.name, 0, self.size)]
        nearest = min(parts, key=lambda part: part.distance(offset))
        return f"byte {offset - nearest.start:,} of {nearest.name}, which has {nearest.size:,}"

    def holding(self, content: Array, at: int = 0) -> "MemoryRegion":
        self.data[at : at + content.size] = content
        return self


class Access(NamedTuple):
    positions: Array | slice  # the lanes that reach this region
    region: MemoryRegion
    indices: Array  # in units of the access's size
