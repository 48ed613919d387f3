"""Runs launches on an open GPU. It lives in the worker process."""

import ctypes
import mmap
from contextlib import ExitStack
from ctypes import byref, c_float, c_int, c_uint64, c_void_p
from dataclasses import replace

import numpy as np

from pytest_d4r.devices.driver import api
from pytest_d4r.devices.driver.gpu import Gpu
from pytest_d4r.devices.driver.shared import Ran, output_layout
from pytest_d4r.devices.driver.transfers import Transfers
from pytest_d4r.errors import DeviceError
from pytest_d4r.launch import FORMATS, Array, Blob, ImageShape, Launch, Sampler
from pytest_d4r.launch.model import READ_AS_INTEGER
from pytest_d4r.ptx.syntax import align_up
from pytest_d4r.support.threads import in_background

# A GPU faults only outside its 2 MiB pages, so nearer overruns are caught by a pattern.
_GUARD_BYTES = 64 << 10
_GUARD_PATTERN = 0xCD
_DEFAULT_SHARED_LIMIT = 48 << 10


class Context:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._driver = gpu, gpu.driver
        self._transfers = Transfers(gpu.driver)
        self._events = [gpu.driver.create("cuEventCreate", c_void_p, 0) for _ in range(2)]
        self._slab = self._slab_size = 0

    def run(
        self, slot: mmap.mmap, key: str, launch: Launch, layout: list[tuple[int, int]], fill: int
    ) -> Ran:
        notes: list[str] = []
        for each in launch.allocations + launch.surfaces:
            if each.expected:
                in_background(each.expected.read_ahead)
        addresses, guards = self._place_allocations(launch)
        with ExitStack() as cleanup:
            handles: dict[int, int] = {}
            arrays = {}
            for texture in launch.textures:
                array, stand_in = self._array(texture.shape, cleanup, notes, is_surface=False)
                self._transfers.upload_image(array, texture.shape, texture.data)
                sampler = texture.sampler
                if stand_in:
                    sampler = replace(sampler, flags=sampler.flags & ~READ_AS_INTEGER)
                handle = self._object("Tex", cleanup, array, byref(_texture_desc(sampler)), None)
                handles |= dict.fromkeys(texture.offsets, handle)
            for surface in launch.surfaces:
                array, _ = self._array(surface.shape, cleanup, notes, is_surface=True)
                self._transfers.upload_image(array, surface.shape, surface.before or fill)
                arrays[surface.offset] = array
                handles |= dict.fromkeys(surface.offsets, self._object("Surf", cleanup, array))
            try:
                args = launch.bound_args(addresses, handles)
                seconds = self._launch(
                    self._gpu.functions[key, launch.kernel], launch, args, layout
                )
            except DeviceError:
                cleanup.pop_all()  # after a fault every call fails, and would hide the first error
                raise
            self._check_guards(launch, addresses, guards)
            return Ran(
                seconds,
                notes,
                *self._download(np.frombuffer(slot, np.uint8), launch, addresses, arrays),
            )

    def read_ahead(self, blob: Blob) -> None:
        self._transfers.read_ahead(blob)

    def _download(
        self, output: Array, launch: Launch, addresses: dict[int, int], arrays: dict[int, int]
    ) -> tuple[dict[int, bool], dict[int, bool]]:
        (allocations, surfaces, _), transfers = output_layout(launch), self._transfers
        return (
            {
                a.index: transfers.download(
                    output[allocations[a.index]], addresses[a.index], a.expected
                )
                for a in launch.allocations
            },
            {
                s.offset: transfers.download_image(
                    output[surfaces[s.offset]], arrays[s.offset], s.shape, s.expected
                )
                for s in launch.surfaces
            },
        )

    def _place_allocations(self, launch: Launch) -> tuple[dict[int, int], list[range]]:
        starts, guards, end = {}, [], 0
        for allocation in launch.allocations:
            # As aligned as it was in the capture: kernels may branch on that.
            start = align_up(end + _GUARD_BYTES, 4096) + allocation.base % 4096 // 256 * 256
            guards.append(range(end, start))
            starts[allocation.index], end = start, start + launch.padded_size(allocation)
        size = align_up(end + _GUARD_BYTES, 256 << 10)
        guards.append(range(end, size))
        if size != self._slab_size:
            if self._slab_size:
                self._driver.call("cuMemFree_v2", self._slab)
            self._slab, self._slab_size = self._driver.create("cuMemAlloc_v2", c_uint64, size), size
        for guard in guards:
            self._driver.call("cuMemsetD8_v2", self._slab + guard.start, _GUARD_PATTERN, len(guard))
        addresses = {index: self._slab + start for index, start in starts.items()}
        # The largest first, as it may have been read ahead.
        for allocation in sorted(launch.allocations, key=lambda each: -each.size):
            self._transfers.upload(addresses[allocation.index], allocation.before)
            if pad := launch.padded_size(allocation) - allocation.size:
                self._driver.call(
                    "cuMemsetD8_v2", addresses[allocation.index] + allocation.size, 0, pad
                )
        self._transfers.forget_read_ahead()
        return addresses, guards

    def _check_guards(self, launch: Launch, addresses: dict[int, int], guards: list[range]) -> None:
        for guard in guards:
            found = np.empty(len(guard), np.uint8)
            self._transfers.download(found, self._slab + guard.start)
            if (hits := found != _GUARD_PATTERN).any():
                address = self._slab + guard.start + int(hits.argmax())
                distance, index, size = min(
                    (
                        (address - addresses[each.index], each.index, each.size)
                        for each in launch.allocations
                    ),
                    key=lambda near: max(-near[0], near[0] - near[2]),
                    default=(0, 0, 0),
                )
                raise DeviceError(
                    f"the kernel wrote out of bounds, at byte {distance} of allocation {index}, "
                    f"which has {size} bytes. --d4r-pad makes room after the arena for debug "
                    "stores."
                )

    def _array(
        self, shape: ImageShape, cleanup: ExitStack, notes: list[str], *, is_surface: bool
    ) -> tuple[int, bool]:
        """An array, and whether its format is a stand-in."""
        refusals = []
        for code in filter(None, (shape.format.code, shape.format.stand_in)):
            sides = shape.width, shape.height
            calls = [
                ("cuArrayCreate_v2", api.CUDA_ARRAY_DESCRIPTOR(*sides, code, shape.channels)),
                (
                    "cuArray3DCreate_v2",
                    api.CUDA_ARRAY3D_DESCRIPTOR(
                        *sides, 0, code, shape.channels, api.ARRAY_SURFACE_LDST * is_surface
                    ),
                ),
            ]
            # NVIDIA wants the 3D call's flag for surfaces; d4r's ZLUDA knows more formats in 2D.
            for name, descriptor in reversed(calls) if is_surface else calls:
                try:
                    array = self._driver.create(name, c_void_p, byref(descriptor))
                except api.CallError as error:
                    refusals.append(str(error))
                    continue
                cleanup.callback(self._driver.call, "cuArrayDestroy", array)
                if code != shape.format.code:
                    notes.append(
                        f"{FORMATS[code].element.name} stands in for {shape}, which the driver "
                        "refused"
                        + ("; formatted stores (sust.p) to it will be wrong" if is_surface else "")
                    )
                return array, code != shape.format.code
        raise DeviceError(
            f"the driver refuses a {shape} array: {'; '.join(dict.fromkeys(refusals))}"
        )

    def _object(self, kind: str, cleanup: ExitStack, array: int, *arguments: object) -> int:
        resource = api.CUDA_RESOURCE_DESC()
        resource.res[0] = array
        handle = self._driver.create(f"cu{kind}ObjectCreate", c_uint64, byref(resource), *arguments)
        cleanup.callback(self._driver.call, f"cu{kind}ObjectDestroy", handle)
        return int(handle)

    def _launch(
        self, function: int, launch: Launch, args: bytes, layout: list[tuple[int, int]]
    ) -> float:
        call = self._driver.call
        if launch.shared_bytes:
            try:
                call(
                    "cuFuncSetAttribute",
                    function,
                    api.MAX_DYNAMIC_SHARED_BYTES,
                    launch.shared_bytes,
                )
            except api.CallError:
                if launch.shared_bytes > _DEFAULT_SHARED_LIMIT:
                    raise
        # Upstream ZLUDA refuses a packed buffer, so each parameter gets a pointer into it.
        packed = ctypes.create_string_buffer(args, len(args) + 1)
        starts = [ctypes.addressof(packed) + offset for offset, _ in layout]
        parameters = (c_void_p * (len(starts) + 1))(*starts)
        shape = (*launch.grid, *launch.block, launch.shared_bytes)
        call("cuEventRecord", self._events[0], None)
        call("cuLaunchKernel", function, *shape, None, parameters, None)
        call("cuEventRecord", self._events[1], None)
        call("cuCtxSynchronize")
        return float(self._driver.create("cuEventElapsedTime", c_float, *self._events)) / 1000


def _texture_desc(sampler: Sampler) -> api.CUDA_TEXTURE_DESC:
    address = (c_int * 3)(*sampler.address, sampler.address[1])
    return api.CUDA_TEXTURE_DESC(
        address, sampler.filter, sampler.flags, sampler.anisotropy, sampler.mip_filter
    )
