"""Surface loads and stores."""

from collections.abc import Sequence

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.images import OpenSurface
from pytest_d4r.devices.cpu.instructions.geometries import LAYER_MASK, Geometry, take_geometry
from pytest_d4r.devices.cpu.instructions.moves import take_hints, take_vector
from pytest_d4r.devices.cpu.instructions.per_image import for_each_surface
from pytest_d4r.devices.cpu.instructions.texels import to_texels
from pytest_d4r.devices.cpu.memory import as_records
from pytest_d4r.devices.cpu.rules import DTYPES, Decoder, Opcode, Rule, RuleKind
from pytest_d4r.model import Array


def _locate(
    lanes: Lanes,
    surface: OpenSurface,
    geometry: Geometry,
    coordinates: Sequence[Array],
    *,
    size: int,
    mode: str,
    in_bytes: bool = True,
) -> tuple[Array, Array | slice]:
    """Indices in units of `size` bytes, and the lanes that have one."""
    shape = surface.shape
    # A cube map's faces are stored to as layers.
    geometry.require(lanes, shape, "a2d" if shape.is_cube else shape.geometry)
    layer, axes = geometry.split([each.view(np.int32) for each in coordinates])
    x = axes[0]
    if in_bytes:
        if (bad := (x & (size - 1)) != 0).any():
            raise lanes.fault(bad, f"byte {x[bad][0]} of a row is misaligned for {size} bytes")
        x = x >> (size.bit_length() - 1)
    if shape.row_bytes % size:
        raise lanes.common_fault(f"the rows of a {shape} surface do not divide into {size} bytes")
    sides = shape.row_bytes // size, shape.slice_height, shape.slices
    places = list(zip([x, *axes[1:]], sides, strict=False))
    if layer is not None:
        places.append((layer & LAYER_MASK, shape.slices))
    # Seen as unsigned, a negative coordinate is past the far side.
    inside = np.logical_and.reduce([place.view(np.uint32) < side for place, side in places])
    is_all_inside = inside.all()
    if mode == "trap" and not is_all_inside:
        given = ", ".join(str(each.view(np.int32)[~inside][0]) for each in coordinates)
        raise lanes.fault(
            ~inside, f"({given}) is out of bounds of surface {surface.offset}, {shape}"
        )
    indices = np.zeros(1, np.int64)
    for place, side in reversed(places):
        indices = indices * side + (place if is_all_inside else np.clip(place, 0, side - 1))
    if mode == "zero" and not is_all_inside:
        return indices[inside], inside
    return indices, slice(None)


def _access(op: Opcode) -> Rule:
    is_raw = op.choose(("b", "p") if op.name == "sust" else ("b",)) == "b"
    geometry = take_geometry(op, cubes=False)
    take_hints(op)
    mode = op.choose(("trap", "clamp", "zero"), "trap")
    name, count = take_vector(op)
    dtype = DTYPES[name]

    def load(lanes: Lanes, surface: OpenSurface, *place: Array) -> list[Array]:
        size = dtype.itemsize * count
        indices, kept = _locate(
            lanes, surface, geometry=geometry, coordinates=place, size=size, mode=mode
        )
        values = np.zeros((lanes.count, count), dtype)
        values[kept] = surface.data.view(dtype).reshape(-1, count)[indices]
        if lanes.memory.footprint:
            lanes.memory.footprint.read(surface.data, indices, size)
        return list(values.T)

    def store(lanes: Lanes, surface: OpenSurface, *operands: Array) -> list[Array]:
        place = operands[:-count]
        values = list(operands[-count:])
        records = as_records(lanes, values if is_raw else to_texels(values, surface.shape))
        indices, kept = _locate(
            lanes,
            surface,
            geometry=geometry,
            coordinates=place,
            size=records.itemsize,
            mode=mode,
            in_bytes=is_raw,
        )
        surface.data.view(records.dtype)[indices] = records[kept]
        if lanes.memory.footprint:
            lanes.memory.footprint.wrote(surface.data, indices, records.itemsize)
        return []

    def run(lanes: Lanes, image: tuple[Array, ...], *values: list[Array]) -> list[Array]:
        place = image[1 : 1 + geometry.used]
        if values:
            return for_each_surface(lanes, image[0], store, *place, *values[0])
        return for_each_surface(lanes, image[0], load, *place)

    image = f"<b32*{geometry.written}>"
    if op.name == "suld":
        return Rule(f"{name}*{count}", image, run, RuleKind.LANES)
    return Rule("", f"{image} {name}*{count}", run, RuleKind.LANES)


DECODERS: dict[str, Decoder] = {"suld": _access, "sust": _access}
