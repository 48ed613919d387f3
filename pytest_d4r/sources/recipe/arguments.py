"""A launch's `args`, laid out by the kernel's PTX signature, and its `bind` table.

Arguments are parsed when the recipe is read. Only `lay_out` needs the compiled module.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from pytest_d4r.model import ELEMENTS, Element, Module, Sampler
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.syntax import Function, Variable, align_up
from pytest_d4r.sources.capture.facts import SamplerTable
from pytest_d4r.sources.recipe.resources import Resource, find_resource, parse_target
from pytest_d4r.support.arithmetic import evaluate
from pytest_d4r.support.schema import Number, Place, Schema, check_keys, convert
from pytest_d4r.support.text import counted, suggest

_KINDS = ("texture", "surface", "struct", *ELEMENTS)
_KEYS = {*_KINDS, *SamplerTable.__struct_fields__, "name", "align"}
_HANDLE_BYTES = 8  # of a pointer, a texture or a surface
_DECLARED_AS = {"texture": "texref", "surface": "surfref"}


_Align = Annotated[int, Meta(ge=1, le=4096)]


class _TextureTable(SamplerTable):
    texture: str


class _SurfaceTable(Schema):
    surface: str


class _StructTable(Schema):
    struct: Annotated[tuple[Any, ...], Meta(min_length=1)]
    align: _Align = 1


class _ScalarTable(Schema):
    """Beside these, it has its number under the name of its type."""

    name: str = ""
    align: _Align = 1


@dataclass(frozen=True)
class Argument:
    where: Place
    kind: str  # number (typed by the signature), scalar, pointer, texture, surface or struct
    value: Any = 0  # a number, or the name of a resource
    element: Element | None = None
    name: str = ""
    delta: int = 0
    sampler: Sampler | None = None
    fields: tuple["Argument", ...] = ()
    min_align: int = 1

    @property
    def align(self) -> int:
        if self.fields:
            return max(self.min_align, *(field.align for field in self.fields))
        return max(self.min_align, self.size)

    def leaves(self, offset: int = 0) -> Iterator[tuple[int, "Argument"]]:
        """Each plain value and its offset, as C lays out a struct."""
        if not self.fields:
            yield offset, self
        for field in self.fields:
            offset = align_up(offset, field.align)
            yield from field.leaves(offset)
            offset += field.size

    @property
    def size(self) -> int:
        if not self.fields:
            return self.element.size if self.element else _HANDLE_BYTES
        end = 0
        for field in self.fields:
            end = align_up(end, field.align) + field.size
        return align_up(end, self.align)

    def stored(self) -> bytes:
        assert self.element
        try:
            if self.element.is_float:
                return np.array(self.value, self.element.dtype).tobytes()
            if self.value == int(self.value):
                return int(self.value).to_bytes(self.element.size, "little", signed=self.value < 0)
        except (OverflowError, ValueError):
            pass
        raise self.where.error(f"{self.value} does not fit in {self.element.name}")


def parse_arguments(
    items: Sequence[Any], where: Place, resources: Mapping[str, Resource]
) -> tuple[Argument, ...]:
    return tuple(_argument(item, where.at(index), resources) for index, item in enumerate(items))


def _argument(given: Any, where: Place, resources: Mapping[str, Resource]) -> Argument:
    if isinstance(given, dict):
        return _from_table(given, where, resources)
    if isinstance(given, str) and evaluate(given) is None:  # it is not arithmetic, so it is a name
        target = parse_target(given, where, resources)
        return Argument(where, kind="pointer", value=target.name, delta=target.delta)
    number: Number = int(given) if isinstance(given, bool) else convert(given, Number, where)
    return Argument(where, kind="number", value=number)


def _from_table(given: dict[str, Any], where: Place, resources: Mapping[str, Resource]) -> Argument:
    """An argument that names its kind, as in `{ f32 = 1 }` or `{ texture = "input" }`."""
    check_keys(given, _KEYS, where)
    kinds = [kind for kind in given if kind in _KINDS]
    if len(kinds) != 1:
        raise where.error("takes one of texture, surface, struct, or a type such as f32")
    kind = kinds[0]
    if kind == "texture":
        texture = convert(given, _TextureTable, where)
        image = find_resource(texture.texture, where.at(kind), resources, is_image=True)
        return Argument(where, kind, value=image.name, sampler=texture.value)
    if kind == "surface":
        name = convert(given, _SurfaceTable, where).surface
        image = find_resource(name, where.at(kind), resources, is_image=True)
        return Argument(where, kind, value=image.name, sampler=Sampler())
    if kind == "struct":
        return _struct(convert(given, _StructTable, where), where, resources)
    scalar = convert({key: given[key] for key in given if key != kind}, _ScalarTable, where)
    return Argument(
        where,
        kind="scalar",
        value=convert(given[kind], Number, where.at(kind)),
        element=ELEMENTS[kind],
        name=scalar.name,
        min_align=scalar.align,
    )


def _struct(table: _StructTable, where: Place, resources: Mapping[str, Resource]) -> Argument:
    fields = parse_arguments(table.struct, where.at("struct"), resources)
    for field in fields:
        if field.kind == "number":
            raise field.where.error(
                f"PTX does not type a struct's fields. Write {{ s32 = {field.value} }}."
            )
    return Argument(where, "struct", fields=fields, min_align=table.align)


def lay_out(
    arguments: Sequence[Argument], entry: Function, launch: Place
) -> tuple[int, list[tuple[int, Argument]]]:
    """The size of the argument buffer, and each plain value's offset in it."""
    signature = f"{entry.name}({', '.join(map(_spelled, entry.parameters))})"
    if len(arguments) != len(entry.parameters):
        raise launch.at("args").error(
            f"has {counted(len(arguments), 'argument')}, and {signature} "
            f"takes {len(entry.parameters)}",
        )
    placed: list[tuple[int, Argument]] = []
    end = 0
    for given, parameter, (offset, size) in zip(
        arguments, entry.parameters, entry.parameter_layout(), strict=True
    ):
        argument = _typed(given, parameter)
        if not _fits(argument, parameter, size):
            what = argument.element.name if argument.element else argument.kind
            if argument.kind == "struct":
                what += f" of {counted(argument.size, 'byte')}"
            raise given.where.error(f"is a {what}, where {signature} takes {_spelled(parameter)}")
        placed += argument.leaves(offset)
        end = offset + size
    return end, placed


def _fits(argument: Argument, parameter: Variable, size: int) -> bool:
    if argument.kind == "number":  # the signature gave it no type
        return False
    is_float = bool(argument.element and argument.element.is_float)
    letter = parameter.type[0]
    if letter in "usf" and is_float != (letter == "f"):  # a `b` type takes both
        return False
    return align_up(argument.size, parameter.align) == size


def _typed(argument: Argument, parameter: Variable) -> Argument:
    """A bare number takes its parameter's type. For a `b` type, its own spelling decides."""
    if argument.kind != "number" or parameter.count != 1:
        return argument
    untyped = "f" if isinstance(argument.value, float) else "u"
    element = ELEMENTS.get(re.sub(r"^b(?=\d)", untyped, parameter.type))
    return replace(argument, kind="scalar", element=element) if element else argument


def _spelled(parameter: Variable) -> str:
    return (
        parameter.type if parameter.count == 1 else f"a struct of {counted(parameter.size, 'byte')}"
    )


def parse_bindings(
    table: Mapping[str, Any],
    where: Place,
    resources: Mapping[str, Resource],
    arguments: Sequence[Argument],
) -> tuple[Argument, ...]:
    """The `name` of each is the reference's."""
    bindings = tuple(
        replace(_argument(given, where.at(name), resources), name=name)
        for name, given in table.items()
    )
    passed = [leaf for argument in arguments for _, leaf in argument.leaves()]
    surfaces = {each.value for each in passed if each.kind == "surface"}
    for binding in bindings:
        if binding.kind not in _DECLARED_AS:
            raise binding.where.error('takes { texture = "NAME" } or { surface = "NAME" }')
        if binding.kind != "surface":
            continue
        # A launch would hold two copies of the image, and writes to one would miss the other.
        if binding.value in surfaces:
            problem = f"the launch already has {binding.value} as a surface. Give it only once."
            raise binding.where.error(problem)
        surfaces.add(binding.value)
    return bindings


def check_declared(binding: Argument, module: Module) -> None:
    wanted = _DECLARED_AS[binding.kind]
    variables = parse(module).scope.variables
    declared = [name for name, variable in variables.items() if variable.type == wanted]
    if binding.name not in declared:
        hint = suggest(binding.name, declared)
        raise binding.where.error(f"{module.origin} has no such .{wanted}. {hint}")
