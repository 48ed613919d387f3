"""Memory that the worker and its client both map, so that outputs cross without a pipe."""

import gc
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_d4r.launch import Array, Launch
from pytest_d4r.ptx.syntax import align_up

_SLOT_STEP = 1 << 20
_BUSY_BEFORE_COLLECTING = 4


class Ran(NamedTuple):
    """An output that equals its expected data is not written to the slot."""

    seconds: float
    notes: list[str]
    allocation_is_expected: dict[int, bool]
    surface_is_expected: dict[int, bool]


def output_layout(launch: Launch) -> tuple[dict[int, slice], dict[int, slice], int]:
    """Where each allocation and each surface goes in a slot, and the bytes that they need."""
    allocations, surfaces, end = {}, {}, 0
    for allocation in launch.allocations:
        allocations[allocation.index] = slice(end, end + launch.padded_size(allocation))
        end = align_up(allocations[allocation.index].stop, 64)
    for surface in launch.surfaces:
        surfaces[surface.offset] = slice(end, end + surface.shape.size)
        end = align_up(surfaces[surface.offset].stop, 64)
    return allocations, surfaces, end


@dataclass
class _Slot:
    offset: int
    memory: mmap.mmap
    user: "weakref.ref[Array] | None" = None

    @property
    def is_free(self) -> bool:
        return self.user is None or self.user() is None


class SharedPool:
    """One growing file of slots. A slot is reused only once no array refers to it."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor, self.path = os.memfd_create("d4r-outputs"), ""
        else:
            self.descriptor, self.path = tempfile.mkstemp(prefix="d4r-outputs-")
        self._slots: list[_Slot] = []
        weakref.finalize(self, _release, self.descriptor, self.path)

    def take(self, size: int) -> tuple[int, Array]:
        """A slot's offset in the file, and its bytes."""
        fitting = [slot for slot in self._slots if len(slot.memory) >= size]
        if len(fitting) >= _BUSY_BEFORE_COLLECTING and not any(s.is_free for s in fitting):
            gc.collect()  # tracebacks of failed tests hold outputs in cycles
        slot = next((slot for slot in fitting if slot.is_free), None) or self._grow(size)
        array = np.frombuffer(slot.memory, np.uint8)
        slot.user = weakref.ref(array)
        return slot.offset, array

    def _grow(self, size: int) -> _Slot:
        offset = sum(len(slot.memory) for slot in self._slots)
        # A power of two, so that rising sizes leave few outgrown slots behind.
        length = max(1 << (size - 1).bit_length(), _SLOT_STEP)
        if sys.platform != "win32":  # where mapping extends the file
            os.ftruncate(self.descriptor, offset + length)
        self._slots.append(_Slot(offset, mmap.mmap(self.descriptor, length, offset=offset)))
        return self._slots[-1]


def _release(descriptor: int, path: str) -> None:
    os.close(descriptor)
    if path:
        with suppress(OSError):
            os.unlink(path)
