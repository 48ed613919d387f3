"""A call's arrays as allocations, and the way back from the outputs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from pytest_d4r.errors import UsageError
from pytest_d4r.model import ELEMENTS, Array, Element, Region, Tolerance

_FROM_ML_DTYPES = {"bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_PREFIXES = {"b": "u", "u": "u", "i": "s", "f": "f"}


@lru_cache(maxsize=64)
def element_of(dtype: np.dtype[Any]) -> Element | None:
    """None for records and the like, which are compared as bytes."""
    if dtype.name in _FROM_ML_DTYPES:
        return ELEMENTS[_FROM_ML_DTYPES[dtype.name]]
    if dtype.kind == "c":
        return ELEMENTS.get(f"f{4 * dtype.itemsize}")
    return ELEMENTS.get(f"{_PREFIXES.get(dtype.kind)}{8 * dtype.itemsize}")


def check_array(array: Array) -> None:
    if array.dtype.hasobject or not array.dtype.isnative:
        raise UsageError(f"has the type {array.dtype}, which no kernel can read")
    if not array.flags.c_contiguous:
        raise UsageError(
            "is not contiguous, and a kernel gets a pointer with no strides. Pass "
            "np.ascontiguousarray() of it, or a slice that starts where it does"
        )


def bytes_of(array: Array) -> Array:
    """The same memory. The array must be contiguous, in either order."""
    return np.asarray(array).reshape(-1, order="A").view(np.uint8)


def region_of(array: Array, start: int, tolerance: Tolerance | None) -> Region:
    element = element_of(array.dtype)
    is_float = bool(element and element.is_float)
    return Region(start, start + array.nbytes, element, tolerance=tolerance if is_float else None)


def update(array: Array, after: Array, name: str) -> None:
    """Gives an array that is no allocation's the bytes that the kernel left."""
    target = bytes_of(array)
    if array.flags.writeable:
        target[:] = after
    elif not np.array_equal(target, after):
        raise UsageError(f"the kernel changed {name}, which is read-only")


@dataclass(frozen=True)
class View:
    """An array that was passed."""

    array: Array
    name: str
    address: int

    @classmethod
    def of(cls, array: Array, name: str = "") -> "View":
        return cls(array, name, array.ctypes.data)

    @property
    def end(self) -> int:
        return self.address + self.array.nbytes

    def overlaps(self, other: "View") -> bool:
        return self.address < other.end and other.address < self.end


@dataclass
class Buffer:
    """One allocation: whole arrays that overlap, and the views of them that were passed."""

    start: int
    end: int
    wholes: list[View] = field(default_factory=list)
    views: list[View] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(view.name for view in self.views))

    def _place(self, view: View) -> slice:
        return slice(view.address - self.start, view.end - self.start)

    def contents(self) -> Array:
        data = np.empty(self.end - self.start, np.uint8)
        for whole in self.wholes:
            data[self._place(whole)] = bytes_of(whole.array)
        return data

    def regions(self, tolerance: Tolerance | None) -> tuple[Region, ...]:
        """A view needs one of its own only if its type is another than the whole's."""
        types = {each.array.dtype for each in self.wholes + self.views}
        typed = self.wholes + self.views if len(types) > 1 else self.wholes
        regions = (region_of(v.array, v.address - self.start, tolerance) for v in typed)
        return tuple(dict.fromkeys(regions))

    def update(self, after: Array) -> None:
        """The checks come first, since a writable array may be the memory of a read-only one."""
        for view in self.views:
            if self._is_forbidden_change(view, after):
                raise UsageError(self._changed_read_only(view))
        if any(view.array.flags.writeable for view in self.views):
            for each in self.wholes + self.views:
                if each.array.flags.writeable:
                    bytes_of(each.array)[:] = after[self._place(each)]
        if not np.array_equal(self.contents(), after[: self.end - self.start]):
            raise UsageError(f"the kernel changed memory around {self.name}, which is read-only")

    def _is_forbidden_change(self, view: View, after: Array) -> bool:
        if view.array.flags.writeable:
            return False
        return not np.array_equal(bytes_of(view.array), after[self._place(view)])

    def _changed_read_only(self, view: View) -> str:
        message = f"the kernel changed {view.name}, which is read-only"
        for other in self.views:
            # The outputs do not show through which of two pointers a kernel wrote.
            if other.array.flags.writeable and other.overlaps(view):
                return (
                    f"{message} and shares memory with {other.name}. If the kernel works in "
                    "place, pass both as writable"
                )
        return message


def buffers_of(views: Iterable[View]) -> list[Buffer]:
    """In the order of their first use, so that no address of this process shapes a launch."""
    buffers: list[Buffer] = []
    for view in views:
        whole = View.of(_whole(view.array))
        joined = Buffer(whole.address, whole.end, [whole], [view])
        overlapping = [b for b in buffers if b.start < joined.end and joined.start < b.end]
        if not overlapping:
            buffers.append(joined)
            continue
        first, *others = overlapping
        for other in (*others, joined):
            first.start = min(first.start, other.start)
            first.end = max(first.end, other.end)
            first.wholes += other.wholes
            first.views += other.views
        buffers = [each for each in buffers if not any(each is other for other in others)]
    return buffers


def _whole(array: Array) -> Array:
    """A view is a pointer into its array, so a kernel may read on either side of it, as in C."""
    while isinstance(array.base, np.ndarray) and array.base.flags.forc:
        if array.base.dtype.hasobject:
            break
        array = array.base
    return array
