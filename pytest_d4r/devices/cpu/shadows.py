"""What the race check remembers of each cell of memory."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu.access_kinds import AccessKind
from pytest_d4r.devices.cpu.regions import MemoryRegion
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Array


class Mark(Enum):
    """One more stamp that a cell can keep."""

    LAST_SIGNAL = auto()  # the last atomic or volatile write
    LAST_WAIT = auto()  # the last access that waited on the cell
    LAST_CHANGE = auto()  # the time at which its value last changed
    COPY = auto()  # the asynchronous copy that has yet to land there


class Span(NamedTuple):
    """The bytes of a region from `start` up to `stop`."""

    start: int
    stop: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop


class Shadow:
    """Of one region. Its cells are as large as the smallest access so far.

    A cell keeps the stamp of its last plain store. Of each other kind of access since then it keeps
    two: those of the highest and of the lowest thread. If any access came from outside a block, a
    warp or a thread, then one of these two did.
    """

    def __init__(self, region: MemoryRegion, cell_bytes: int) -> None:
        self.cell_bytes = cell_bytes
        self.region = region
        # For most kinds: the highest stamps, and then the highest with block and thread inverted.
        self.stamps: dict[AccessKind | Mark, list[Array]] = {}
        # Around all plain stores that a later access might race with. Outside it, none is checked.
        self.stored: Span | None = None

    def note_store(self, span: Span) -> None:
        known = self.stored or span
        self.stored = Span(min(known.start, span.start), max(known.stop, span.stop))

    def of(self, kind: AccessKind | Mark) -> list[Array]:
        if kind not in self.stamps:
            count = 1 if kind is AccessKind.STORE or isinstance(kind, Mark) else 2
            self.stamps[kind] = [self._blank() for _ in range(count)]
        return self.stamps[kind]

    def highest(self, kind: AccessKind | Mark, cells: Array) -> Array:
        """Zero where a cell has none."""
        if kind not in self.stamps:
            return np.zeros(len(cells), np.int64)
        return self.stamps[kind][0].take(cells, mode="clip")

    def forget(self, cells: Array) -> None:
        for arrays in self.stamps.values():
            for stamps in arrays:
                stamps[cells] = 0

    def _blank(self) -> Array:
        try:
            return np.zeros(self.region.data.size // self.cell_bytes, np.int64)
        except MemoryError:
            raise DeviceError(
                f"{self.region.name} is too large to be checked for races in this machine's memory"
            ) from None

    def cells(self, indices: Array, size: int) -> Iterator[Array]:
        """The first cell of each access, then the second, and so on."""
        if size < self.cell_bytes:
            self._split(size)
        count = size // self.cell_bytes
        first = indices * count if count > 1 else indices
        yield first
        for step in range(1, count):
            yield first + step

    def _split(self, cell_bytes: int) -> None:
        parts = self.cell_bytes // cell_bytes
        self.cell_bytes = cell_bytes
        for arrays in self.stamps.values():
            for position, old in enumerate(arrays):
                used = np.flatnonzero(old)  # the other pages need never exist
                arrays[position] = self._blank()
                arrays[position].reshape(-1, parts)[used] = old[used, None]
