"""Bytes that stay in their file until somebody looks at them."""

import mmap
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Blob:
    size: int
    path: Path | None = None
    content: bytes = field(default=b"", repr=False)

    @classmethod
    def of(cls, data: bytes | Array) -> "Blob":
        content = data if isinstance(data, bytes) else data.tobytes()
        return cls(len(content), content=content)

    @cached_property
    def array(self) -> Array:
        """A read-only uint8 view."""
        if self.path is None or self.size == 0:
            return np.frombuffer(self.content, np.uint8)
        with self.path.open("rb") as stream:
            mapped = mmap.mmap(stream.fileno(), self.size, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.uint8)

    def read_ahead(self) -> None:
        """Touches every page, so that a later reader does not wait for them."""
        self.array[:: mmap.PAGESIZE].sum()

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the mapping behind: a worker opens the file itself.
        return Blob, (self.size, self.path, self.content)
