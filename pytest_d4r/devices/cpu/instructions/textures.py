"""Texture reads. A launch's textures have one level."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.images import OpenSurface, OpenTexture
from pytest_d4r.devices.cpu.instructions.geometries import (
    LAYER_MASK,
    Geometry,
    padded,
    take_geometry,
)
from pytest_d4r.devices.cpu.instructions.per_image import for_each_surface, for_each_texture
from pytest_d4r.devices.cpu.instructions.texels import border_texel
from pytest_d4r.devices.cpu.numerics.cubes import on_face
from pytest_d4r.devices.cpu.numerics.formats import F16, F32
from pytest_d4r.devices.cpu.numerics.sampling import Sampling, gives_integers
from pytest_d4r.devices.cpu.rules import Decoder, Opcode, Rule, RuleKind
from pytest_d4r.model import Array, ImageShape, Sampler
from pytest_d4r.model.launch import ADDRESS_MODES, FILTERS, READ_AS_INTEGER
from pytest_d4r.model.texels import CUBE_FACES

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


DECODERS: dict[str, Decoder] = {"tex": _read, "tld4": _read, "txq": _query, "suq": _query}
