"""Lanes can name different images in one instruction, so it runs once for each handle."""

from collections.abc import Callable

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.model import Array


def for_each_texture(
    lanes: Lanes, handles: Array, act: Callable[..., list[Array]], *values: Array
) -> list[Array]:
    """As `for_each_surface`. Handle 0 stands for an absent input, and its texture is None."""

    def with_texture(part: Lanes, handle: int, *own: Array) -> list[Array]:
        texture = lanes.batch.images.to_sample(handle)
        if handle and not texture:
            raise part.common_fault(f"{handle:#x} is not the handle of a texture")
        if texture and lanes.memory.footprint:
            lanes.memory.footprint.read_span(texture.data, 0, texture.data.size)
        return act(part, texture, *own)

    return _for_each_handle(lanes, handles, act=with_texture, values=values)


def for_each_surface(
    lanes: Lanes, handles: Array, act: Callable[..., list[Array]], *values: Array
) -> list[Array]:
    """`act(lanes, surface, *values)` for the lanes of each handle, with the results joined."""

    def with_surface(part: Lanes, handle: int, *own: Array) -> list[Array]:
        if not (surface := lanes.batch.images.surfaces.get(handle)):
            raise part.common_fault(f"{handle:#x} is not the handle of a surface")
        return act(part, surface, *own)

    return _for_each_handle(lanes, handles, act=with_surface, values=values)


def _for_each_handle(
    lanes: Lanes, handles: Array, act: Callable[..., list[Array]], values: tuple[Array, ...]
) -> list[Array]:
    values = tuple(map(lanes.spread, values))
    if handles.min() == handles.max():
        return act(lanes, int(handles[0]), *values)
    results: list[Array] = []
    for handle in map(int, np.unique(handles)):
        chosen = np.flatnonzero(handles == handle)
        parts = act(lanes.subset(chosen), handle, *(each[chosen] for each in values))
        results = results or [np.empty(lanes.count, part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[chosen] = part
    return results
