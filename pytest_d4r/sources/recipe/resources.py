"""A recipe's buffers and images, and what they are filled with."""

import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_d4r.model import ELEMENTS, FORMATS, Array, Element, ImageShape, Region
from pytest_d4r.model.relocation import WORD
from pytest_d4r.model.texels import CUBE_FACES
from pytest_d4r.sources.capture.d4r_layout import image_shape
from pytest_d4r.sources.recipe.functions import UserFunction, existing_file
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import read_bytes
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import counted, suggest

_GENERATORS = ("uniform", "normal", "integers", "range", "file", "function")
_MEMORY_KEYS = ("type", "shape", "fill", "regions", "pointers")
_IMAGE_KEYS = ("width", "height", "channels", "format")
# By element and then by channels, where None stands for any number of them.
_FORMAT_CODES = {
    name: {each.channels: each.code for each in FORMATS.values() if each.element.name == name}
    for name in (each.element.name for each in FORMATS.values())
}


class Target(NamedTuple):
    """A byte of a buffer or of a variable."""

    name: str
    delta: int
    is_undeclared: bool = False  # whether it is a variable that the recipe does not name


@dataclass(frozen=True, eq=False)
class Resource:
    name: str
    where: Table
    element: Element
    shape: tuple[int, ...]
    image: ImageShape | None = None
    regions: tuple[Region, ...] = ()
    symbol: str = ""  # for a variable of the module
    pointers: Mapping[int, Target] = field(default_factory=dict)  # by byte offset
    over: Target | None = None  # for an image whose texels are a buffer's
    pitch: int = 0

    @property
    def may_hold_pointers(self) -> bool:
        types = {region.element.name for region in self.regions if region.element}
        return "pointers" in self.where or bool(types & {"u64", "s64"})

    @property
    def size(self) -> int:
        return self.image.size if self.image else math.prod(self.shape) * self.element.size

    @property
    def refills(self) -> bool:
        has_table = isinstance(self.where.value("fill", 0), dict)
        return has_table and self.where.table("fill").flag("each_frame")

    @property
    def fill_file(self) -> Path | None:
        """The data or the Python file that it is filled from."""
        if not isinstance(self.where.value("fill", 0), dict):
            return None
        fill = self.where.table("fill")
        if "function" in fill:
            return UserFunction.named(fill, "function").path
        return existing_file(fill, "file", fill.text("file")) if "file" in fill else None

    def typed(self, raw: Array) -> Array:
        if self.image:
            return self.image.texels(raw).reshape(self.shape)
        return raw.view(self.element.dtype).reshape(self.shape)

    def raw(self, values: Any) -> Array:
        """Raises `ValueError` if `values` do not fit. Floats for a normalized type are scaled."""
        array = np.asarray(values)
        count = math.prod(self.shape)
        if array.dtype.kind not in "biufV" or array.size not in (1, count):
            raise ValueError(
                f"{self.name} takes {counted(count, 'number')}, not {array.shape} {array.dtype}"
            )
        with np.errstate(all="ignore"):
            if self.element.scale != 1 and array.dtype.kind == "f":
                array = self._scaled(array)
            stored = array.astype(self.element.dtype)
        if array.dtype.kind == "f" and not self.element.is_float and (stored != array).any():
            raise ValueError(f"{self.name} is {self.element.name}, which cannot hold these numbers")
        if stored.size != count:  # one number for all
            stored = np.resize(stored, self.shape)
        whole = stored.reshape(self.shape)
        return self.image.raw(whole) if self.image else whole.reshape(-1).view(np.uint8)

    def _scaled(self, floats: Array) -> Array:
        """From 0 to 1, or from -1 for a signed type, to the integers that stand for them."""
        scale = np.full(self.shape[-1], self.element.scale)
        if self.image and self.image.format.is_packed:
            scale[-1] = 3  # its alpha has two bits
        lowest = -1 if self.element.dtype.kind == "i" else 0
        floats = floats.reshape(self.shape if floats.size > 1 else ())
        scaled: Array = np.rint(floats.clip(lowest, 1) * scale)
        return scaled

    def filled(self, values: Mapping[str, Any]) -> Array:
        try:
            return self._filled(values)
        except (ValueError, OverflowError, EOFError) as error:
            raise self.where.error("fill", str(error)) from None

    def _filled(self, values: Mapping[str, Any]) -> Array:
        given = self.where.value("fill", 0)
        if not isinstance(given, dict):
            return self.raw(given)
        fill = self.where.table("fill")
        count = math.prod(self.shape)
        kind = _generator(fill)
        # Raw PCG64 words: NumPy promises that stream, and not its distributions'.
        seed = fill.integer("seed", int(digest(self.name)[:8], 16))
        stream = np.random.PCG64([seed, values["frame"]] if self.refills else seed)

        def uniform() -> Array:
            # The top 53 bits of a word fill a double's significand.
            return np.asarray(stream.random_raw(count) >> 11) * 2.0**-53

        if kind == "function":
            offered = {**values, "shape": self.shape, "name": self.name}
            return self.raw(UserFunction.named(fill, kind).call_with(offered))
        if kind == "file":
            return self._from_file(fill)
        pair = fill.array(kind)
        numbers = (pair.number("[0]"), pair.number("[1]"))
        if kind == "range":
            start, stride = numbers
            return self.raw(start + stride * np.arange(count))
        if kind == "normal":  # a sum of twelve needs no libm, so every host gets the same bits
            mean, deviation = numbers
            return self.raw(mean + deviation * (sum(uniform() for _ in range(12)) - 6))
        low, high = numbers
        spread = low + (high - low) * uniform()
        return self.raw(np.floor(spread).astype(np.int64) if kind == "integers" else spread)

    def _from_file(self, fill: Table) -> Array:
        path = existing_file(fill, "file", fill.text("file"))
        data = read_bytes(path, limits.ALLOCATION_BYTES)
        if path.suffix == ".npy":
            return self.raw(np.load(io.BytesIO(data), allow_pickle=False))
        if len(data) != self.size:
            held = counted(len(data), "byte")
            raise ValueError(f"{path} has {held} and {self.name} takes {self.size:,}")
        return np.frombuffer(data, np.uint8)


def _generator(fill: Table) -> str:
    fill.only(*_GENERATORS, "seed", "each_frame")
    if len(kinds := [key for key in fill if key in _GENERATORS]) != 1:
        raise fill.error("", f"takes exactly one of {', '.join(_GENERATORS)}")
    return kinds[0]


def parse_resources(root: Table) -> dict[str, Resource]:
    resources: dict[str, Resource] = {}
    for kind, parse in (("buffers", _buffer), ("images", _image), ("variables", _variable)):
        tables = root.table(kind)
        for name in tables:
            if not name:
                raise tables.error("", "a name cannot be empty")
            if name in resources:
                raise tables.error(name, f"{resources[name].where.place} has this name too")
            resources[name] = parse(name, tables.table(name))
    # Fills run only when a launch is loaded, but a misspelled one is reported now.
    for resource in resources.values():
        if isinstance(resource.where.value("fill", 0), dict):
            _generator(resource.where.table("fill"))
    return {name: _with_targets(each, resources) for name, each in resources.items()}


def find_resource(
    table: Table, key: str, name: str, resources: Mapping[str, Resource], *, is_image: bool
) -> Resource:
    fitting = {each.name: each for each in resources.values() if bool(each.image) == is_image}
    if name in fitting:
        return fitting[name]
    if name in resources and not is_image:
        raise table.error(key, f'{name} is an image. Write {{ texture = "{name}" }} or surface.')
    kind = "image" if is_image else "buffer"
    raise table.error(key, f"there is no {kind} {name!r}. {suggest(name, fitting)}")


def parse_target(table: Table, key: str, resources: Mapping[str, Resource]) -> Target:
    """From "x" or "x + 256"."""
    name, _, offset = map(str.strip, table.text(key).partition("+"))
    size = find_resource(table, key, name, resources, is_image=False).size
    # As a table, so that the offset gets the arithmetic and the errors of any other number.
    delta = Table({key: offset or 0}, table.source, table.place).integer(key, most=size)
    return Target(name, delta)


def _with_targets(resource: Resource, resources: Mapping[str, Resource]) -> Resource:
    if "over" in resource.where:
        return replace(resource, over=parse_target(resource.where, "over", resources))
    table = resource.where.table("pointers")
    pointers = {}
    for key in table:
        if not re.fullmatch(r"[0-9]{1,18}", key) or int(key) % WORD:
            raise table.error(key, "this key must be an offset in bytes, and a multiple of 8")
        if int(key) + WORD > resource.size:
            raise table.error(
                key, f"is outside the {counted(resource.size, 'byte')} of {resource.name}"
            )
        pointers[int(key)] = parse_target(table, key, resources)
    return replace(resource, pointers=pointers) if pointers else resource


def _buffer(name: str, table: Table) -> Resource:
    table.only(*_MEMORY_KEYS).value("shape")  # a variable may leave it out, but not a buffer
    return _memory(name, table)


def _variable(name: str, table: Table) -> Resource:
    table.only(*_MEMORY_KEYS, "symbol")
    return replace(_memory(name, table), symbol=table.text("symbol", "") or name)


def _memory(name: str, table: Table) -> Resource:
    sides = table.array("shape")
    element = table.choice("type", ELEMENTS)
    shape = tuple(sides.integer(key, least=1) for key in sides) or (1,)
    size = math.prod(shape) * element.size
    limits.check(size, limits.ALLOCATION_BYTES, f"{table.source}: the size of {name}")
    limits.check(len(shape), 32, f"{table.source}: the number of {name}'s sides")
    regions = [Region(0, size, element)]
    for region in table.tables("regions"):
        region.only("start", "bytes", "type", "ignore")
        start = region.integer("start", 0, most=size)
        stop = start + region.integer("bytes", size - start, most=size - start)
        kind = region.choice("type", ELEMENTS, element.name)
        regions.append(Region(start, stop, kind, ignored=region.flag("ignore")))
    return Resource(name, table, element, shape, regions=tuple(regions))


def _image(name: str, table: Table) -> Resource:
    if "over" in table:
        table.only(*_IMAGE_KEYS, "over", "pitch")
    else:
        table.only(*_IMAGE_KEYS, "depth", "layers", "cube", "fill", "over")
    codes = table.choice("format", _FORMAT_CODES)
    channels = table.integer("channels", 4)
    if not (code := codes.get(None) or codes.get(channels)):
        raise table.error("channels", f"must be {' or '.join(map(str, codes))} for this format")
    geometry, axes = _geometry(table)
    width = table.integer("width")
    has_height = "height" in table
    image = image_shape(
        width=width,
        height=table.integer("height", 1),
        channels=channels,
        code=code,
        place=f"{table.source}: {table.place}",
        geometry=geometry,
        slices=math.prod(axes),
    )
    if has_height:
        axes.append(image.slice_height)
    pitch = table.integer("pitch", image.row_bytes) if has_height else 0
    shape = (*axes, width, channels)
    return Resource(name, table, image.format.element, shape, image=image, pitch=pitch)


def _geometry(table: Table) -> tuple[str, list[int]]:
    """Its name in PTX, and the lengths of the axes that come before the rows."""
    is_cube = table.flag("cube")
    if "depth" in table and (is_cube or "layers" in table):
        raise table.error("depth", "cannot be used with `layers` or `cube`")
    if "depth" in table or is_cube or "pitch" in table:
        table.value("height")  # this raises if it is missing
    if "depth" in table:
        return "3d", [table.integer("depth", least=1)]
    geometry = "2d" if "height" in table else "1d"
    axes = []
    if is_cube:
        geometry = "cube"
        axes = [CUBE_FACES]
    if "layers" in table:
        return f"a{geometry}", [table.integer("layers", least=1), *axes]
    return geometry, axes
