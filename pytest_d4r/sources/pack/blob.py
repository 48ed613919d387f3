"""A file in a version 2 pack."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pytest_d4r.model.blobs import BLOCK_BYTES, Array, Blob, block_count
from pytest_d4r.sources.pack.frames import PackFile, blaming
from pytest_d4r.sources.pack.layout import PIECE, Piece
from pytest_d4r.support.threads import map_slices

_THREAD_STEP = 2 * BLOCK_BYTES
_DIGESTS = np.dtype([("place", "V24"), ("digest", "V16")])  # a table, as `PIECE` lays it out


@dataclass(frozen=True)
class PackedBlob(Blob):
    """Blocks are unpacked when they are read, and each is checked against its digest."""

    size: int
    table: bytes = field(repr=False)
    pack: PackFile = field(compare=False, repr=False)
    name: str = field(compare=False)

    @cached_property
    def digests(self) -> tuple[bytes, ...]:
        return tuple(np.frombuffer(self.table, _DIGESTS)["digest"].tolist())

    @cached_property
    def array(self) -> Array:
        array = np.empty(self.size, np.uint8)
        map_slices(lambda part: self.read_into(array[part], part.start), self.size, _THREAD_STEP)
        array.flags.writeable = False
        return array

    def read_into(self, target: Array, start: int = 0) -> None:
        stop = start + target.size
        with blaming(f"{self.pack.path}/{self.name}"):
            for number in range(start // BLOCK_BYTES, block_count(stop)):
                piece = Piece(*PIECE.unpack_from(self.table, number * PIECE.size))
                block = np.frombuffer(self.pack.contents(piece), np.uint8)
                first = number * BLOCK_BYTES
                wanted = block[max(start - first, 0) : stop - first]
                target[max(first - start, 0) :][: wanted.size] = wanted

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the unpacked bytes behind.
        return PackedBlob, (self.size, self.table, self.pack, self.name)
