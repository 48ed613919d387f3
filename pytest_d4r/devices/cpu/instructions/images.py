"""Texture reads, and surface loads and stores. A launch's textures have one level.

Lanes can name different images in one instruction, so it runs once for each handle. Colours are
converted to a texel's format as Hopper converts them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes, OpenSurface, OpenTexture
from pytest_d4r.devices.cpu.instructions.conversions import carried_nan
from pytest_d4r.devices.cpu.instructions.moves import take_hints, take_vector
from pytest_d4r.devices.cpu.memory import as_records
from pytest_d4r.devices.cpu.numerics.cubes import on_face
from pytest_d4r.devices.cpu.numerics.formats import F16, F32
from pytest_d4r.devices.cpu.numerics.sampling import Sampling, gives_integers
from pytest_d4r.devices.cpu.rules import DTYPES, Decoder, Opcode, Rule, RuleKind, select
from pytest_d4r.model import Array, ImageShape, Sampler
from pytest_d4r.model.launch import ADDRESS_MODES, FILTERS, READ_AS_INTEGER
from pytest_d4r.model.texels import CUBE_FACES

LAYER_MASK = 0xFFFF  # the bits of a layer's number that count


class Geometry(NamedTuple):
    name: str
    axes: int
    is_layered: bool = False  # the layer comes first

    @property
    def is_cube(self) -> bool:
        return self.name.endswith("cube")

    @property
    def used(self) -> int:
        """How many coordinates count."""
        return self.axes + 1 if self.is_layered else self.axes

    @property
    def written(self) -> int:
        """How many the instruction has."""
        return padded(self.used)

    def split(self, coordinates: Sequence[Array]) -> tuple[Array | None, list[Array]]:
        """The layer, and the place in it."""
        if self.is_layered:
            return coordinates[0], list(coordinates[1 : self.used])
        return None, list(coordinates[: self.used])

    def require(self, lanes: Lanes, shape: ImageShape, actual: str) -> None:
        """A 1D instruction can also take the first row of a 2D array."""
        if actual != self.name and (self.name, actual) != ("1d", "2d"):
            raise lanes.common_fault(f"the instruction is for a {self.name} image, and has {shape}")


_GEOMETRIES = {
    each.name: each
    for each in (
        Geometry("1d", 1),
        Geometry("2d", 2),
        Geometry("3d", 3),
        Geometry("cube", 3),
        Geometry("a1d", 1, is_layered=True),
        Geometry("a2d", 2, is_layered=True),
        Geometry("acube", 3, is_layered=True),
    )
}


def take_geometry(op: Opcode, *, cubes: bool) -> Geometry:
    names = [name for name, each in _GEOMETRIES.items() if cubes or not each.is_cube]
    return _GEOMETRIES[op.choose(names)]


def padded(count: int) -> int:
    """PTX has no vectors of three."""
    return 4 if count == 3 else count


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


_ALPHA_STEPS = (192, 512, 832)  # a 2-bit alpha is made from a 10-bit one


def _normalize(words: Array, scale: int, *, signed: bool) -> Array:
    """Fitted to Hopper: cut to four more bits than the texel has, scale, and round half down."""
    values = F32.real(words)
    steps = 16 * (scale + 1)
    size = np.fmin(np.fmax(np.abs(values) if signed else values, 0), 1)
    scaled = (size * steps).astype(np.int64) * scale
    whole = (scaled + (steps // 2 - 1)) >> (steps.bit_length() - 1)  # `steps` is a power of two
    return np.where(values < 0, -whole, whole) if signed else whole


def to_texels(channels: list[Array], shape: ImageShape) -> list[Array]:
    """32-bit channels as `sust.p` stores them."""
    element = shape.format.element
    absent = [np.zeros(1, np.uint32)] * 4
    channels = [*channels, *absent][: shape.channels]
    if shape.format.is_packed:
        red, green, blue, alpha = (_normalize(each, 1023, signed=False) for each in channels)
        alpha = np.searchsorted(_ALPHA_STEPS, alpha, side="right")
        return [(red | (green << 10) | (blue << 20) | (alpha << 30)).astype(np.uint32)]
    if element.is_float:
        return channels if element.size == 4 else [_to_half(each) for each in channels]
    signed = element.dtype.kind == "i"
    if element.scale > 1:
        wholes = [_normalize(each, element.scale, signed=signed) for each in channels]
    else:
        limits = np.iinfo(element.dtype)
        if signed:
            channels = [each.view(np.int32) for each in channels]
        wholes = [np.clip(each, limits.min, limits.max) for each in channels]
    return [each.astype(element.dtype) for each in wholes]


def _to_half(words: Array) -> Array:
    cut = F16.round(F32.real(words), "rz")
    return select(F32.is_nan(words), carried_nan(words, F16, F32), cut)


def border_texel(colour: tuple[float, ...], shape: ImageShape, *, as_integer: bool) -> Array:
    """The bytes that a texture has outside its sides."""
    words = np.array(colour, np.float32).view(np.uint32)
    element = shape.format.element
    if element.is_float or element.scale > 1:
        return np.concatenate(to_texels(list(words[:, None]), shape)).view(np.uint8)
    if not as_integer:
        limits = np.iinfo(element.dtype)
        words = _normalize(words, limits.max, signed=limits.min < 0)
    return words[: shape.channels].astype(element.dtype).view(np.uint8)


# Flags of a sampler, as the CUDA driver numbers them.
_SRGB = 0x10
_SEAMLESS = 0x40
_NO_OFFSET = [np.zeros(1, np.int32)] * 3
_NO_CHANNEL = np.zeros(1, np.uint32)


@dataclass(frozen=True)
class _Read:
    geometry: Geometry
    gathered: int | None  # the channel of a `tld4`
    has_level: bool
    has_integer_coordinates: bool

    def sample(self, lanes: Lanes, texture: OpenTexture | None, *operands: Array) -> list[Array]:
        """The operands are the coordinates, and then any offsets."""
        if texture is None:
            return [_NO_CHANNEL] * 4
        sampler = texture.sampler or self._blank_sampler()
        self._check(lanes, texture, sampler)
        if self.geometry.name == "1d" and self.has_integer_coordinates != texture.is_linear:
            return [_NO_CHANNEL] * 4  # linear memory takes integers, and an array takes floats
        words = self._words(texture, sampler, operands)
        return [*words.T, *[_NO_CHANNEL] * (4 - words.shape[1])]

    def _blank_sampler(self) -> Sampler:
        """What Hopper applies to a surface, unless a texture has left a sampler in its slot."""
        outside = ADDRESS_MODES["clamp" if self.gathered is None else "border"]
        return Sampler((outside, outside), flags=READ_AS_INTEGER)

    def _check(self, lanes: Lanes, texture: OpenTexture, sampler: Sampler) -> None:
        self.geometry.require(lanes, texture.shape, texture.shape.geometry)
        crosses_edges = sampler.filter == FILTERS["linear"] or self.gathered is not None
        lacking = ""
        if sampler.flags & _SRGB:
            lacking = "sRGB textures"
        elif sampler.flags & _SEAMLESS and self.geometry.is_cube and crosses_edges:
            lacking = "across the edges of a seamless cube map"
        elif any(sampler.border) and texture.shape.format.is_packed:
            lacking = "a 10-bit texture with a border colour"
        elif self.has_integer_coordinates and self.geometry.name != texture.shape.geometry:
            lacking = "a 2D array at one integer coordinate"
        if lacking:
            raise lanes.common_fault(f"the cpu device does not read {lacking}")

    def _words(self, texture: OpenTexture, sampler: Sampler, operands: Sequence[Array]) -> Array:
        shape = texture.shape
        layer, axes = self.geometry.split(operands)
        offset = [*operands[self.geometry.used :], *_NO_OFFSET]
        if self.has_integer_coordinates:
            indices = [each.view(np.int32) + offset[axis] for axis, each in enumerate(axes)]
            if layer is not None:  # it is one more axis
                indices += [*_NO_OFFSET[: 2 - len(axes)], layer & LAYER_MASK]
            sampling = Sampling(shape, sampler, texture.data)
            return sampling.fetch(indices, clamps=self.has_level)
        place, layer = self._on_slice(shape, layer, axes)
        border = None
        if any(sampler.border):
            border = border_texel(sampler.border, shape, as_integer=gives_integers(shape, sampler))
        sampling = Sampling(shape, sampler, texture.data, border=border, layer=layer)
        if self.gathered is not None:
            return sampling.gather(place, offset, self.gathered)
        if sampler.filter == FILTERS["linear"] and not sampling.gives_integers:
            return sampling.linear(place, offset)
        return sampling.point(place, offset)

    def _on_slice(
        self, shape: ImageShape, layer: Array | None, axes: list[Array]
    ) -> tuple[list[Array], Array | None]:
        """The float coordinates, and the slice that a layer and a cube's face come to."""
        if layer is not None:
            faces = CUBE_FACES if shape.is_cube else 1
            last = shape.slices // faces - 1
            layer = np.minimum(layer & LAYER_MASK, last).astype(np.int64) * faces
        if shape.is_cube:
            face, *place = on_face(*axes)
            layer = face if layer is None else layer + face
        else:
            place = [F32.double(F32.flush(each)) for each in axes]
        if self.geometry.name == "1d":  # it is read as 2D at y = 0, which is half border
            place.append(np.zeros_like(place[0]))
        return place, layer


def _read(op: Opcode) -> Rule:
    gathered = "rgba".index(op.choose(tuple("rgba"))) if op.name == "tld4" else None
    has_level = op.choose(("base", "level"), "") == "level"
    result = op.choose(("f32", "s32", "u32", "f16", "f16x2"))
    count = 2 if result == "f16x2" else 4
    op.choose((f"v{count}",))
    coordinate = op.choose(("f32", "s32"))
    geometry = take_geometry(op, cubes=coordinate == "f32")
    read = _Read(geometry, gathered, has_level, has_integer_coordinates=coordinate == "s32")
    has_offset = len(op.shapes) == (4 if has_level else 3)

    def run(
        lanes: Lanes, image: tuple[Array, ...], *rest: list[Array]
    ) -> tuple[list[Array], Array]:
        place = image[1 : 1 + geometry.used]
        offset = rest[-1] if has_offset else []
        channels = for_each_texture(lanes, image[0], read.sample, *place, *offset)
        if result.startswith("f16"):
            channels = [F16.round(F32.real(each)) for each in channels]
        if result == "f16x2":
            channels = [channels[n] | (channels[n + 1].astype(np.uint32) << 16) for n in (0, 2)]
        return channels, np.ones(1, bool)  # the predicate says that the texels are resident

    # A layer is an integer among floats, so those coordinates travel as plain words.
    is_mixed = geometry.is_layered or coordinate == "s32"
    operands = [f"<{'b32' if is_mixed else 'f32'}*{geometry.written}>"]
    if has_level:
        operands.append(coordinate)
    if has_offset:
        operands.append(f"s32*{padded(geometry.axes)}")
    return Rule(f"{result}*{count}|pred", " ".join(operands), run, RuleKind.LANES)


def _query(op: Opcode) -> Rule:
    side = op.choose(("width", "height"))
    for_each = for_each_texture if op.name == "txq" else for_each_surface

    def measure(_: Lanes, image: OpenTexture | OpenSurface | None) -> list[Array]:
        if image is None:
            return [_NO_CHANNEL]
        length = image.shape.width if side == "width" else image.shape.slice_height
        return [np.array([length], np.uint32)]

    def run(lanes: Lanes, place: tuple[str, Array, int]) -> Array:
        return for_each(lanes, place[1], measure)[0]

    return Rule(op.choose(("b32",)), "[]", run, RuleKind.LANES)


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


DECODERS: dict[str, Decoder] = {
    "tex": _read,
    "tld4": _read,
    "txq": _query,
    "suq": _query,
    "suld": _access,
    "sust": _access,
}
