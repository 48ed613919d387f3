"""Where a launch's allocations go in the GPU's memory. It lives in the worker process."""

from contextlib import ExitStack
from ctypes import c_uint64
from dataclasses import dataclass, field

from pytest_d4r.devices.driver import api
from pytest_d4r.devices.driver.transfers import Transfers
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Allocation, Launch
from pytest_d4r.model.blobs import Digests
from pytest_d4r.ptx.syntax import align_up
from pytest_d4r.support.counts import counted

# A GPU faults only outside its 2 MiB pages, so nearer overruns are caught by a pattern.
_GUARD_BYTES = 64 << 10
_GUARD_PATTERN = 0xCD
_LARGE_BYTES = 2 << 20


@dataclass
class _Layout:
    """Allocations in one block of memory, with guard bytes around each."""

    starts: dict[int, int]  # by index
    guards: list[range]
    size: int
    base: int  # of the first in the capture, which tells it from others of its size


@dataclass
class _Slab:
    address: int
    layout: _Layout
    held: dict[int, Digests] = field(default_factory=dict)  # by an allocation's address


class DriverMemory:
    """The slabs of the last launch, and what is known to lie in them.

    Only bytes that were read back after the last kernel count as known, and never what was
    uploaded or expected. So no stray write can reach a later launch.
    """

    def __init__(self, driver: api.Driver, transfers: Transfers) -> None:
        self._driver = driver
        self._transfers = transfers
        self._slabs: list[_Slab] = []

    def place(self, launch: Launch) -> dict[int, int]:
        """Each allocation's address."""
        self._provide([_lay_out(launch, group) for group in _groups(launch)])
        addresses: dict[int, int] = {}
        for slab in self._slabs:
            for guard in slab.layout.guards:
                address = slab.address + guard.start
                self._driver.call("cuMemsetD8_v2", address, _GUARD_PATTERN, len(guard))
            addresses |= {index: slab.address + at for index, at in slab.layout.starts.items()}
        return addresses

    def _provide(self, layouts: list[_Layout]) -> None:
        """One slab of just the right size for each, so that an overrun ends alike in any order."""
        spare = self._slabs
        self._slabs = []
        lacking = []
        for layout in layouts:
            fitting = [slab for slab in spare if slab.layout.size == layout.size]
            same = [slab for slab in fitting if slab.layout.base == layout.base]
            if not fitting:
                lacking.append(layout)
                continue
            slab = (same or fitting)[0]
            spare.remove(slab)
            slab.layout = layout
            self._slabs.append(slab)
        for slab in spare:
            self._driver.call("cuMemFree_v2", slab.address)
        for layout in lacking:
            address = self._driver.create("cuMemAlloc_v2", c_uint64, layout.size)
            self._slabs.append(_Slab(address, layout))

    def take_held(self) -> dict[int, Digests]:
        """By address, the blocks that lie there. From now on, nothing is known."""
        held: dict[int, Digests] = {}
        for slab in self._slabs:
            held |= slab.held
            slab.held = {}
        return held

    def note_held(self, index: int, digests: Digests) -> None:
        """Of an allocation that has just been read back."""
        for slab in self._slabs:
            if index in slab.layout.starts:
                slab.held[slab.address + slab.layout.starts[index]] = digests

    def check_guards(self, launch: Launch, addresses: dict[int, int]) -> None:
        for slab in self._slabs:
            for guard in slab.layout.guards:
                address = slab.address + guard.start
                found = self._transfers.staging[: len(guard)]
                self._transfers.read(found, address)
                if (hits := found != _GUARD_PATTERN).any():
                    raise _overrun(launch, addresses, address + int(hits.argmax()))

    def free(self) -> None:
        self._provide([])


def _groups(launch: Launch) -> list[list[Allocation]]:
    """A large allocation lies by itself, so that it can stay while others come and go."""
    large = [[each] for each in _placed(launch) if each.size >= _LARGE_BYTES]
    small = [each for each in _placed(launch) if each.size < _LARGE_BYTES]
    return [*large, small] if small else large


def _lay_out(launch: Launch, allocations: list[Allocation]) -> _Layout:
    starts = {}
    guards = []
    end = 0
    for allocation in allocations:
        # As aligned as it was in the capture: kernels may branch on that.
        misalignment = (allocation.base % 4096) // 256 * 256
        start = align_up(end + _GUARD_BYTES, 4096) + misalignment
        guards.append(range(end, start))
        starts[allocation.index] = start
        end = start + launch.padded_size(allocation)
    size = align_up(end + _GUARD_BYTES, 256 << 10)
    guards.append(range(end, size))
    return _Layout(starts, guards, size, allocations[0].base)


def _placed(launch: Launch) -> list[Allocation]:
    """A variable lies where the driver put it."""
    return [each for each in launch.allocations if not each.symbol]


def _overrun(launch: Launch, addresses: dict[int, int], address: int) -> DeviceError:
    """Blames the nearest allocation."""
    distance, index, size = min(
        ((address - addresses[each.index], each.index, each.size) for each in _placed(launch)),
        key=lambda near: max(-near[0], near[0] - near[2]),
        default=(0, 0, 0),
    )
    return DeviceError(
        f"the kernel wrote out of bounds, at byte {distance} of allocation {index}, "
        f"which has {counted(size, 'byte')}. --d4r-pad makes room after the arena for debug stores."
    )


def place_apart(driver: api.Driver, launch: Launch, cleanup: ExitStack) -> dict[int, int]:
    """A block of its exact size for each allocation, since a memory checker knows only blocks."""
    addresses = {}
    # Freed again, these leave holes, so that an overrun does not land in the next allocation.
    with ExitStack() as spacers:
        for allocation in _placed(launch):
            size = max(launch.padded_size(allocation), 1)
            addresses[allocation.index] = driver.create("cuMemAlloc_v2", c_uint64, size)
            cleanup.callback(driver.call, "cuMemFree_v2", addresses[allocation.index])
            spacer = driver.create("cuMemAlloc_v2", c_uint64, _GUARD_BYTES)
            spacers.callback(driver.call, "cuMemFree_v2", spacer)
    return addresses
