"""Whether two large buffers hold the same bytes."""

import numpy as np

from pytest_d4r.model import Array
from pytest_d4r.support.threads import map_slices

_STEP = 3 << 20


def same_bytes(first: Array, second: Array) -> bool:
    """Of two equally long, contiguous uint8 arrays."""
    if first.ctypes.data == second.ctypes.data:
        return True
    whole = first.size // 8 * 8
    a, b = first[:whole].view(np.uint64), second[:whole].view(np.uint64)
    found: list[slice] = []

    def compare(piece: slice) -> None:
        if not found and (a[piece] != b[piece]).any():
            found.append(piece)

    map_slices(compare, a.size, _STEP // 8)
    return not found and np.array_equal(first[whole:], second[whole:])
