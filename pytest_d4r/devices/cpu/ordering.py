"""Which earlier accesses of other threads happen before a thread's next one.

Time counts the memory instructions of a launch. Every array here holds a time up to which the
accesses of some threads are in the past of others.
"""

from functools import cached_property
from math import prod

import numpy as np

from pytest_d4r.devices.cpu.lanes import LANE_NUMBERS, WARP, WHOLE_WARP, Blocks, LaneSet
from pytest_d4r.model import Array


class Ordering:
    """Barriers are followed exactly. Fences are not matched with flags by their threads: what a
    thread has released is in the past of every thread that sees any later write to a flag."""

    def __init__(self, batch: Blocks, earlier: "Ordering | None") -> None:
        self._batch = batch
        self._block_warps = batch.block_lanes // WARP
        self.now: int = earlier.now if earlier else 0
        # For each thread of the launch, once any has released.
        self._released: Array | None = earlier._released if earlier else None
        self._released_to_block = np.zeros(batch.size, np.int32)
        # The same two for the batch, with the releases that no flag has followed yet.
        self._fenced = np.zeros(batch.size, np.int32)
        self._fenced_for_block = np.zeros(batch.size, np.int32)
        self._has_fenced = False
        # Until a release or a volatile store, there is nothing to acquire.
        self.has_published: bool = earlier.has_published if earlier else False
        self._acquired = np.zeros(batch.size, np.int32)  # the first time that a lane has not seen
        self._of_block = np.zeros(batch.blocks, np.int32)
        # A warp's row has a column for each warp of its block.
        self._of_warps = np.zeros((batch.size // WARP, self._block_warps), np.int32)
        self._at_barriers: dict[int, Array] = {}  # what the arrivals so far know, as such a row
        self._has_partial_syncs = False

    @cached_property
    def _of_lanes(self) -> Array:
        """A lane's row has a column for each lane of its warp."""
        self._has_partial_syncs = True
        return np.zeros((self._batch.size, WARP), np.int32)

    def precedes(self, ids: Array, *, blocks: Array, threads: Array, times: Array) -> Array:
        """Whether each access, by a thread of a block of the launch, is in the past of its lane."""
        batch = self._batch
        own_block = ids // batch.block_lanes
        own_thread = ids - own_block * batch.block_lanes  # much faster than `%`
        by_warps = self._of_warps.take((ids // WARP) * self._block_warps + threads // WARP)
        known = np.maximum(self._of_block.take(own_block), by_warps)
        if self._has_partial_syncs:
            in_warp = threads // WARP == own_thread // WARP
            known = np.maximum(known, self._of_lanes[ids, threads % WARP] * in_warp)
        in_block = blocks == own_block + batch.first_block
        ordered: Array = in_block & ((times <= known) | (threads == own_thread))
        if self._released is not None:
            is_released = times <= self._released[blocks * batch.block_lanes + threads]
            to_block = self._released_to_block[own_block * batch.block_lanes + threads]
            is_released |= in_block & (times <= to_block)
            ordered |= is_released & (times < self._acquired[ids])
        return ordered

    def sync_blocks(self, blocks: Array | slice) -> None:
        self._of_block[blocks] = self.now
        self._share_acquisitions(blocks, self._batch.block_lanes)

    def arrive(self, ids: Array, barriers: Array) -> None:
        """At a barrier for some of a block's warps. `barriers` numbers them across the batch."""
        warps, first = np.unique(ids // WARP, return_index=True)
        self._sync_whole_warps(warps)
        for warp, barrier in zip(warps.tolist(), barriers[first].tolist(), strict=True):
            row = self._of_warps[warp]
            self._at_barriers[barrier] = np.maximum(row, self._at_barriers.get(barrier, row))

    def leave(self, ids: Array, barriers: Array) -> None:
        warps, first = np.unique(ids // WARP, return_index=True)
        for warp, barrier in zip(warps.tolist(), barriers[first].tolist(), strict=True):
            row = self._of_warps[warp]
            np.maximum(row, self._at_barriers.get(barrier, row), out=row)
        for barrier in set(barriers[first].tolist()):
            self._at_barriers.pop(barrier, None)
        self._share_acquisitions(warps // self._block_warps, self._batch.block_lanes)

    def sync_warps(self, lanes: LaneSet, members: Array | None) -> None:
        if members is None or (members == WHOLE_WARP).all():
            firsts = lanes.ids[::WARP] if lanes.are_whole_warps else lanes.ids
            self._sync_whole_warps(firsts // WARP)
            return
        members = lanes.spread(members)
        warps = lanes.ids // WARP
        # A group is the lanes of one warp that name the same members: its key holds both.
        groups, group = np.unique((warps << WARP) | members, return_inverse=True)
        joined = np.zeros((len(groups), WARP), np.int32)
        np.maximum.at(joined, group, self._of_lanes[lanes.ids])
        is_member = ((groups[:, None] >> LANE_NUMBERS) & 1).astype(bool)
        joined[is_member] = self.now
        self._of_lanes[lanes.ids] = joined[group]
        self._share_acquisitions(warps, WARP)

    def _sync_whole_warps(self, warps: Array) -> None:
        self._of_warps[warps, warps % self._block_warps] = self.now
        self._share_acquisitions(warps, WARP)

    def _share_acquisitions(self, groups: Array | slice, size: int) -> None:
        if self.has_published:
            rows = self._acquired.reshape(-1, size)
            rows[groups] = rows[groups].max(axis=1, keepdims=True)

    def release(self, lanes: LaneSet, *, to_block: bool) -> None:
        """The lanes' own accesses, and all that are in their past, to their block or to all.

        No other thread can learn of it until the block next writes a flag.
        """
        batch = self._batch
        self.has_published = True
        self._has_fenced = True
        fenced = self._fenced_for_block if to_block else self._fenced
        warps = np.unique(lanes.ids // WARP)
        blocks = warps // self._block_warps
        by_warp = np.zeros((batch.blocks, self._block_warps), np.int32)
        past = np.maximum(self._of_warps[warps], self._of_block[blocks, None])
        np.maximum.at(by_warp, blocks, past)
        np.maximum(fenced, by_warp.repeat(WARP), out=fenced)
        if self._has_partial_syncs:
            np.maximum.at(fenced.reshape(-1, WARP), lanes.ids // WARP, self._of_lanes[lanes.ids])
        if not to_block:  # what the lanes have acquired within their blocks goes further
            seen = np.zeros(batch.blocks, np.int32)
            np.maximum.at(seen, lanes.block, self._acquired[lanes.ids] - 1)
            known = np.minimum(self._released_to_block, seen.repeat(batch.block_lanes))
            np.maximum(fenced, known, out=fenced)
        fenced[lanes.ids] = self.now

    def signal(self, ids: Array) -> None:
        """The lanes write a flag, which carries all that their blocks have released."""
        if not self._has_fenced:
            return
        batch = self._batch
        if self._released is None:
            self._released = np.zeros(prod(batch.launch.grid) * batch.block_lanes, np.int32)
        own = self._released[batch.first_block * batch.block_lanes :][: batch.size]
        blocks = np.unique(ids // batch.block_lanes)
        for released, fenced in (
            (own, self._fenced),
            (self._released_to_block, self._fenced_for_block),
        ):
            released.reshape(batch.blocks, -1)[blocks] = fenced.reshape(batch.blocks, -1)[blocks]

    def acquire(self, ids: Array, *, before: Array | int) -> None:
        self._acquired[ids] = np.maximum(self._acquired[ids], before)

    def acquired_until(self, ids: Array) -> Array:
        return self._acquired[ids]
