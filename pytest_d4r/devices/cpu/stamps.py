"""Who made an access and when, in one integer.

From the top, a stamp is the block, the number of barriers that the block has passed, the thread,
and the time. Zero stands for no access.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu.access_kinds import AccessKind
from pytest_d4r.devices.cpu.lanes import Blocks, LaneFault, coordinates
from pytest_d4r.devices.cpu.ordering import Ordering
from pytest_d4r.devices.cpu.shadows import Shadow, Span
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Array
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.syntax import Instruction

_TIME_BITS = 28
_THREAD_BITS = 10
_EPOCH_SHIFT = _TIME_BITS + _THREAD_BITS
_STAMP_BITS = 63
TIME = (1 << _TIME_BITS) - 1
_THREAD = (1 << _THREAD_BITS) - 1


class Race(LaneFault):
    """As the scheduler sees it, before it adds the line and the thread."""


class Accessors(NamedTuple):
    """The lanes of one access, their stamps but for the time, and a cell that each reaches."""

    ids: Array
    stamps: Array
    kind: AccessKind
    shadow: Shadow
    cells: Array

    def at(self, chosen: Array) -> "Accessors":
        return self._replace(
            ids=self.ids[chosen], stamps=self.stamps[chosen], cells=self.cells[chosen]
        )

    def fault(self, position: int, problem: str) -> Race:
        return Race(int(self.ids[position]), problem)

    def place(self, position: int) -> str:
        region = self.shadow.region
        byte = self.cells[position] * self.shadow.cell_bytes % region.stride
        return f"byte {byte:,} of {region.name}"


class WholeAccess(NamedTuple):
    """As `Accessors`, but each lane reaches `size` bytes, which may be several cells."""

    ids: Array
    stamps: Array
    time: int
    kind: AccessKind
    shadow: Shadow
    indices: Array  # in units of `size`
    size: int
    span: Span

    def at(self, chosen: Array) -> "WholeAccess":
        return self._replace(
            ids=self.ids[chosen], stamps=self.stamps[chosen], indices=self.indices[chosen]
        )

    def by_cell(self) -> Iterator[Accessors]:
        for cells in self.shadow.cells(self.indices, self.size):
            yield Accessors(
                ids=self.ids, stamps=self.stamps, kind=self.kind, shadow=self.shadow, cells=cells
            )


class Kept(NamedTuple):
    """For each accessor, the stamp of an earlier access to its cell, if there was one."""

    stamps: Array
    is_used: Array


class History:
    """Makes and reads the stamps of one launch."""

    def __init__(self, parsed: ParsedModule, first: Blocks) -> None:
        self._parsed = parsed
        block_bits = prod(first.launch.grid).bit_length()
        if block_bits > _STAMP_BITS - _EPOCH_SHIFT:
            raise DeviceError("the grid has too many blocks to be checked for races")
        self._block_shift = _STAMP_BITS - block_bits
        self._last_epoch = (1 << (self._block_shift - _EPOCH_SHIFT)) - 1
        # With these bits inverted, the highest stamp is that of the lowest block and thread.
        self._inverted = (((1 << block_bits) - 1) << self._block_shift) | (_THREAD << _TIME_BITS)
        self._instructions: list[Instruction] = []  # by time, from 1
        self.ordering = Ordering(first, None)

    def start_batch(self, batch: Blocks) -> None:
        self._batch = batch
        self.ordering = Ordering(batch, self.ordering)
        blocks = (np.arange(batch.blocks) + batch.first_block) << self._block_shift
        threads = np.arange(batch.block_lanes) << _TIME_BITS
        self._stamps = (blocks[:, None] | threads).reshape(-1)
        self._epochs = np.zeros(batch.blocks, np.int64)

    def sync_blocks(self, blocks: Array | slice) -> None:
        self.ordering.sync_blocks(blocks)
        # Once the count stands still, older stamps only go the slow way through `Ordering`.
        step = (self._epochs[blocks] < self._last_epoch).astype(np.int64)
        self._epochs[blocks] += step
        self._stamps.reshape(self._batch.blocks, -1)[blocks] += step[:, None] << _EPOCH_SHIFT

    @property
    def now(self) -> int:
        return self.ordering.now

    @property
    def running(self) -> Instruction:
        return self._instructions[-1]

    def advance(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)
        self.ordering.now = len(self._instructions)
        if self.ordering.now > TIME:
            raise DeviceError("the launch is too long to be checked for races")

    def instruction_at(self, time: int) -> Instruction:
        return self._instructions[time - 1]

    def stamps_of(self, ids: Array) -> Array:
        """Without a time."""
        stamps: Array = self._stamps.take(ids)
        return stamps

    def lanes_of(self, stamps: Array) -> Array:
        """Those of another batch lie outside this one's."""
        blocks, threads, _ = self._fields(stamps)
        lanes: Array = (blocks - self._batch.first_block) * self._batch.block_lanes + threads
        return lanes

    def record(self, who: Accessors, time: int) -> None:
        stamps = who.stamps + time
        if who.kind is AccessKind.STORE:
            who.shadow.of(who.kind)[0][who.cells] = stamps
            return
        highest, lowest = who.shadow.of(who.kind)
        np.maximum.at(highest, who.cells, stamps)
        stamps ^= self._inverted
        np.maximum.at(lowest, who.cells, stamps)

    def kept(self, who: Accessors, kind: AccessKind) -> Iterator[Kept]:
        """The highest threads' stamps of a kind, and then the lowest threads' if they differ."""
        if kind not in who.shadow.stamps:
            return
        highest = who.shadow.highest(kind, who.cells)
        is_used = highest != 0
        if not is_used.any():
            return
        yield Kept(highest, is_used)
        if kind is not AccessKind.STORE:
            lowest = who.shadow.of(kind)[1].take(who.cells, mode="clip")
            lowest ^= self._inverted
            if (is_used & (lowest != highest)).any():
                yield Kept(lowest, is_used)

    def are_from_other_blocks(self, who: Accessors, earlier: Array) -> Array:
        others: Array = (earlier ^ who.stamps) >= (1 << self._block_shift)
        return others

    def unordered(self, who: Accessors, earlier: Array, is_used: Array) -> Array:
        """Positions among the accessors."""
        # The highest bit that differs tells the usual cases: only the time, or a barrier between.
        differences = earlier ^ who.stamps
        doubtful = (differences > TIME) & (differences < (1 << _EPOCH_SHIFT))
        doubtful |= differences >= (1 << self._block_shift)
        doubtful &= is_used
        positions = np.flatnonzero(doubtful)
        if not positions.size:
            return positions
        blocks, threads, times = self._fields(earlier[positions])
        ordered = self.ordering.precedes(
            who.ids[positions], blocks=blocks, threads=threads, times=times
        )
        unordered: Array = positions[~ordered]
        return unordered

    def _fields(self, stamps: Array) -> tuple[Array, Array, Array]:
        """Blocks, threads and times."""
        return stamps >> self._block_shift, (stamps >> _TIME_BITS) & _THREAD, stamps & TIME

    def describe(self, stamp: int) -> str:
        block, thread, time = (int(field[0]) for field in self._fields(np.array([stamp])))
        launch = self._batch.launch
        instruction = self.instruction_at(time)
        return (
            f"block {coordinates(block, launch.grid)}, thread {coordinates(thread, launch.block)} "
            f"at line {instruction.line} ({self._parsed.statement(instruction)})"
        )

    def race(self, who: Accessors, position: int, kind: AccessKind, earlier: Array) -> Race:
        return who.fault(
            position,
            f"a race on {who.place(position)}: nothing orders this {who.kind.value} "
            f"and the {kind.value} of {self.describe(int(earlier[position]))}",
        )
