"""Converts colours to a texel's format, as Hopper does."""

import numpy as np

from pytest_d4r.devices.cpu.instructions.conversions import carried_nan
from pytest_d4r.devices.cpu.numerics.formats import F16, F32
from pytest_d4r.devices.cpu.rules import select
from pytest_d4r.model import Array, ImageShape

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
