"""Special registers."""

from functools import partial
from math import prod

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes, Reader
from pytest_d4r.devices.cpu.lanes import WARP
from pytest_d4r.model import Array

# A cooperative launch passes an address in these.
GRID_WORKSPACE = ("%envreg1", "%envreg2")


def _thread_index(axis: int, lanes: Lanes) -> Array:
    sides = lanes.batch.launch.block
    if sides[axis] == 1:
        return np.zeros(1, np.uint32)
    row = lanes.thread // prod(sides[:axis])
    index: Array = row - row // sides[axis] * sides[axis]  # NumPy's `%` is much slower than `//`
    return index


def _block_index(axis: int, lanes: Lanes) -> Array:
    batch = lanes.batch
    sides = lanes.batch.launch.grid
    numbers = np.arange(batch.first_block, batch.first_block + batch.blocks)
    indices = (numbers // prod(sides[:axis]) % sides[axis]).astype(np.uint32)
    return indices[:1] if indices.min() == indices.max() else indices.take(lanes.block)


def _block_side(axis: int, lanes: Lanes) -> Array:
    return np.array([lanes.batch.launch.block[axis]])


def _grid_side(axis: int, lanes: Lanes) -> Array:
    return np.array([lanes.batch.launch.grid[axis]])


def _zero(lanes: Lanes) -> Array:
    return np.zeros(1, np.uint32)


_AXES = {"tid": _thread_index, "ctaid": _block_index, "ntid": _block_side, "nctaid": _grid_side}

SPECIAL: dict[str, Reader] = {
    **{
        f"%{name}.{letter}": partial(read, axis)
        for name, read in _AXES.items()
        for axis, letter in enumerate("xyz")
    },
    **{f"%{name}.w": _zero for name in _AXES},
    **{f"%envreg{number}": _zero for number in range(32)},
    **{f"%pm{number}{wide}": _zero for number in range(8) for wide in ("", "_64")},
    "%envreg1": lambda lanes: np.array([lanes.memory.grid_workspace >> 32]),
    "%envreg2": lambda lanes: np.array([lanes.memory.grid_workspace & 0xFFFFFFFF]),
    "%gridid": _zero,
    "%laneid": lambda lanes: lanes.lane,
    "%warpid": lambda lanes: lanes.thread // WARP,
    "%lanemask_eq": lambda lanes: 1 << lanes.lane,
    "%lanemask_lt": lambda lanes: (1 << lanes.lane) - 1,
    "%lanemask_le": lambda lanes: (2 << lanes.lane) - 1,
    "%lanemask_ge": lambda lanes: ~((1 << lanes.lane) - 1),
    "%lanemask_gt": lambda lanes: ~((2 << lanes.lane) - 1),
    "%dynamic_smem_size": lambda lanes: np.array([lanes.batch.launch.shared_bytes]),
    # This device is one multiprocessor, whose clock counts instructions.
    "%smid": lambda lanes: np.array([0]),
    "%nsmid": lambda lanes: np.array([1]),
    "%nwarpid": lambda lanes: np.array([64]),
    **dict.fromkeys(
        ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"),
        lambda lanes: np.array([lanes.batch.clock]),
    ),
    **dict.fromkeys(
        ("%clock_hi", "%globaltimer_hi"), lambda lanes: np.array([lanes.batch.clock >> 32])
    ),
}
