"""A launch's textures and surfaces, by handle."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu.lanes import LaneSet
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Array, ImageShape, Launch, Sampler, Texture
from pytest_d4r.model.launch import Window

_FIRST_HANDLE = 0xD40000


class OpenSurface(NamedTuple):
    offset: int
    shape: ImageShape
    data: Array


class OpenTexture(NamedTuple):
    shape: ImageShape
    sampler: Sampler | None  # a surface has none
    data: Array
    is_linear: bool = False  # whether it lies in linear memory


class Images:
    def __init__(self, launch: Launch, surface_fill: int, allocations: Mapping[int, Array]) -> None:
        """`allocations` are the device's bytes, which a texture can be a window on."""
        self._allocations = allocations
        self._packed: dict[tuple[Window, ImageShape], Array] = {}
        self.textures: dict[int, Texture] = dict(enumerate(launch.textures, _FIRST_HANDLE))
        self.surfaces: dict[int, OpenSurface] = {}
        self.handles = {at: handle for handle, each in self.textures.items() for at in each.offsets}
        for handle, each in enumerate(launch.surfaces, _FIRST_HANDLE + len(self.textures)):
            data = (
                each.before.array.copy()
                if each.before
                else np.full(each.shape.size, surface_fill, np.uint8)
            )
            self.surfaces[handle] = OpenSurface(each.offset, each.shape, data)
            self.handles |= dict.fromkeys(each.offsets, handle)
        self._references = {
            each.reference: self.handles[each.offset]
            for each in launch.textures + launch.surfaces
            if each.reference
        }

    def bound_to(self, reference: str, lanes: LaneSet) -> Array:
        """The handle behind a `.texref` or `.surfref`."""
        if reference not in self._references:
            raise lanes.common_fault(f"the launch binds no image to {reference}")
        return np.array([self._references[reference]], np.uint64)

    def surface_bytes(self) -> dict[int, Array]:
        return {each.offset: each.data for each in self.surfaces.values()}

    def to_sample(self, handle: int) -> OpenTexture | None:
        """Texture instructions also read through a surface's handle."""
        if surface := self.surfaces.get(handle):
            return OpenTexture(surface.shape, None, surface.data)
        if texture := self.textures.get(handle):
            is_linear = texture.window is not None and texture.shape.geometry == "1d"
            return OpenTexture(
                shape=texture.shape,
                sampler=texture.sampler,
                data=self._texels(texture),
                is_linear=is_linear,
            )
        return None

    def pack_windows(self) -> None:
        """Before any batch runs, so that every core sees the same texels."""
        for texture in self.textures.values():
            if texture.window:
                self._texels(texture)

    def _texels(self, texture: Texture) -> Array:
        if not (window := texture.window):
            return texture.data.array
        shape = texture.shape
        pitch = window.pitch or shape.row_bytes
        span = pitch * (shape.height - 1) + shape.row_bytes
        data = self._allocations[window.allocation][window.delta :][:span]
        if len(data) < span:
            raise DeviceError(f"a {shape} texture ends past allocation {window.allocation}")
        if pitch == shape.row_bytes:
            return data
        # A copy for each launch will do: a kernel's stores need not reach its own textures.
        if (window, shape) not in self._packed:
            rows = np.lib.stride_tricks.sliding_window_view(data, shape.row_bytes)[::pitch]
            self._packed[window, shape] = rows.reshape(-1)
        return self._packed[window, shape]
