"""The memory that a process's kernels can address, and the search for pointers into it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pytest_d4r.model import Array
from pytest_d4r.model.relocation import WORD

_SCAN_WORDS = 1 << 18  # at a time, so that the masks stay in cache


@dataclass(frozen=True)
class Extent:
    base: int
    size: int
    is_mapping: bool = False  # made by cuMemMap
    symbol: str = ""  # a variable of the kernel's module

    @property
    def end(self) -> int:
        return self.base + self.size


class AddressSpace:
    """Extents that do not overlap, by address."""

    def __init__(self, extents: Iterable[Extent] = ()) -> None:
        self.extents = list(extents)

    def add(self, extent: Extent) -> None:
        """What it overlaps is gone, as when its context was destroyed."""
        if extent.size:
            self.extents[self._overlap(extent.base, extent.end)] = [extent]

    def remove(self, base: int, size: int = 1) -> None:
        del self.extents[self._overlap(base, base + size)]

    def is_free(self, base: int, size: int) -> bool:
        return not self.extents[self._overlap(base, base + size)]

    def _overlap(self, start: int, end: int) -> slice:
        first = bisect_right(self.extents, start, key=lambda each: each.end)
        return slice(first, bisect_left(self.extents, end, key=lambda each: each.base))

    def joined(self) -> "AddressSpace":
        """A copy in which mappings that touch are one, as they are to the program."""
        extents: list[Extent] = []
        for extent in self.extents:
            last = extents[-1] if extents else None
            if last and last.is_mapping and extent.is_mapping and last.end == extent.base:
                extents[-1] = Extent(last.base, last.size + extent.size, is_mapping=True)
            else:
                extents.append(extent)
        return AddressSpace(extents)

    def find(self, address: int) -> Extent | None:
        """The extent that holds an address, or else the one that ends at it."""
        index = bisect_right(self.extents, address, key=lambda each: each.base) - 1
        if index >= 0 and address <= self.extents[index].end:
            return self.extents[index]
        return None

    def pointers_in(self, data: bytes) -> Iterator[tuple[int, Extent, int]]:
        """The offset, the target and the place in it of each aligned word that `find` knows."""
        if not self.extents:
            return
        words = words_of(data)
        bases = np.array([each.base for each in self.extents], np.uint64)
        sizes = np.array([each.size for each in self.extents], np.uint64)
        span = np.uint64(self.extents[-1].end) - bases[0]
        for first in range(0, words.size, _SCAN_WORDS):
            # Unsigned subtraction wraps, so one comparison checks both ends.
            near = first + np.flatnonzero(words[first : first + _SCAN_WORDS] - bases[0] <= span)
            owners = np.searchsorted(bases, words[near], side="right") - 1
            deltas = words[near] - bases[owners]
            inside = deltas <= sizes[owners]
            found = (each[inside].tolist() for each in (near, owners, deltas))
            for index, owner, delta in zip(*found, strict=True):
                yield index * WORD, self.extents[owner], delta


def words_of(data: bytes) -> Array:
    return np.frombuffer(data, "<u8", count=len(data) // WORD)
