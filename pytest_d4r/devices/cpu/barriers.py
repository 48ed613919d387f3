"""The sixteen barriers of each block in a batch."""

import numpy as np

from pytest_d4r.devices.cpu.batch import Batch, Lanes
from pytest_d4r.devices.cpu.flow import BARRIERS_IN_A_BLOCK, Barrier
from pytest_d4r.devices.cpu.lanes import WARP
from pytest_d4r.devices.cpu.stamps import Race
from pytest_d4r.model import Array
from pytest_d4r.support.text import counted


class Barriers:
    """Hardware counts warps. So a lane counts as its share of the live lanes of its warp."""

    def __init__(self, batch: Batch, alive: Array) -> None:
        self._batch = batch
        self._alive = alive
        self._waiting = np.zeros(batch.size, bool)
        self._key = np.zeros(batch.size, np.int64)  # a lane's barrier, counted across the batch
        self._needed = np.zeros(batch.size, np.int64)  # threads, or 0 for the whole block
        self._vote = np.zeros(batch.size, bool)
        self._passed = np.zeros(batch.blocks * BARRIERS_IN_A_BLOCK)  # by `bar.arrive`
        # For each barrier, as the last `release` found them.
        self._voters = self._ayes = np.zeros(0, np.int64)

    def _shares(self, ids: Array) -> Array:
        shares: Array = WARP / self._alive.reshape(-1, WARP).sum(axis=1)[ids // WARP]
        return shares

    def arrive(self, lanes: Lanes, barrier: Barrier) -> None:
        number = barrier.number(lanes)
        if (bad := number >= BARRIERS_IN_A_BLOCK).any():
            raise lanes.fault(bad, f"there is no barrier {number.max()}")
        key = lanes.block * BARRIERS_IN_A_BLOCK + number
        ids = lanes.ids
        needed = lanes.spread(barrier.threads(lanes)) if barrier.threads else np.zeros(1, np.uint32)
        if (bad := needed % WARP != 0).any():
            threads = counted(int(needed[bad][0]), "thread")
            raise lanes.fault(bad, f"a barrier counts whole warps, not {threads}")
        if self._batch.memory.races and barrier.threads:
            self._check_room(ids, key, needed)
            self._batch.memory.races.ordering.arrive(ids, key)
        if not barrier.waits:
            np.add.at(self._passed, key, self._shares(ids))
            return
        self._waiting[ids] = True
        self._key[ids] = key
        self._needed[ids] = needed
        if barrier.reduction:
            self._vote[ids] = barrier.reduction.vote(lanes)

    def _check_room(self, ids: Array, key: Array, needed: Array) -> None:
        """With more arrivals than a barrier counts, the schedule decides which warps meet."""
        waiting = np.flatnonzero(self._waiting)
        keys = np.concatenate([self._key[waiting], key])
        shares = self._shares(np.concatenate([waiting, ids]))
        arrived = (self._passed + np.bincount(keys, shares, len(self._passed)))[key]
        if (bad := (needed != 0) & (arrived > needed + 0.5)).any():
            first = bad.argmax()
            raise Race(
                int(ids[first]),
                f"a race: {arrived[first]:.0f} threads can be at this barrier at once, "
                f"and it counts {needed[first]}",
            )

    def release(self) -> Array:
        """Whether each lane may now go on."""
        ids = np.flatnonzero(self._waiting)
        key = self._key[ids]
        count = len(self._passed)
        arrived = self._passed + np.bincount(key, self._shares(ids), count)
        live_warps = self._alive.reshape(self._batch.blocks, -1, WARP).any(axis=2).sum(axis=1)
        needed = np.where(
            self._needed[ids], self._needed[ids], live_warps[key // BARRIERS_IN_A_BLOCK] * WARP
        )
        done = arrived[key] > needed - 0.5  # shares are fractions, so their sums are not exact
        self._passed[key[done]] = 0
        self._waiting[ids[done]] = False
        self._voters = np.bincount(key, minlength=count)
        self._ayes = np.bincount(key[self._vote[ids]], minlength=count)
        if races := self._batch.memory.races:
            is_counted = self._needed[ids] != 0
            races.ordering.leave(ids[done & is_counted], key[done & is_counted])
            races.sync_blocks(np.unique(key[done & ~is_counted] // BARRIERS_IN_A_BLOCK))
        released = np.zeros(self._batch.size, bool)
        released[ids[done]] = True
        return released

    def outcome(self, ids: Array, reduction: str) -> Array:
        """Of `bar.red`, for lanes that the last `release` let go."""
        ayes = self._ayes[self._key[ids]]
        voters = self._voters[self._key[ids]]
        outcomes: dict[str, Array] = {
            "popc": ayes.astype(np.uint32),
            "and": ayes == voters,
            "or": ayes > 0,
        }
        return outcomes[reduction]
