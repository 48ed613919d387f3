"""The inputs of single threads, for a launch in which each thread has a record of its own."""

from typing import Any

import numpy as np

from pytest_d4r.judge.parts import BYTES, expected_raw
from pytest_d4r.model import Allocation, Array, Element, Launch
from pytest_d4r.report.pictures.packing import describe_type, pack

NO_THREAD = -1
_VALUES_SHOWN = 16  # of one operand


def operands(launch: Launch, threads: Array, without: Allocation | None = None) -> dict[str, Any]:
    """`threads` has the thread that wrote each sampled element, or `NO_THREAD`."""
    shown, rows = np.unique(threads, return_inverse=True)
    columns = []
    for allocation in launch.allocations:
        element = _element(allocation)
        if allocation is without or allocation.size % (launch.lanes * element.size):
            continue
        if _is_only_written(allocation):
            continue
        records = allocation.before.array.view(element.bits).reshape(launch.lanes, -1)
        values = records[shown, :_VALUES_SHOWN]
        columns.append(
            {
                "name": allocation.name or f"allocation {allocation.index}",
                "type": describe_type(element),
                "count": values.shape[1],
                "bits": pack(values),
            }
        )
    return {"threads": shown.tolist(), "rows": pack(rows.astype(np.uint32)), "columns": columns}


def _element(allocation: Allocation) -> Element:
    return (allocation.regions[0].element if allocation.regions else None) or BYTES


def _is_only_written(allocation: Allocation) -> bool:
    """A buffer for a further result starts as one value throughout, and is then changed."""
    before = allocation.before.array.view(_element(allocation).bits)
    if (before != before[:1]).any() or not allocation.expected:
        return False
    return not np.array_equal(allocation.before.array, expected_raw(allocation))
