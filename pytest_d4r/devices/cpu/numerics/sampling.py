"""How Hopper's texture units address and filter, as fitted to recordings."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from pytest_d4r.devices.cpu.numerics.arrays import at_least, at_most
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, FLOAT_FORMATS, FloatFormat, binade
from pytest_d4r.model import Array, ImageShape, Sampler
from pytest_d4r.model.launch import ADDRESS_MODES, NORMALIZED_COORDINATES, READ_AS_INTEGER
from pytest_d4r.model.texels import unpack_10_bits

_WRAP = ADDRESS_MODES["wrap"]
_CLAMP = ADDRESS_MODES["clamp"]
_MIRROR = ADDRESS_MODES["mirror"]
_BORDER = ADDRESS_MODES["border"]
_COORDINATE_STEPS = 2.0**21  # a normalized coordinate is cut to this many steps
_FAR = 2.0**30
_Addressed = tuple[Array, Array | None]  # indices inside the image, and which lanes read the border
_FILTER_BITS = {"f16": 15, "f32": 28}  # that a tap keeps, from the top of the largest
_GATHER_ORDER = (2, 3, 1, 0)  # `tld4` goes round the four taps, from the lower left


def gives_integers(shape: ImageShape, sampler: Sampler) -> bool:
    element = shape.format.element
    if element.is_float or element.scale > 1:
        return False
    return element.size == 4 or bool(sampler.flags & READ_AS_INTEGER)


class Sampling:
    """A place is a float64 array for each axis. Results are (lanes, channels) 32-bit words."""

    def __init__(
        self,
        shape: ImageShape,
        sampler: Sampler,
        data: Array,
        border: Array | None = None,
        layer: Array | None = None,
    ) -> None:
        """`border` is a texel's bytes. `layer` is each lane's slice, in layers and cube maps."""
        self._shape = shape
        self._element = shape.format.element
        self._data = data.reshape(-1, shape.texel_bytes)
        self._border = 0 if border is None else border
        self._layer = layer
        self._sides = shape.width, shape.slice_height, shape.slices
        self._is_normalized = bool(sampler.flags & NORMALIZED_COORDINATES) or shape.is_cube
        # Wrapping and mirroring need normalized coordinates.
        self._modes = [
            mode if self._is_normalized or mode == _BORDER else _CLAMP
            for mode in sampler.address_modes
        ]
        self.gives_integers = gives_integers(shape, sampler)
        self._scale = self._element.scale
        if not (self._element.is_float or self._scale > 1 or self.gives_integers):
            self._scale = int(np.iinfo(self._element.dtype).max)

    def _in_texels(self, axis: int, place: Array) -> Array:
        if not np.abs(place).max() < _FAR:
            place = np.nan_to_num(place).clip(-_FAR, _FAR)
        if self._is_normalized:
            return np.floor(place * _COORDINATE_STEPS) * (self._sides[axis] / _COORDINATE_STEPS)
        return place

    def _address(self, axis: int, index: Array, mode: int) -> _Addressed:
        side = self._sides[axis]
        if index.min() >= 0 and index.max() < side:
            return index, None
        if mode == _WRAP:
            return index % side, None
        if mode == _MIRROR:
            # `~index` is `-1 - index`, its image in the mirror at the edge.
            return np.minimum(index % (2 * side), ~index % (2 * side)), None
        clamped = at_most(at_least(index, 0), side - 1)
        outside = (clamped != index) if mode == _BORDER else None
        return clamped, outside

    def _stored(self, axes: Sequence[_Addressed]) -> Array:
        index = axes[-1][0].astype(np.int64, copy=False)
        for axis in reversed(range(len(axes) - 1)):
            index = index * self._sides[axis] + axes[axis][0]
        if self._layer is not None:
            index = index + self._layer * (self._sides[0] * self._sides[1])
        raw = self._data.take(index, axis=0, mode="clip")
        for _, outside in axes:
            if outside is not None:
                raw[outside] = self._border
        if self._shape.format.is_packed:
            return unpack_10_bits(raw.view(np.uint32))
        return raw.view(self._element.bits if self._element.is_float else self._element.dtype)

    def _words(self, stored: Array) -> Array:
        if self._element.is_float:
            return stored if stored.itemsize == 4 else F16.real(stored).view(np.uint32)
        if self.gives_integers:
            return stored.astype(np.uint32)
        scale = [1023, 1023, 1023, 3] if self._shape.format.is_packed else self._scale
        values: Array = stored / np.array(scale, np.float32)
        return (np.maximum(values, -1) if stored.dtype.kind == "i" else values).view(np.uint32)

    def fetch(self, indices: Sequence[Array], *, clamps: bool) -> Array:
        """At integer coordinates. Whatever the sampler, `tex.level` clamps and others give zero."""
        mode = _CLAMP if clamps else _BORDER
        axes = [self._address(axis, index, mode) for axis, index in enumerate(indices)]
        return self._words(self._stored(axes))

    def point(self, place: Sequence[Array], offset: Sequence[Array]) -> Array:
        axes = []
        for axis, coordinate in enumerate(place):
            index = np.floor(self._in_texels(axis, coordinate)).astype(np.int64) + offset[axis]
            axes.append(self._address(axis, index, self._modes[axis]))
        return self._words(self._stored(axes))

    def _footprint(
        self, place: Sequence[Array], offset: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The texels around a place, with x changing fastest, and its fractions in 256ths."""
        neighbours = []
        fractions = []
        for axis, coordinate in enumerate(place):
            # Texel centres lie half a texel in, which is 128. The other 0.5 rounds to nearest.
            fixed = np.floor(self._in_texels(axis, coordinate) * 256 - 127.5).astype(np.int64)
            fixed += offset[axis] * 256
            mode = self._modes[axis]
            if mode == _CLAMP and len(place) == 3:  # only there does it sway how weights round
                fixed = fixed.clip(0, (self._sides[axis] - 1) * 256)
            first = fixed >> 8
            neighbours.append([self._address(axis, index, mode) for index in (first, first + 1)])
            fractions.append((fixed & 255).astype(np.int32))
        taps = [self._stored(corner[::-1]) for corner in product(*reversed(neighbours))]
        return taps, fractions

    def gather(self, place: Sequence[Array], offset: Sequence[Array], channel: int) -> Array:
        taps, _ = self._footprint(place, offset)
        if channel >= self._shape.channels:
            return np.zeros((len(place[0]), 4), np.uint32)
        return np.stack([self._words(taps[tap])[:, channel] for tap in _GATHER_ORDER], axis=1)

    def linear(self, place: Sequence[Array], offset: Sequence[Array]) -> Array:
        taps, fractions = self._footprint(place, offset)
        weights = np.stack(_weights(*fractions))
        # As (taps, channels, lanes), with the lanes side by side in memory.
        stored = np.empty((len(taps), *taps[0].T.shape), taps[0].dtype)
        np.stack([tap.T for tap in taps], out=stored)
        if not self._element.is_float:
            return self._blend_normalized(stored, weights[:, None]).T
        # A tap is touched unless it is the far one along an axis whose fraction is zero.
        touched = [np.ones(len(fractions[0]), bool)]
        for fraction in fractions:
            touched += [each & (fraction != 0) for each in touched]
        is_touched = np.stack(touched)
        channels = stored.swapaxes(0, 1)
        return np.stack([self._blend_floats(each, weights, is_touched) for each in channels]).T

    def _blend_floats(self, stored: Array, weights: Array, touched: Array) -> Array:
        """Taps are cut to the precision of the largest, and the sum rounds to the texel's type."""
        form = FLOAT_FORMATS[self._element.name]
        real = F32.double(F32.flush(stored)) if form is F32 else F16.real(stored)
        weights = weights.astype(real.dtype)
        nonfinite = None
        # Infinities and NaNs count even where a weight rounds to 0.
        if (stored & form.magnitude).max() >= form.infinity:
            nonfinite = np.where(touched & ~np.isfinite(real), real, 0).sum(axis=0)
            real = np.where(np.isfinite(real), real, 0)
        total = _cut_sum(real[:4], weights[:4], form)
        if len(real) > 4:  # the second slice of a volume
            total = total.astype(np.float64) + _cut_sum(real[4:], weights[4:], form)
        if (zeros := np.flatnonzero(total == 0)).size and stored.max() >= form.sign:
            all_negative = (np.signbit(real[:, zeros]) | ~touched[:, zeros]).all(axis=0)
            total[zeros[all_negative]] = -0.0
        total.view(f"u{total.itemsize}")[...] |= 1  # a spare bit, which makes ties round outward
        if nonfinite is not None:
            total = np.where(nonfinite == 0, total, nonfinite)
        rounded = form.round(total)
        return F32.flush(rounded) if form is F32 else F16.real(rounded).view(np.uint32)

    def _blend_normalized(self, stored: Array, weights: Array) -> Array:
        """Taps are widened to 16 bits, and so is the result."""
        taps = stored.astype(np.int32)
        if self._shape.format.is_packed:
            # Widening repeats the bits: 10 of a colour, and 2 of alpha.
            taps[:, :3] = (taps[:, :3] << 6) | (taps[:, :3] >> 4)
            taps[:, 3] *= 0x5555
        total = (taps * weights).sum(axis=0, dtype=np.int32)
        if stored.dtype == np.int8:  # about total * 128 / 127, in the steps that fit recordings
            wide = total + (((total >> 4) + (total >> 12) + 4) >> 3)
        else:
            widening = 0x101 if stored.itemsize == 1 else 1
            wide = (total * widening + 128) >> 8
        top = 32767 if stored.dtype.kind == "i" else 65535
        return F32.round(np.maximum(wide, -top) / top)


def _cut_sum(taps: Array, weights: Array, form: FloatFormat) -> Array:
    largest = (np.abs(taps) * at_most(weights, 1)).max(axis=0)
    step = binade(largest, form.min_exponent) * 2.0 ** (1 - _FILTER_BITS[form.name])
    total: Array = (np.trunc(taps / step) * weights).sum(axis=0) * (step / 256)
    return total


def _weights(a: Array, b: Array | None = None, c: Array | None = None) -> list[Array]:
    """In 256ths, from the fractions. Each slice's share is split along x, and then along y."""
    if b is None:
        return [256 - a, a]
    if c is None:
        corner = _share(a, b)
        return [256 - a - b + corner, a - corner, b - corner, corner]
    weights = []
    for whole in (256 - c, c):
        right = _share(whole, a)
        left = whole - right
        first = _share(left, 256 - b)
        last = _share(right, b)
        weights += [first, right - last, left - first, last]
    return weights


def _share(whole: Array, fraction: Array) -> Array:
    """So many 256ths of `whole`, to nearest."""
    share: Array = (whole * fraction + 128) >> 8
    return share
