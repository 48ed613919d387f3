"""Exchanges between the lanes of a warp."""

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.lanes import LANE_NUMBERS
from pytest_d4r.devices.cpu.rules import (
    REDUCTIONS,
    Decoder,
    Opcode,
    Operation,
    Rule,
    RuleKind,
    select,
)
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import Instruction

_SHUFFLE_MODES = ("up", "down", "bfly", "idx")


def _with_members(op: Opcode, result: str, operands: str, function: Operation) -> Rule:
    """Without `.sync`, as before sm_70, it acts on whichever lanes are there."""
    if op.take("sync"):
        return Rule(result, f"{operands} b32", function, RuleKind.MEMBERS)
    return Rule(
        result, operands, lambda lanes, *rest: function(lanes, *rest, lanes.present), RuleKind.LANES
    )


def shuffle_mode(shuffle: Instruction) -> str:
    return next(word for word in shuffle.opcode.split(".") if word in _SHUFFLE_MODES)


def source_lane(mode: str, lane: Array, distance: Array, bounds: Array) -> tuple[Array, Array]:
    """The lane that each one reads, and whether that is in range. If not, it reads itself.

    The second byte of `bounds` marks the bits of a lane's number that name its segment of the
    warp. The first byte is the limit within a segment.
    """
    distance = distance & 31
    segment = (bounds >> 8) & 31
    limit = (lane & segment) | (bounds & 31 & ~segment)
    if mode == "up":
        source = lane - distance
    elif mode == "down":
        source = lane + distance
    elif mode == "bfly":
        source = lane ^ distance
    else:
        source = (lane & segment) | (distance & ~segment)
    inside = source >= limit if mode == "up" else source <= limit
    return select(inside, source, lane), inside


def _shuffle(op: Opcode) -> Rule:
    mode = op.choose(_SHUFFLE_MODES)

    def run(lanes: Lanes, a: Array, b: Array, c: Array, members: Array) -> tuple[Array, Array]:
        # Where all warps shuffle alike, the sources are worked out for just one.
        is_alike = len(b) == len(c) == 1 and lanes.are_whole_warps
        lane = (LANE_NUMBERS if is_alike else lanes.lane).view(np.int32)
        source, inside = source_lane(mode, lane, distance=b, bounds=c)
        table = lanes.by_warp(a)
        if is_alike:
            return table.take(source, axis=1).reshape(-1), np.tile(inside, len(table))
        return table[lanes.warp, source], inside

    op.choose(("b32",))
    return _with_members(op, result="b32|pred", operands="b32 s32 s32", function=run)


def _vote(op: Opcode) -> Rule:
    mode = op.choose(("all", "any", "uni", "ballot"))

    def run(lanes: Lanes, a: Array, members: Array) -> Array:
        ayes = lanes.ballot(a) & members
        voters = lanes.present & members
        if mode == "ballot":
            return ayes
        outcomes: dict[str, Array] = {
            "all": ayes == voters,
            "any": ayes != 0,
            "uni": (ayes == voters) | (ayes == 0),
        }
        return outcomes[mode]

    result = op.choose(("b32",) if mode == "ballot" else ("pred",))
    return _with_members(op, result=result, operands="pred", function=run)


def _match(op: Opcode) -> Rule:
    def peers(lanes: Lanes, a: Array, members: Array) -> Array:
        equal = lanes.by_warp(a)[lanes.warp] == a[:, None]
        masks = np.packbits(equal, bitorder="little").view(np.uint32)
        same: Array = masks & lanes.present & members
        return same

    def unanimous(lanes: Lanes, a: Array, members: Array) -> tuple[Array, Array]:
        voters = lanes.present & members
        agree = peers(lanes, a, members) == voters
        return voters * agree, agree  # the mask is zero unless all agree

    name = op.choose(("b32", "b64"))
    if op.choose(("any", "all")) == "any":
        return _with_members(op, result="b32", operands=name, function=peers)
    return _with_members(op, result="b32|pred", operands=name, function=unanimous)


def _reduce(op: Opcode) -> Rule:
    combine = REDUCTIONS[op.choose(REDUCTIONS)]
    name = op.choose(("s32", "u32", "b32"))

    def run(lanes: Lanes, a: Array, members: Array) -> Array:
        voters = lanes.present & members
        is_counted = ((voters[:, None] >> LANE_NUMBERS) & 1) == 1
        # In the other reductions, a lane's own value can be repeated without harm.
        neutral = 0 if combine in (np.add, np.bitwise_xor) else a[:, None]
        terms = np.where(is_counted, lanes.by_warp(a)[lanes.warp], neutral)
        result: Array = combine.reduce(terms, axis=1, dtype=a.dtype)
        return result

    return _with_members(op, result=name, operands=name, function=run)


def _warp_barrier(op: Opcode) -> Rule:
    op.choose(("warp",))
    return _with_members(op, result="", operands="", function=lambda *_: None)


DECODERS: dict[str, Decoder] = {
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "bar": _warp_barrier,
    "activemask": lambda op: Rule(
        op.choose(("b32",)), "", lambda lanes: lanes.present, RuleKind.LANES
    ),
}
