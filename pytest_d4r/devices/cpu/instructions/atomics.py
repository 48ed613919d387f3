"""`atom` and `red`. Lanes that share an address take their turns in the order of their numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.instructions import floats
from pytest_d4r.devices.cpu.instructions.moves import take_hints, take_space
from pytest_d4r.devices.cpu.lanes import LaneFault
from pytest_d4r.devices.cpu.memory import Place
from pytest_d4r.devices.cpu.regions import MemoryRegion
from pytest_d4r.devices.cpu.rules import (
    DTYPES,
    INTEGERS,
    REDUCTIONS,
    WORDS,
    Decoder,
    Opcode,
    Operation,
    Rule,
    RuleKind,
    packed,
    repeated,
    select,
)
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import FLOAT_TYPES

_OPERATIONS: dict[str, Operation] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: select(old == expected, new, old),
    "inc": lambda old, top: (old + 1) * (old < top),  # zero from `top` on
    "dec": lambda old, top: select((old == 0) | (old > top), top, old - 1),
}


def _float_sum(name: str, *, is_shared: bool) -> Operation:
    if name == "f64":
        return floats.double_operation("add", "rn")
    ftz = name == "f32" and not is_shared  # the ISA has only global memory flush denormals
    add = floats.narrow_operation("add", floats.format_of(name), "rn", ftz=ftz)
    return packed(add) if name.endswith("x2") else add


def _in_turn(cells: Array, indices: Array, update: Operation, values: list[Array]) -> Array:
    """Updates the cells, and returns what each lane saw. Round n serves the nth lane of each."""
    order = np.argsort(indices, kind="stable")
    indices = indices[order]
    values = [each[order] for each in values]
    firsts = np.flatnonzero(np.diff(indices, prepend=-1))
    lengths = np.diff(firsts, append=len(indices))
    seen = np.empty(len(indices), cells.dtype)
    if update is np.add:  # a contended counter would take a round for each lane
        before = np.cumsum(values[0], dtype=cells.dtype) - values[0]
        seen[order] = cells[indices] + before - before[firsts].repeat(lengths)
        np.add.at(cells, indices, values[0])
        return seen
    for turn in range(lengths.max()):
        now = firsts[lengths > turn] + turn
        old = cells[indices[now]]
        seen[order[now]] = old
        cells[indices[now]] = update(old, *(each[now] for each in values))
    return seen


def change(
    lanes: Lanes,
    place: Place,
    dtype: np.dtype[Any],
    update_in: Callable[[MemoryRegion], Operation],
    values: Sequence[Array],
) -> Array:
    """Each lane applies a function to its cell and its `values`. Returns what each one saw."""
    seen = np.empty(lanes.count, dtype)
    place = place._replace(base=lanes.spread(place.base))
    for access in lanes.memory.reach(lanes, place, size=dtype.itemsize, verb="change"):
        if access.region.is_local:
            lane = int(lanes.ids[access.positions][0])
            raise LaneFault(lane, "an atomic reaches only global and shared memory, not local")
        if lanes.memory.races:
            lanes.memory.races.read(lanes, access, dtype.itemsize, changes=True)
        positions, region, indices = access
        if footprint := lanes.memory.footprint:
            footprint.read(region.data, indices, dtype.itemsize)
            footprint.wrote(region.data, indices, dtype.itemsize)
        own = [lanes.spread(each)[positions] for each in values]
        cells = region.data.view(dtype)
        seen[positions] = _in_turn(cells, indices, update=update_in(region), values=own)
    return seen


def _atomic(op: Opcode) -> Rule:
    space = take_space(op)
    policy = take_hints(op)
    name = op.choose((*INTEGERS, *WORDS, *sorted(FLOAT_TYPES)))
    if "f16" in name:  # halves never flush, and must say so
        op.take("noftz")
    if name in FLOAT_TYPES:
        operation = op.choose(("add",))
        in_global = _float_sum(name, is_shared=False)
        in_shared = _float_sum(name, is_shared=True)
    else:
        operation = op.choose(_OPERATIONS)
        in_global = in_shared = _OPERATIONS[operation]
    count = 2 if operation == "cas" else 1

    def update_in(region: MemoryRegion) -> Operation:
        return in_shared if region.is_shared else in_global

    def run(lanes: Lanes, place: Place, *values: Array) -> Array:
        return change(lanes, place, dtype=DTYPES[name], update_in=update_in, values=values[:count])

    operands = f"[{space}] {repeated(name, count)}{policy}"
    if op.name == "atom":
        return Rule(name, operands, run, RuleKind.POLL)
    return Rule("", operands, run, RuleKind.LANES)


DECODERS: dict[str, Decoder] = {"atom": _atomic, "red": _atomic}
