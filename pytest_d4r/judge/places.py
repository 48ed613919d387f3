"""Words for where outputs differ."""

import numpy as np

from pytest_d4r.judge.metrics import GRANULE, Metrics
from pytest_d4r.judge.parts import BYTES, MemoryPart, Part, SurfacePart
from pytest_d4r.model import Array
from pytest_d4r.support.counts import counted

_RANGES_SHOWN = 4
_OPERANDS_SHOWN = 16


def values_at(part: Part, index: int, **sides: Array) -> str:
    """The place of one element, and its value in each of `sides`, by name."""
    element = part.element or BYTES
    values = [f"{name} {element.show(int(bits.flat[index]))}" for name, bits in sides.items()]
    return f"{part.place(index)}: {', '.join(values)}"


def extent(part: SurfacePart, mask: Array) -> str:
    """The box around the elements that `mask` marks."""
    plane = np.asarray(mask.any(axis=0))
    rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
    columns = np.flatnonzero(plane.any(axis=1))
    channels = ",".join(str(part.channels[each]) for each in np.flatnonzero(plane.any(axis=0)))
    shape = part.source.shape
    slices, ys = np.divmod(rows, shape.slice_height)
    box = f"x {columns[0]}..{columns[-1]}, y {ys.min()}..{ys.max()}"
    if shape.slices > 1:
        box += f", slices {slices[0]}..{slices[-1]}"
    return f"{box}, channels {channels}"


def byte_ranges(part: MemoryPart, metrics: Metrics) -> str:
    edges = np.flatnonzero(np.diff(metrics.granules, prepend=False, append=False)) * GRANULE
    edges[0] = metrics.first
    edges[-1] = metrics.last + 1
    ranges = edges.reshape(-1, 2).tolist()
    shown = ", ".join(
        f"{part.byte(start)}..{part.byte(stop) - 1}" for start, stop in ranges[:_RANGES_SHOWN]
    )
    if len(ranges) <= _RANGES_SHOWN:
        return shown
    last_byte = part.byte(metrics.last + 1) - 1
    return f"{shown} and {counted(len(ranges) - _RANGES_SHOWN, 'more range')}, up to {last_byte}"


def operands(part: MemoryPart, index: int) -> list[str]:
    """A line with the inputs of the thread that wrote an element, if the launch has `lanes`."""
    lanes = part.launch.lanes
    if not lanes:
        return []
    lane = part.byte(index) * lanes // part.source.size
    shown = []
    for allocation in part.launch.allocations:
        element = (allocation.regions[0].element if allocation.regions else None) or BYTES
        if allocation is part.source or allocation.size % (lanes * element.size):
            continue
        record = allocation.before.array.view(element.bits).reshape(lanes, -1)[lane]
        values = ", ".join(element.show(int(bits)) for bits in record[:_OPERANDS_SHOWN])
        shown.append(f"{allocation.name or allocation.index} = {values}")
    return [f"  operands of thread {lane}: {'; '.join(shown)}"] if shown else []
