"""Where lanes wait for each other: at a block's sixteen barriers, and at warp instructions.

The lanes of a warp instruction can arrive at different times, or at different copies of it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu.batch import Batch, Lanes
from pytest_d4r.devices.cpu.flow import BARRIERS_IN_A_BLOCK, Barrier, Collective
from pytest_d4r.devices.cpu.lanes import WARP, Race
from pytest_d4r.devices.cpu.races.check import RaceCheck
from pytest_d4r.devices.cpu.rules import Rule, RuleKind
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
        if (races := self._batch.memory.races) and barrier.threads:
            self._check_room(races, ids, key, needed)
            races.ordering.arrive(ids, key)
        if not barrier.waits:
            np.add.at(self._passed, key, self._shares(ids))
            return
        self._waiting[ids] = True
        self._key[ids] = key
        self._needed[ids] = needed
        if barrier.reduction:
            self._vote[ids] = barrier.reduction.vote(lanes)

    def _check_room(self, races: RaceCheck, ids: Array, key: Array, needed: Array) -> None:
        """With more arrivals than a barrier counts, the schedule decides which warps meet."""
        waiting = np.flatnonzero(self._waiting)
        keys = np.concatenate([self._key[waiting], key])
        shares = self._shares(np.concatenate([waiting, ids]))
        arrived = (self._passed + np.bincount(keys, shares, len(self._passed)))[key]
        if (bad := (needed != 0) & (arrived > needed + 0.5)).any():
            first = bad.argmax()
            problem = (
                f"a race: {arrived[first]:.0f} threads can be at this barrier at once, "
                f"and it counts {needed[first]}"
            )
            races.report(Race(int(ids[first]), problem, kind="overfull_barrier"))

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


Party = tuple[Lanes, Collective]


def _check_membership(races: RaceCheck, lanes: Lanes, members: Array) -> None:
    if (is_left_out := ((members >> lanes.lane) & 1) == 0).any():
        first = is_left_out.argmax()
        problem = (
            f"the result is not defined: the thread is not in its own mask, {members[first]:#010x}"
        )
        races.report(Race(int(lanes.ids[first]), problem, kind="outside_own_mask"))


def _apply(rule: Rule, lanes: Lanes, operands: list[Any]) -> Any:
    races = lanes.memory.races
    if races and rule.kind is RuleKind.MEMBERS:
        _check_membership(races, lanes, lanes.spread(operands[-1]))
    # Of the warp instructions, only `bar.warp.sync` orders memory. It alone has no result.
    if races and rule.kind is RuleKind.MEMBERS and not rule.result:
        races.ordering.sync_warps(lanes, operands[-1])
    return rule.function(lanes, *operands)


def run_together(lanes: Lanes, collective: Collective) -> None:
    result = _apply(collective.rule, lanes, [read(lanes) for read in collective.operands])
    if collective.result:
        collective.result(lanes, result)


def complete(parties: Sequence[Party], alive: Array) -> list[Array]:
    """For each party, which lanes have all their live partners among the parties."""
    here = np.zeros_like(alive)
    for lanes, _ in parties:
        here[lanes.ids] = True
    absent = np.packbits(alive & ~here, bitorder="little").view(np.uint32)  # a mask for each warp
    answers = []
    for lanes, collective in parties:
        missing = absent.take(lanes.ids // WARP)
        if collective.rule.kind is RuleKind.MEMBERS:
            missing &= collective.operands[-1](lanes)
        answers.append(missing == 0)
    return answers


def run_across(parties: Sequence[Party]) -> None:
    """One exchange between lanes that stand at different copies of an instruction."""
    if len(parties) == 1:
        run_together(*parties[0])
        return
    ids = np.concatenate([lanes.ids for lanes, _ in parties])
    order = np.argsort(ids)
    first, collective = parties[0]
    union = Lanes(first.batch, ids[order])
    by_party = [[lanes.spread(read(lanes)) for read in own.operands] for lanes, own in parties]
    operands = [np.concatenate(each)[order] for each in zip(*by_party, strict=True)]
    result = _apply(collective.rule, union, operands)

    def share(value: Any, positions: Array) -> Any:
        if isinstance(value, tuple):
            return [share(each, positions) for each in value]
        return union.spread(value)[positions]

    for lanes, own in parties:
        if own.result:
            own.result(lanes, share(result, np.searchsorted(union.ids, lanes.ids)))
