"""A shuffle from a lane that takes no part may give anything, so two right runs can differ."""

from collections.abc import Mapping

import numpy as np

from pytest_d4r.devices.cpu.instructions.warps import shuffle_mode, source_lane
from pytest_d4r.devices.cpu.lanes import WARP
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import Instruction, Number, spell


def reads_an_absent_lane(
    shuffle: Instruction, registers: Mapping[str, Array], *, threads: Array, ran: Array
) -> Array:
    """For each of the threads that are at it. `registers` has their operands, by name.

    Each thread is given as its warp's number times 32, plus its lane.
    """
    values = []
    for operand in shuffle.operands[2:]:
        if isinstance(operand, Number):
            values.append(np.array([int(operand.value) % 2**32]))
        elif spell(operand) in registers:
            values.append(registers[spell(operand)].astype(np.int64))
        else:
            return np.zeros(len(threads), bool)
    distance, bounds, *members = values
    lane = threads % WARP
    source, _ = source_lane(shuffle_mode(shuffle), lane, distance=distance, bounds=bounds)
    is_absent: Array = ~np.isin(threads - lane + source, threads[ran])
    if members:
        is_absent |= ((members[0] >> source) & 1) == 0
    return is_absent
