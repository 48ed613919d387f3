"""What an instruction works on: the registers of some lanes, and the state of their batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu.images import Images
from pytest_d4r.devices.cpu.lanes import Blocks, LaneSet
from pytest_d4r.devices.cpu.memory import Memory
from pytest_d4r.devices.cpu.runtime import Runtime
from pytest_d4r.model import Array

# A slot is a register's number times this, plus its size in bytes, or 0 for a predicate. Being a
# plain integer makes it a cheap key, and its size needs no table.
SLOT_STEP = 16
# No register has the number 0, so its slots hold the state that instructions do not name.
CARRY = 0  # the flag that `.cc` sets
STACK_TOP = 4  # where the running function's stack pointer started
STACK_POINTER = 8
_STORED: dict[int, np.dtype[Any]] = {
    0: np.dtype(bool),
    **{size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
}


@dataclass(eq=False, kw_only=True)
class Batch(Blocks):
    """Blocks that run together, with all that their instructions can reach."""

    memory: Memory
    images: Images
    runtime: Runtime
    clock: int = 0


class Lanes(LaneSet, dict[int, Array]):
    """Registers by slot, with a value for each lane in `ids`, or one value that all share.

    A subset fetches registers from its parent as they are read, so no instruction ever sees an
    idle lane. Arrays are never changed in place, so registers can share them.
    """

    batch: Batch

    def __init__(self, batch: Batch, ids: Array, frame: int = 0) -> None:
        LaneSet.__init__(self, batch, ids)
        self.memory = batch.memory
        self.frame = frame  # where the running function's local memory starts
        self.recent: dict[object, Any] = {}  # what instructions have worked out from registers
        self._parent: tuple[Lanes, Array] | None = None
        self._fetched: dict[int, Array] = {}

    def subset(self, positions: Array) -> "Lanes":
        part = Lanes(self.batch, self.ids.take(positions), self.frame)
        part._parent = self, positions
        return part

    def __missing__(self, slot: int) -> Array:
        if self._parent is None:
            return np.zeros(1, _STORED[slot % SLOT_STEP])
        parent, positions = self._parent
        value = parent[slot]
        if len(value) != 1:
            value = value.take(positions)
        self[slot] = self._fetched[slot] = value
        return value

    def write_back(self) -> None:
        """Gives the parent the registers that this subset has set."""
        if self._parent is None:
            return
        parent, positions = self._parent
        for slot, value in self.items():
            if self._fetched.get(slot) is not value:
                stored = _STORED[slot % SLOT_STEP]
                merged = np.empty(parent.count, stored)
                merged[:] = parent[slot].view(stored)
                merged[positions] = value.view(stored)
                parent[slot] = merged


Reader = Callable[[Lanes], Any]
Writer = Callable[[Lanes, Any], None]
