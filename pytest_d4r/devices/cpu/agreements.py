"""The race check on plain stores of one value to one cell, by threads that nothing orders.

They are no race, as when every block writes the same table. But the cell keeps only the last of
them. A load needs just one of them in its past, and a change of the value needs them all.
"""

from collections import deque
from functools import cached_property

import numpy as np

from pytest_d4r.devices.cpu.access_kinds import AccessKind
from pytest_d4r.devices.cpu.lanes import WARP, Blocks
from pytest_d4r.devices.cpu.shadows import Mark
from pytest_d4r.devices.cpu.stamps import TIME, Accessors, History
from pytest_d4r.model import Array

_MOST_KEPT = 128  # of 16 bytes for each lane


class _Stores:
    """Those of one instruction, or those that it displaced."""

    def __init__(self, who: Accessors, lane_count: int) -> None:
        self.shadow = who.shadow
        self._cell_bytes = who.shadow.cell_bytes
        self._lane_count = lane_count
        self._keys = who.cells.astype(np.int64) * lane_count + who.ids
        self._stamps = who.stamps

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self._keys)

    def first_from(self, cells: Array, lanes: Array) -> Array:
        """For each cell, the stamp of the first storing lane from that one on, or zero."""
        own_cells = cells.astype(np.int64) * self.shadow.cell_bytes // self._cell_bytes
        wanted = own_cells * self._lane_count + lanes
        found = self._order.take(self._keys.searchsorted(wanted, sorter=self._order), mode="clip")
        is_same_cell = self._keys[found] // self._lane_count == own_cells
        return np.where(is_same_cell, self._stamps[found], 0)


class Agreements:
    """Of one batch."""

    def __init__(self, history: History, batch: Blocks) -> None:
        self._history = history
        self._batch = batch
        self._kept: deque[_Stores] = deque(maxlen=_MOST_KEPT)

    def add(self, who: Accessors, positions: Array, stamps: Array) -> None:
        """At these positions, `stamps` are of stores of the value that the cell now has."""
        lanes = self._history.lanes_of(stamps[positions])
        agreed = Accessors(
            ids=lanes,
            stamps=stamps[positions],
            kind=AccessKind.EARLIER_STORE,
            shadow=who.shadow,
            cells=who.cells[positions],
        )
        self._history.record(agreed, time=0)  # the stamps have their times
        who.shadow.of(Mark.LAST_CHANGE)  # which is kept from now on
        in_batch = (lanes >= 0) & (lanes < self._batch.size)
        if in_batch.any():
            self._kept.append(_Stores(agreed.at(in_batch), self._batch.size))

    def changed(self, who: Accessors, changes: Array | slice) -> None:
        if Mark.LAST_CHANGE in who.shadow.stamps:
            who.shadow.of(Mark.LAST_CHANGE)[0][who.cells[changes]] = self._history.now

    def without_agreed(self, who: Accessors, positions: Array) -> Array:
        """Of these loads, those that have no store of the cell's value in their past."""
        for stores in reversed(self._kept):
            if stores.shadow is who.shadow and positions.size:
                positions = positions[~self._follow_one_of(who.at(positions), stores)]
        return positions

    def _follow_one_of(self, who: Accessors, stores: _Stores) -> Array:
        """Tries the store of the lane itself, the first of its warp, and the first of its block."""
        changed_at = who.shadow.highest(Mark.LAST_CHANGE, who.cells)
        follows = np.zeros(len(who.ids), bool)
        for group_size in (1, WARP, self._batch.block_lanes):
            stamps = stores.first_from(who.cells, who.ids // group_size * group_size)
            is_past = (stamps != 0) & ((stamps & TIME) >= changed_at)
            is_past[self._history.unordered(who, stamps, is_past)] = False
            follows |= is_past
        return follows
