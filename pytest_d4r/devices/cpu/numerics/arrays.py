"""Faster spellings of NumPy operations."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pytest_d4r.model import Array

_WORTH_FILLING = 2048


@lru_cache(maxsize=32)
def _filled(value: float, dtype: np.dtype[Any], size: int) -> Array:
    return np.full(size, value, dtype)


def like(values: Array, constant: float) -> Array:
    """NumPy's minimum and maximum are four times faster against an array than against a scalar."""
    if values.size < _WORTH_FILLING:
        return np.array(constant, values.dtype)
    room = 1 << (values.size - 1).bit_length()  # a power of two, so that few arrays are kept
    return _filled(constant, values.dtype, room)[: values.size].reshape(values.shape)


def at_least(values: Array, low: float) -> Array:
    raised: Array = np.maximum(values, like(values, low))
    return raised


def at_most(values: Array, high: float) -> Array:
    lowered: Array = np.minimum(values, like(values, high))
    return lowered


def tabulated(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A function of one 16-bit operand, looked up when there are many lanes."""
    table = cache(lambda: function(np.arange(1 << 16, dtype=np.uint16)))
    return lambda a: table().take(a, mode="wrap") if len(a) >= _WORTH_FILLING else function(a)
