"""A launch's textures and surfaces, by handle."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from pytest_d4r.devices.cpu.lanes import Lanes
from pytest_d4r.launch import Array, ImageShape, Launch, Texture

T = TypeVar("T")
_FIRST_HANDLE = 0xD40000


class OpenSurface(NamedTuple):
    offset: int
    shape: ImageShape
    data: Array


class Images:
    def __init__(self, launch: Launch, surface_fill: int) -> None:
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

    def surface_bytes(self) -> dict[int, Array]:
        return {each.offset: each.data for each in self.surfaces.values()}


def for_each_image(
    lanes: Lanes,
    images: Mapping[int, T],
    handles: Array,
    act: Callable[..., list[Array]],
    *values: Array,
) -> list[Array]:
    """`act(lanes, image, *values)` for the lanes of each handle, with the results joined."""
    values = tuple(map(lanes.spread, values))
    distinct = handles[:1] if handles.min() == handles.max() else np.unique(handles)
    results: list[Array] = []
    for handle in map(int, distinct):
        if handle not in images:
            what = "texture" if images is lanes.batch.images.textures else "surface"
            raise lanes.fault(handles == handle, f"{handle:#x} is not the handle of a {what}")
        if len(distinct) == 1:
            return act(lanes, images[handle], *values)
        chosen = np.flatnonzero(handles == handle)
        parts = act(lanes.subset(chosen), images[handle], *(each[chosen] for each in values))
        results = results or [np.empty(lanes.count, part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[chosen] = part
    return results
