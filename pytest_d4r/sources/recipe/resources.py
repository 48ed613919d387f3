"""A recipe's buffers and images, and what they are filled with."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from pytest_d4r.model import ELEMENTS, FORMATS, Array, Element, ImageShape, Region
from pytest_d4r.model.relocation import WORD
from pytest_d4r.model.texels import CUBE_FACES
from pytest_d4r.sources.capture.d4r_layout import image_shape
from pytest_d4r.sources.capture.facts import ElementName
from pytest_d4r.sources.recipe.functions import UserFunction, existing_file
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import read_bytes
from pytest_d4r.support.schema import Number, Place, Positive, Schema, Whole, convert
from pytest_d4r.support.text import counted, suggest

_GENERATORS = ("uniform", "normal", "integers", "range", "file", "function")
# By element and then by channels, where None stands for any number of them.
_FORMAT_CODES = {
    name: {each.channels: each.code for each in FORMATS.values() if each.element.name == name}
    for name in (each.element.name for each in FORMATS.values())
}


if TYPE_CHECKING:
    _FormatName = str
else:
    _FormatName = Literal[*_FORMAT_CODES]
_Shape = Positive | Annotated[tuple[Positive, ...], Meta(max_length=32)]  # NumPy's own limit


class _Generator(Schema):
    """A `fill` that is a table."""

    uniform: tuple[Number, Number] | None = None
    normal: tuple[Number, Number] | None = None
    integers: tuple[Number, Number] | None = None
    range: tuple[Number, Number] | None = None
    file: str | None = None
    function: str | None = None
    seed: Whole | None = None
    each_frame: bool = False

    def __post_init__(self) -> None:
        if sum(getattr(self, key) is not None for key in _GENERATORS) != 1:
            raise ValueError(f"takes exactly one of {', '.join(_GENERATORS)}")


class _RegionTable(Schema):
    start: Whole = 0
    bytes: Whole | None = None
    type: ElementName | None = None
    ignore: bool = False


class BufferTable(Schema):
    type: ElementName
    shape: _Shape
    fill: Any = None
    regions: Annotated[tuple[_RegionTable, ...], Meta(max_length=limits.REGIONS)] = ()
    pointers: dict[Whole, str] | None = None


class VariableTable(BufferTable):
    shape: _Shape = ()
    symbol: str = ""


class ImageTable(Schema):
    format: _FormatName
    width: Whole
    height: Whole | None = None
    channels: Whole = 4
    depth: Positive | None = None
    layers: Positive | None = None
    cube: bool = False
    fill: Any = None
    over: str | None = None
    pitch: Whole | None = None

    def __post_init__(self) -> None:
        if self.over is None and self.pitch is not None:
            raise ValueError("`pitch` needs `over`")
        if self.over is not None and (
            self.depth or self.layers or self.cube or self.fill is not None
        ):
            raise ValueError("`over` cannot be used with `fill`, `depth`, `layers` or `cube`")
        if self.depth and (self.cube or self.layers):
            raise ValueError("`depth` cannot be used with `layers` or `cube`")
        if self.height is None and (self.depth or self.cube or self.pitch is not None):
            raise ValueError("`height` is missing. Add it.")


class Target(NamedTuple):
    """A byte of a buffer or of a variable."""

    name: str
    delta: int
    is_undeclared: bool = False  # whether it is a variable that the recipe does not name


@dataclass(frozen=True, eq=False)
class Resource:
    name: str
    where: Place
    element: Element
    shape: tuple[int, ...]
    image: ImageShape | None = None
    regions: tuple[Region, ...] = ()
    symbol: str = ""  # for a variable of the module
    pointers: Mapping[int, Target] = field(default_factory=dict)  # by byte offset
    over: Target | None = None  # for an image whose texels are a buffer's
    pitch: int = 0
    fill: Any = None  # numbers, or a `_Generator`
    may_hold_pointers: bool = False

    @property
    def size(self) -> int:
        return self.image.size if self.image else math.prod(self.shape) * self.element.size

    @property
    def refills(self) -> bool:
        return isinstance(self.fill, _Generator) and self.fill.each_frame

    @property
    def fill_file(self) -> Path | None:
        """The data or the Python file that it is filled from."""
        if not isinstance(self.fill, _Generator):
            return None
        if self.fill.function is not None:
            return UserFunction.named(self.fill.function, self.where.at("fill", "function")).path
        if self.fill.file is not None:
            return existing_file(self.fill.file, self.where.at("fill", "file"))
        return None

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
            raise self.where.at("fill").error(str(error)) from None

    def _filled(self, values: Mapping[str, Any]) -> Array:
        fill = self.fill
        if not isinstance(fill, _Generator):
            return self.raw(0 if fill is None else fill)
        if fill.function is not None:
            function = UserFunction.named(fill.function, self.where.at("fill", "function"))
            return self.raw(function.call_with({**values, "shape": self.shape, "name": self.name}))
        if path := self.fill_file:
            return self._from_file(path)
        count = math.prod(self.shape)
        # Raw PCG64 words: NumPy promises that stream, and not its distributions'.
        seed = int(digest(self.name)[:8], 16) if fill.seed is None else fill.seed
        stream = np.random.PCG64([seed, values["frame"]] if fill.each_frame else seed)

        def uniform() -> Array:
            # The top 53 bits of a word fill a double's significand.
            return np.asarray(stream.random_raw(count) >> 11) * 2.0**-53

        if fill.range:
            start, stride = fill.range
            return self.raw(start + stride * np.arange(count))
        if fill.normal:  # a sum of twelve needs no libm, so every host gets the same bits
            mean, deviation = fill.normal
            return self.raw(mean + deviation * (sum(uniform() for _ in range(12)) - 6))
        bounds = fill.uniform or fill.integers
        assert bounds
        low, high = bounds
        spread = low + (high - low) * uniform()
        return self.raw(np.floor(spread).astype(np.int64) if fill.integers else spread)

    def _from_file(self, path: Path) -> Array:
        data = read_bytes(path, limits.ALLOCATION_BYTES)
        if path.suffix.lower() == ".npy":
            return self.raw(np.load(io.BytesIO(data), allow_pickle=False))
        if len(data) != self.size:
            held = counted(len(data), "byte")
            raise ValueError(f"{path} has {held} and {self.name} takes {self.size:,}")
        return np.frombuffer(data, np.uint8)


def parse_resources(
    groups: Mapping[str, Mapping[str, BufferTable | ImageTable]], root: Place
) -> dict[str, Resource]:
    """`groups` has the tables under `buffers`, `images` and `variables`."""
    resources: dict[str, Resource] = {}
    tables = {}
    for kind, group in groups.items():
        for name, table in group.items():
            where = root.at(kind, name)
            if not name:
                raise root.at(kind).error("a name cannot be empty")
            if name in resources:
                raise where.error(f"{resources[name].where.key} has this name too")
            if isinstance(table, ImageTable):
                resources[name] = _image(name, table, where)
            else:
                resources[name] = _memory(name, table, where)
            tables[name] = table
    return {name: _with_targets(each, tables[name], resources) for name, each in resources.items()}


def find_resource(
    name: str, where: Place, resources: Mapping[str, Resource], *, is_image: bool
) -> Resource:
    if name in resources and bool(resources[name].image) == is_image:
        return resources[name]
    if name in resources and not is_image:
        raise where.error(f'{name} is an image. Write {{ texture = "{name}" }} or surface.')
    kind = "image" if is_image else "buffer"
    fitting = [each.name for each in resources.values() if bool(each.image) == is_image]
    raise where.error(f"there is no {kind} {name!r}. {suggest(name, fitting)}")


def parse_target(text: str, where: Place, resources: Mapping[str, Resource]) -> Target:
    """From "x" or "x + 256"."""
    name, _, offset = map(str.strip, text.partition("+"))
    size = find_resource(name, where, resources, is_image=False).size
    delta: int = convert(offset, Whole, where) if offset else 0
    if delta > size:
        raise where.error(f"byte {delta} is outside the {counted(size, 'byte')} of {name}")
    return Target(name, delta)


def _with_targets(
    resource: Resource, table: BufferTable | ImageTable, resources: Mapping[str, Resource]
) -> Resource:
    if isinstance(table, ImageTable):
        if table.over is None:
            return resource
        return replace(
            resource, over=parse_target(table.over, resource.where.at("over"), resources)
        )
    pointers = {}
    for offset, text in (table.pointers or {}).items():
        where = resource.where.at("pointers", str(offset))
        if offset % WORD:
            raise where.error("this key must be an offset in bytes, and a multiple of 8")
        if offset + WORD > resource.size:
            raise where.error(f"is outside the {counted(resource.size, 'byte')} of {resource.name}")
        pointers[offset] = parse_target(text, where, resources)
    return replace(resource, pointers=pointers) if pointers else resource


def _fill(given: Any, where: Place) -> Any:
    """Fills run only when a launch is loaded, but a misspelled one is reported now."""
    if isinstance(given, dict):
        return convert(given, _Generator, where.at("fill"))
    return convert(given, Number, where.at("fill")) if isinstance(given, str) else given


def _memory(name: str, table: BufferTable, where: Place) -> Resource:
    element = ELEMENTS[table.type]
    shape = (table.shape,) if isinstance(table.shape, int) else table.shape or (1,)
    size = math.prod(shape) * element.size
    limits.check(size, limits.ALLOCATION_BYTES, f"{where.source}: the size of {name}")
    regions = [Region(0, size, element)]
    for index, region in enumerate(table.regions):
        stop = size if region.bytes is None else region.start + region.bytes
        if not region.start <= stop <= size:
            problem = f"is outside the {counted(size, 'byte')} of {name}"
            raise where.at("regions", index).error(problem)
        kind = ELEMENTS[region.type or table.type]
        regions.append(Region(region.start, stop, kind, ignored=region.ignore))
    types = {table.type, *(region.type for region in table.regions)}
    return Resource(
        name,
        where,
        element,
        shape,
        regions=tuple(regions),
        symbol=(table.symbol or name) if isinstance(table, VariableTable) else "",
        fill=_fill(table.fill, where),
        may_hold_pointers=table.pointers is not None or bool(types & {"u64", "s64"}),
    )


def _image(name: str, table: ImageTable, where: Place) -> Resource:
    codes = _FORMAT_CODES[table.format]
    if not (code := codes.get(None) or codes.get(table.channels)):
        raise where.at("channels").error(f"must be {' or '.join(map(str, codes))} for this format")
    geometry, axes = _geometry(table)
    image = image_shape(
        width=table.width,
        height=1 if table.height is None else table.height,
        channels=table.channels,
        code=code,
        place=str(where),
        geometry=geometry,
        slices=math.prod(axes),
    )
    pitch = 0
    if table.height is not None:
        axes.append(image.slice_height)
        pitch = image.row_bytes if table.pitch is None else table.pitch
    shape = (*axes, table.width, table.channels)
    fill = _fill(table.fill, where)
    return Resource(name, where, image.format.element, shape, image=image, pitch=pitch, fill=fill)


def _geometry(table: ImageTable) -> tuple[str, list[int]]:
    """Its name in PTX, and the lengths of the axes that come before the rows."""
    if table.depth:
        return "3d", [table.depth]
    geometry = "1d" if table.height is None else "2d"
    axes = []
    if table.cube:
        geometry = "cube"
        axes = [CUBE_FACES]
    if table.layers:
        return f"a{geometry}", [table.layers, *axes]
    return geometry, axes
