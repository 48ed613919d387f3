"""A recipe's buffers and images, and what they are filled with."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_d4r.capture.dumps import image_shape
from pytest_d4r.launch import ELEMENTS, FORMATS, Array, Element, ImageShape, Region
from pytest_d4r.recipes.functions import Function, existing_file
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import read_bytes
from pytest_d4r.support.tables import Table

_GENERATORS = ("uniform", "normal", "integers", "range", "file", "function")
_FORMAT_CODES = {
    name: {f.channels: f.code for f in FORMATS.values() if f.element.name == name}
    for name in (each.element.name for each in FORMATS.values())
}


@dataclass(frozen=True, eq=False)
class Resource:
    name: str
    where: Table
    element: Element
    shape: tuple[int, ...]
    image: ImageShape | None = None
    regions: tuple[Region, ...] = ()

    @property
    def size(self) -> int:
        return self.image.size if self.image else math.prod(self.shape) * self.element.size

    @property
    def refills(self) -> bool:
        has_table = isinstance(self.where.value("fill", 0), dict)
        return has_table and self.where.table("fill").flag("each_frame")

    def typed(self, raw: Array) -> Array:
        if self.image:
            return self.image.texels(raw)
        return raw.view(self.element.dtype).reshape(self.shape)

    def raw(self, values: Any) -> Array:
        """Raises `ValueError` if `values` do not fit. Floats for a normalized type are scaled."""
        array, count = np.asarray(values), math.prod(self.shape)
        if array.dtype.kind not in "biufV" or array.size not in (1, count):
            raise ValueError(f"{self.name} takes {count} numbers, not {array.shape} {array.dtype}")
        with np.errstate(all="ignore"):
            if self.element.scale != 1 and array.dtype.kind == "f":
                scale = np.full(self.shape[-1], self.element.scale)
                if self.image and self.image.format.is_packed:
                    scale[-1] = 3
                array = array.reshape(self.shape if array.size > 1 else ())
                array = np.rint(array.clip(-(self.element.dtype.kind == "i"), 1) * scale)
            stored = array.astype(self.element.dtype)
        if array.dtype.kind == "f" and not self.element.is_float and (stored != array).any():
            raise ValueError(f"{self.name} is {self.element.name}, which cannot hold these numbers")
        whole = (
            stored.reshape(self.shape) if stored.size == count else np.resize(stored, self.shape)
        )
        return self.image.raw(whole) if self.image else whole.reshape(-1).view(np.uint8)

    def filled(self, values: Mapping[str, Any]) -> Array:
        try:
            return self._filled(values)
        except (ValueError, OverflowError, EOFError) as error:
            raise self.where.error("fill", str(error)) from None

    def _filled(self, values: Mapping[str, Any]) -> Array:
        given = self.where.value("fill", 0)
        if not isinstance(given, dict):
            return self.raw(given)
        fill, count = self.where.table("fill"), math.prod(self.shape)
        kind = _generator(fill)
        # Raw PCG64 words: NumPy promises that stream, and not its distributions'.
        seed = fill.integer("seed", int(digest(self.name)[:8], 16))
        stream = np.random.PCG64([seed, values["frame"]] if self.refills else seed)

        def uniform() -> Array:
            return np.asarray(stream.random_raw(count) >> 11) * 2.0**-53

        if kind == "function":
            offered = {**values, "shape": self.shape, "name": self.name}
            return self.raw(Function.named(fill, kind).call_with(offered))
        if kind == "file":
            return self._from_file(fill)
        pair = fill.array(kind)
        a, b = pair.number("[0]"), pair.number("[1]")
        if kind == "range":
            return self.raw(a + b * np.arange(count))
        if kind == "normal":  # a sum of twelve needs no libm, so every host gets the same bits
            return self.raw(a + b * (sum(uniform() for _ in range(12)) - 6))
        spread = a + (b - a) * uniform()
        return self.raw(np.floor(spread).astype(np.int64) if kind == "integers" else spread)

    def _from_file(self, fill: Table) -> Array:
        path = existing_file(fill, "file", fill.text("file"))
        data = read_bytes(path, limits.ALLOCATION_BYTES)
        if path.suffix == ".npy":
            return self.raw(np.load(io.BytesIO(data), allow_pickle=False))
        if len(data) != self.size:
            raise ValueError(f"{path} has {len(data)} bytes and {self.name} takes {self.size}")
        return np.frombuffer(data, np.uint8)


def _generator(fill: Table) -> str:
    fill.only(*_GENERATORS, "seed", "each_frame")
    if len(kinds := [key for key in fill if key in _GENERATORS]) != 1:
        raise fill.error("", f"takes exactly one of {', '.join(_GENERATORS)}")
    return kinds[0]


def parse_resources(root: Table) -> dict[str, Resource]:
    buffers, images = root.table("buffers"), root.table("images")
    resources = {name: _buffer(name, buffers.table(name)) for name in buffers}
    for name in images:
        if name in resources:
            raise images.error(name, "a buffer has this name too")
        resources[name] = _image(name, images.table(name))
    for resource in resources.values():
        if isinstance(resource.where.value("fill", 0), dict):
            _generator(resource.where.table("fill"))
    return resources


def _buffer(name: str, table: Table) -> Resource:
    table.only("type", "shape", "fill", "regions").value("shape")
    sides, element = table.array("shape"), table.choice("type", ELEMENTS)
    shape = tuple(sides.integer(key, least=1) for key in sides) or (1,)
    size = math.prod(shape) * element.size
    limits.check(size, limits.ALLOCATION_BYTES, f"{table.source}: the size of {name}")
    limits.check(len(shape), 32, f"{table.source}: the number of {name}'s sides")
    regions = [Region(0, size, element)]
    for region in table.tables("regions"):
        start = region.only("start", "bytes", "type", "ignore").integer("start", 0, most=size)
        stop = start + region.integer("bytes", size - start, most=size - start)
        kind = region.choice("type", ELEMENTS, element.name)
        regions.append(Region(start, stop, kind, region.flag("ignore")))
    return Resource(name, table, element, shape, regions=tuple(regions))


def _image(name: str, table: Table) -> Resource:
    table.only("width", "height", "channels", "format", "fill")
    codes, channels = table.choice("format", _FORMAT_CODES), table.integer("channels", 4)
    if not (code := codes.get(None) or codes.get(channels)):
        raise table.error("channels", f"this format has {' or '.join(map(str, codes))} channels")
    sides = table.integer("width"), table.integer("height")
    image = image_shape(*sides, channels, code, f"{table.source}: {table.place}")
    return Resource(name, table, image.format.element, (*sides[::-1], channels), image)
