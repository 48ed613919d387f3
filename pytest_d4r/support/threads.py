"""One thread pool for array work that releases the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), 8), "d4r")


def in_background(work: Callable[[], object]) -> None:
    """For work that only saves time later, so its errors do not matter."""
    _pool().submit(work)


def map_slices(work: Callable[[slice], T], length: int, step: int) -> list[T]:
    """`work` on each `step`-long slice of `range(length)`, results in order."""
    slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    if len(slices) < 2:
        return [work(piece) for piece in slices]
    return list(_pool().map(work, slices))
