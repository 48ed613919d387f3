"""How Hopper's texture units address and filter, as fitted to recordings."""

import numpy as np

from pytest_d4r.devices.cpu.numerics.formats import F16, F32, FORMATS, binade
from pytest_d4r.launch import Array, Texture
from pytest_d4r.launch.model import ADDRESS_MODES, NORMALIZED_COORDINATES, READ_AS_INTEGER

_WRAP, _CLAMP, _MIRROR, _BORDER = (ADDRESS_MODES[n] for n in ("wrap", "clamp", "mirror", "border"))
_COORDINATE_STEPS = 2.0**21  # a normalized coordinate is cut to this many steps
_FAR = 2.0**30
_FILTER_BITS = {"f16": 15, "f32": 28}


class Sampling:
    """Results are (lanes, channels) arrays of 32-bit words."""

    def __init__(self, texture: Texture) -> None:
        self._shape, sampler = texture.shape, texture.sampler
        self._element = self._shape.format.element
        self._data = texture.data.array.reshape(-1, self._shape.texel_bytes)
        self._sides = self._shape.width, self._shape.height
        self._is_normalized = bool(sampler.flags & NORMALIZED_COORDINATES)
        # Wrapping and mirroring need normalized coordinates.
        self._modes = [m if self._is_normalized or m == _BORDER else _CLAMP for m in sampler.address]
        is_integer = not self._element.is_float and self._element.scale == 1
        self.gives_integers = is_integer and (self._element.size == 4 or bool(sampler.flags & READ_AS_INTEGER))
        self._scale = self._element.scale
        if is_integer and not self.gives_integers:
            self._scale = int(np.iinfo(self._element.dtype).max)

    def _in_texels(self, axis: int, coordinate: Array) -> Array:
        place = np.nan_to_num(F32.double(F32.flush(coordinate)), copy=False, posinf=_FAR, neginf=-_FAR)
        if self._is_normalized:
            place = np.floor(place * _COORDINATE_STEPS) * (self._sides[axis] / _COORDINATE_STEPS)
        clipped: Array = np.clip(place, -_FAR, _FAR)
        return clipped

    def _stored(self, x: Array, y: Array, modes: list[int]) -> Array:
        indices, outside = [], None
        for index, side, mode in zip((x, y), self._sides, modes, strict=True):
            if mode == _WRAP:
                index = index % side
            elif mode == _MIRROR:
                index = np.minimum(index % (2 * side), ~index % (2 * side))
            indices.append(np.minimum(np.maximum(index, 0), side - 1))
            if mode == _BORDER:
                outside = (indices[-1] != index) | (False if outside is None else outside)
        raw = self._data.take(indices[1] * np.int64(self._sides[0]) + indices[0], axis=0, mode="clip")
        if outside is not None:
            raw[outside] = 0
        if self._shape.format.is_packed:
            return (raw.view(np.uint32) >> np.array([0, 10, 20, 30], np.uint32) & 1023).astype(np.uint16)
        return raw.view(self._element.bits if self._element.is_float else self._element.dtype)

    def _words(self, stored: Array) -> Array:
        if self._element.is_float:
            return stored if stored.itemsize == 4 else F16.real(stored).view(np.uint32)
        if self.gives_integers:
            return stored.astype(np.uint32)
        scale = np.float32([1023, 1023, 1023, 3] if self._shape.format.is_packed else self._scale)
        values = stored / scale
        return (np.maximum(values, -1) if stored.dtype.kind == "i" else values).view(np.uint32)

    def fetch(self, x: Array, y: Array) -> Array:
        """At integer coordinates."""
        return self._words(self._stored(x, y, [m if m == _BORDER else _CLAMP for m in self._modes]))

    def point(self, u: Array, v: Array, offset: list[Array]) -> Array:
        x, y = (np.floor(self._in_texels(n, c)).astype(np.int64) + offset[n] for n, c in enumerate((u, v)))
        return self._words(self._stored(x, y, self._modes))

    def _footprint(self, u: Array, v: Array, offset: list[Array]) -> tuple[list[Array], Array, Array]:
        """The four texels around a place, row by row, and its fractions in 256ths."""
        x, y = (np.floor(self._in_texels(n, c) * 256 - 127.5).astype(np.int64) for n, c in enumerate((u, v)))
        left, top = (x >> 8) + offset[0], (y >> 8) + offset[1]
        taps = [self._stored(left + dx, top + dy, self._modes) for dy in (0, 1) for dx in (0, 1)]
        return taps, (x & 255).astype(np.int32), (y & 255).astype(np.int32)

    def gather(self, u: Array, v: Array, offset: list[Array], channel: int) -> Array:
        taps = self._footprint(u, v, offset)[0]
        if channel >= self._shape.channels:
            return np.zeros((len(u), 4), np.uint32)
        return np.stack([self._words(taps[n])[:, channel] for n in (2, 3, 1, 0)], axis=1)

    def linear(self, u: Array, v: Array, offset: list[Array]) -> Array:
        taps, a, b = self._footprint(u, v, offset)
        corner = (a * b + 128) >> 8
        weights = np.stack([256 - a - b + corner, a - corner, b - corner, corner])[:, None]
        stored = np.stack([tap.T for tap in taps])
        blend = self._blend_floats if self._element.is_float else self._blend_normalized
        return blend(stored, weights).T

    def _blend_floats(self, stored: Array, weights: Array) -> Array:
        """Taps are cut to the precision of the largest, and the sum rounds to the texel's type."""
        form = FORMATS[self._element.name]
        values = form.double((F32.flush(stored) if form is F32 else stored) * (weights != 0))
        step = binade(np.abs(values).max(axis=0), form.min_exponent) * 2.0 ** (1 - _FILTER_BITS[form.name])
        total = (np.trunc(values / step) * weights).sum(axis=0) * (step / 256)
        return F32.flush(F32.round(form.quantize(total, "rna")))

    def _blend_normalized(self, stored: Array, weights: Array) -> Array:
        """Taps are widened to 16 bits, and so is the result."""
        taps = np.maximum(stored.astype(np.int64), -self._scale)
        top = 32767 if stored.dtype.kind == "i" else 65535
        if self._shape.format.is_packed:
            taps[:, :3], taps[:, 3] = taps[:, :3] << 6 | taps[:, :3] >> 4, taps[:, 3] * 21845
            total = (taps * weights).sum(axis=0) / 256
        else:
            total = (taps * weights).sum(axis=0) * top / (256 * self._scale)
        return F32.round(np.floor(total + 0.5) / top)
