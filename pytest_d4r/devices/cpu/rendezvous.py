"""Warp instructions whose lanes arrive at different times, or by different paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.flow import Collective
from pytest_d4r.devices.cpu.lanes import WARP
from pytest_d4r.devices.cpu.rules import Rule, RuleKind
from pytest_d4r.devices.cpu.stamps import Race
from pytest_d4r.model import Array

Party = tuple[Lanes, Collective]


def _check_membership(lanes: Lanes, members: Array) -> None:
    if (is_left_out := ((members >> lanes.lane) & 1) == 0).any():
        first = is_left_out.argmax()
        raise Race(
            int(lanes.ids[first]),
            f"the result is not defined: the thread is not in its own mask, {members[first]:#010x}",
        )


def _apply(rule: Rule, lanes: Lanes, operands: list[Any]) -> Any:
    races = lanes.memory.races
    if races and rule.kind is RuleKind.MEMBERS:
        _check_membership(lanes, lanes.spread(operands[-1]))
    # A shuffle or a vote orders no memory. `bar.warp.sync`, which has no result, does.
    if races and rule.kind is RuleKind.MEMBERS and not rule.result:
        races.ordering.sync_warps(lanes, operands[-1])
    if not races or rule.kind is not RuleKind.WARP:
        return rule.function(lanes, *operands)
    # The warp as a whole loads or stores a matrix, so no one lane can be named for an element.
    races.ordering.sync_warps(lanes, None)
    result = rule.function(lanes, *operands)
    races.ordering.sync_warps(lanes, None)
    return result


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
