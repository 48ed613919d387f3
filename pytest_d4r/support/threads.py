"""One thread pool for array work that releases the GIL."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pytest_d4r.model import Array

T = TypeVar("T")
_NAME = "d4r-pool"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    # More threads were measured to be slower, even with 16 cores.
    return ThreadPoolExecutor(min(usable_cores(), 8), _NAME)


def in_background(work: Callable[[], T]) -> Future[T]:
    """An error is seen only by whoever asks for the result."""
    return _pool().submit(work)


def map_slices(work: Callable[[slice], T], length: int, step: int) -> list[T]:
    """`work` on each `step`-long slice of `range(length)`, results in order."""
    slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    # A thread of the pool that waited for others could leave none to do the work.
    if len(slices) < 2 or threading.current_thread().name.startswith(_NAME):
        return [work(piece) for piece in slices]
    return list(_pool().map(work, slices))


_COMPARED_BYTES = 3 << 20


def same_bytes(first: "Array", second: "Array") -> bool:
    """Of two equally long, contiguous uint8 arrays."""
    if first.ctypes.data == second.ctypes.data:
        return True
    whole = first.size // 8 * 8
    a, b = first[:whole].view("u8"), second[:whole].view("u8")
    found: list[slice] = []

    def compare(piece: slice) -> None:
        if not found and (a[piece] != b[piece]).any():
            found.append(piece)

    map_slices(compare, a.size, _COMPARED_BYTES // 8)
    return not found and first[whole:].tobytes() == second[whole:].tobytes()
