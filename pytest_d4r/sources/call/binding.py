"""From a call's Python values to a launch, and from its outputs back into the arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from pytest_d4r.errors import UsageError
from pytest_d4r.model import Array, Launch, Module, Outputs, Region, Tolerance
from pytest_d4r.model.builder import LaunchBuilder
from pytest_d4r.model.relocation import WORD
from pytest_d4r.ptx.syntax import align_up
from pytest_d4r.sources.call import arrays, images
from pytest_d4r.sources.call.arrays import View
from pytest_d4r.sources.call.signature import Slot
from pytest_d4r.sources.call.values import Field, Struct, Surface, Texture, Value
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.text import counted

Dimensions = tuple[int, int, int]


@dataclass(frozen=True)
class _Place:
    """Where a pointer or a handle goes: into an allocation, or into the arguments."""

    holder: int | None
    offset: int


@dataclass(frozen=True)
class _Layout:
    size: int
    align: int
    leaves: list[tuple[int, Field]]  # all but structs, with their offsets


def _lay_out(value: object) -> _Layout:
    if isinstance(value, np.generic):
        arrays.check_array(np.asarray(value))
        # A record's own alignment is 1 unless it was made with `align=True`.
        return _Layout(value.itemsize, value.dtype.alignment, [(0, value)])
    if isinstance(value, np.ndarray | Texture | Surface) or value is None:
        return _Layout(WORD, WORD, [(0, value)])
    if not isinstance(value, Struct):
        raise UsageError(
            f"has the field {value!r}, and PTX does not type a struct's fields. Give each number "
            "a type, as in np.int32(3)"
        )
    end = 0
    align = max(value.align, 1)
    leaves: list[tuple[int, Field]] = []
    for field in map(_lay_out, value.fields):
        start = align_up(end, field.align)
        leaves += [(start + offset, leaf) for offset, leaf in field.leaves]
        end = start + field.size
        align = max(align, field.align)
    return _Layout(align_up(end, align), align, leaves)


@contextmanager
def _about(name: str) -> Iterator[None]:
    """The checks say what is wrong with a value, and this says which value."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{name} {error}") from None


class Binding:
    """For one call. Give it the arguments and the variables, and then build the launch."""

    def __init__(self, tolerance: Tolerance | None) -> None:
        self._tolerance = tolerance
        self._builder = LaunchBuilder()
        self._pointers: list[tuple[_Place, View]] = []
        self._buffers: dict[int, arrays.Buffer] = {}  # by allocation
        self._variables: dict[int, View] = {}  # likewise
        self._surfaces: dict[tuple[object, ...], tuple[int, View]] = {}  # with their numbers

    def pass_arguments(self, slots: Sequence[Slot], values: Sequence[Value]) -> None:
        end = 0
        for number, (slot, value) in enumerate(zip(slots, values, strict=True), 1):
            name = f"argument {number}"
            start = align_up(end, slot.variable.align)
            with _about(name):
                layout = _fitted(slot, value)
                self._builder.pass_bytes(start, _plain_bytes(layout, slot))
                self._note_addresses(layout, _Place(None, start), name)
            end = start + slot.variable.size

    def set_variable(self, slot: Slot, value: Value) -> None:
        """An array is the variable's contents, and not a pointer."""
        symbol = slot.variable.name
        name = cxx_name(symbol).name
        with _about(f"the variable {name}"):
            if isinstance(value, np.ndarray):
                arrays.check_array(value)
                _check_size(value.nbytes, slot)
                slot.check_contents(value)
                regions = (arrays.region_of(value, 0, self._tolerance),)
                index = self._builder.add_buffer(value, name=name, regions=regions, symbol=symbol)
                self._variables[index] = View.of(value, f"the variable {name}")
                return
            layout = _fitted(slot, value)
            data = _plain_bytes(layout, slot)
            has_addresses = any(not isinstance(leaf, np.generic) for _, leaf in layout.leaves)
            index = self._builder.add_buffer(
                data,
                name=name,
                regions=self._regions(layout),
                symbol=symbol,
                may_gain_pointers=has_addresses,
            )
            self._note_addresses(layout, _Place(index, 0), name)

    def _regions(self, layout: _Layout) -> tuple[Region, ...]:
        return tuple(
            arrays.region_of(np.asarray(leaf), offset, self._tolerance)
            for offset, leaf in layout.leaves
            if isinstance(leaf, np.generic)
        )

    def _note_addresses(self, layout: _Layout, start: _Place, name: str) -> None:
        for offset, leaf in layout.leaves:
            place = _Place(start.holder, start.offset + offset)
            if isinstance(leaf, np.ndarray):
                arrays.check_array(leaf)
                self._pointers.append((place, View.of(leaf, name)))
            elif isinstance(leaf, Texture | Surface):
                image = self._add_image(leaf, name)
                if place.holder is None:
                    self._builder.pass_image(place.offset, image)
                else:
                    self._builder.store_image(place.holder, place.offset, image)

    def _add_image(self, image: Texture | Surface, name: str) -> int:
        if not isinstance(image.texels, np.ndarray):
            raise UsageError(f"is an image of a {type(image.texels).__name__}, not of an array")
        shape = images.shape_of(image.texels)
        if isinstance(image, Texture):
            return self._builder.add_texture(shape, image.texels, images.sampler_of(image))
        view = View.of(image.texels, name)
        key = (view.address, shape)
        if key not in self._surfaces:
            self._surfaces[key] = self._builder.add_surface(shape, image.texels, name=name), view
        return self._surfaces[key][0]

    def build(
        self, module: Module, kernel: str, *, grid: Dimensions, block: Dimensions, shared_bytes: int
    ) -> Launch:
        self._refuse_overlaps()
        for buffer in arrays.buffers_of(view for _, view in self._pointers):
            regions = buffer.regions(self._tolerance)
            index = self._builder.add_buffer(buffer.contents(), name=buffer.name, regions=regions)
            self._buffers[index] = buffer
        owners = {id(view): n for n, buffer in self._buffers.items() for view in buffer.views}
        for place, view in self._pointers:
            index = owners[id(view)]
            delta = view.address - self._buffers[index].start
            if place.holder is None:
                self._builder.pass_pointer(place.offset, index, delta)
            else:
                self._builder.store_pointer(place.holder, place.offset, index, delta)
        launch = self._builder.build(
            module, kernel, grid=grid, block=block, shared_bytes=shared_bytes
        )
        surfaces = (
            replace(each, tolerance=self._tolerance) if each.shape.format.element.is_float else each
            for each in launch.surfaces
        )
        return replace(launch, surfaces=tuple(surfaces))

    def _refuse_overlaps(self) -> None:
        """On a device these are memories apart, so the array could not take the results of both."""
        apart = [*self._variables.values(), *(view for _, view in self._surfaces.values())]
        for view in apart:
            for other in (*apart, *(each for _, each in self._pointers)):
                if other is not view and view.overlaps(other):
                    raise UsageError(
                        f"{view.name} and {other.name} share memory, which on a device they "
                        "cannot. Pass a copy for one of them"
                    )

    def update_arrays(self, launch: Launch, outputs: Outputs) -> None:
        for index, buffer in self._buffers.items():
            buffer.update(outputs.allocations[index])
        for index, view in self._variables.items():
            after: Array = outputs.allocations[index][: view.array.nbytes]
            arrays.update(view.array, after, view.name)
        for surface, (_, view) in zip(launch.surfaces, self._surfaces.values(), strict=True):
            arrays.update(view.array, outputs.surfaces[surface.offset], view.name)


def _fitted(slot: Slot, value: Value) -> _Layout:
    layout = _lay_out(slot.typed(value))
    # A struct may end in padding that only the declared alignment shows.
    is_padded = isinstance(value, Struct)
    _check_size(align_up(layout.size, slot.variable.align) if is_padded else layout.size, slot)
    return layout


def _check_size(size: int, slot: Slot) -> None:
    if size != slot.variable.size:
        raise UsageError(f"has {counted(size, 'byte')}, where the kernel has {slot.variable.size}")


def _plain_bytes(layout: _Layout, slot: Slot) -> bytes:
    """With zeros for the pointers and handles."""
    data = bytearray(slot.variable.size)
    for offset, leaf in layout.leaves:
        if isinstance(leaf, np.generic):
            data[offset : offset + leaf.itemsize] = leaf.tobytes()
    return bytes(data)
