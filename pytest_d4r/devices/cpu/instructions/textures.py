"""Texture reads. A launch's textures are 2D and have one level."""

import numpy as np

from pytest_d4r.devices.cpu.images import for_each_image
from pytest_d4r.devices.cpu.lanes import Lanes
from pytest_d4r.devices.cpu.numerics.formats import F16, F32
from pytest_d4r.devices.cpu.numerics.sampling import Sampling
from pytest_d4r.devices.cpu.rules import Decoder, Kind, Opcode, Rule
from pytest_d4r.launch import Array, Texture
from pytest_d4r.launch.model import FILTERS

_SRGB = 0x10
_ZERO = np.zeros(1, np.int32)


def _read(op: Opcode) -> Rule:
    op.choose(("2d",))
    channel = "rgba".index(op.choose(tuple("rgba"))) if op.name == "tld4" else None
    has_level = op.choose(("base", "level"), "") == "level"
    result = op.choose(("f32", "s32", "u32", "f16", "f16x2"))
    count = int(op.choose(("v2",) if result == "f16x2" else ("v4",))[1])
    coordinate = op.choose(("f32", "s32"))
    has_offset = len(op.shapes) - has_level == 3

    def sample(lanes: Lanes, texture: Texture, u: Array, v: Array, *shift: Array) -> list[Array]:
        if texture.sampler.flags & _SRGB:
            raise lanes.fault(np.ones(1, bool), "the cpu device does not read sRGB textures")
        sampling, offset = Sampling(texture), list(shift or (_ZERO, _ZERO))
        if channel is not None:
            words = sampling.gather(u, v, offset, channel)
        elif coordinate == "s32":
            words = sampling.fetch(u + offset[0], v + offset[1], clamps=has_level)
        elif texture.sampler.filter == FILTERS["linear"] and not sampling.gives_integers:
            words = sampling.linear(u, v, offset)
        else:
            words = sampling.point(u, v, offset)
        return [*words.T, *[np.zeros(1, np.uint32)] * (4 - words.shape[1])]

    def run(
        lanes: Lanes, image: tuple[Array, ...], *rest: list[Array]
    ) -> tuple[list[Array], Array]:
        offset = rest[-1] if has_offset else []
        channels = for_each_image(
            lanes, lanes.batch.images.textures, image[0], sample, *image[1:], *offset
        )
        if result.startswith("f16"):
            channels = [F16.round(F32.real(each)) for each in channels]
        if result == "f16x2":
            channels = [channels[n] | channels[n + 1].astype(np.uint32) << 16 for n in (0, 2)]
        return channels, np.ones(1, bool)

    operands = f"<{coordinate}*2>{f' {coordinate}' * has_level}{' s32*2' * has_offset}"
    return Rule(f"{result}*{count}|pred", operands, run, Kind.LANES)


def _query(op: Opcode) -> Rule:
    side, is_texture = op.choose(("width", "height")), op.name == "txq"

    def run(lanes: Lanes, place: tuple[str, Array, int]) -> Array:
        images = lanes.batch.images.textures if is_texture else lanes.batch.images.surfaces
        return for_each_image(
            lanes,
            images,
            place[1],
            lambda _, image: [np.array([getattr(image.shape, side)], np.uint32)],
        )[0]

    return Rule(op.choose(("b32",)), "[]", run, Kind.LANES)


DECODERS: dict[str, Decoder] = {"tex": _read, "tld4": _read, "txq": _query, "suq": _query}
