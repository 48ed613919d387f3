"""A launch's `args`, laid out by the kernel's PTX signature, and its `bind` table.

Arguments are parsed when the recipe is read. Only `lay_out` needs the compiled module.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_d4r.model import ELEMENTS, Element, Module, Sampler
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.syntax import Function, Variable, align_up
from pytest_d4r.sources.capture.facts import SAMPLER_KEYS, parse_sampler
from pytest_d4r.sources.recipe.resources import Resource, find_resource, parse_target
from pytest_d4r.support.arithmetic import evaluate
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import counted, suggest

_KINDS = ("texture", "surface", "struct", *ELEMENTS)
_HANDLE_BYTES = 8  # of a pointer, a texture or a surface
_DECLARED_AS = {"texture": "texref", "surface": "surfref"}


@dataclass(frozen=True)
class Argument:
    where: Table
    key: str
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
        raise self.where.error(self.key, f"{self.value} does not fit in {self.element.name}")


def parse_arguments(items: Table, resources: Mapping[str, Resource]) -> tuple[Argument, ...]:
    return tuple(_argument(items, key, resources) for key in items)


def _argument(items: Table, key: str, resources: Mapping[str, Resource]) -> Argument:
    given = items.value(key)
    if isinstance(given, dict):
        return _from_table(items, key, resources)
    if isinstance(given, str) and evaluate(given) is None:  # it is not arithmetic, so it is a name
        target = parse_target(items, key, resources)
        return Argument(items, key, kind="pointer", value=target.name, delta=target.delta)
    number = int(given) if isinstance(given, bool) else items.number(key)
    return Argument(items, key, kind="number", value=number)


def _from_table(items: Table, key: str, resources: Mapping[str, Resource]) -> Argument:
    """An argument that names its kind, as in `{ f32 = 1 }` or `{ texture = "input" }`."""
    table = items.table(key).only(*_KINDS, *SAMPLER_KEYS, "name", "align")
    kinds = [kind for kind in table if kind in _KINDS]
    if len(kinds) != 1:
        raise items.error(key, "takes one of texture, surface, struct, or a type such as f32")
    kind = kinds[0]
    if kind in ("texture", "surface"):
        sampler_keys = SAMPLER_KEYS if kind == "texture" else ()
        table.only(kind, *sampler_keys)
        image = find_resource(table, kind, table.text(kind), resources, is_image=True)
        return Argument(items, key, kind, value=image.name, sampler=parse_sampler(table))
    align = table.integer("align", 1, least=1, most=4096)
    if kind != "struct":
        table.only(kind, "name", "align")
        return Argument(
            items,
            key,
            kind="scalar",
            value=table.number(kind),
            element=ELEMENTS[kind],
            name=table.text("name", ""),
            min_align=align,
        )
    fields = parse_arguments(table.only(kind, "align").array(kind), resources)
    for field in fields:
        if field.kind == "number":
            raise field.where.error(
                field.key, f"PTX does not type a struct's fields. Write {{ s32 = {field.value} }}."
            )
    if not fields:
        raise table.error(kind, "needs at least one field")
    return Argument(items, key, kind, fields=fields, min_align=align)


def lay_out(
    arguments: Sequence[Argument], entry: Function, launch: Table
) -> tuple[int, list[tuple[int, Argument]]]:
    """The size of the argument buffer, and each plain value's offset in it."""
    signature = f"{entry.name}({', '.join(map(_spelled, entry.parameters))})"
    if len(arguments) != len(entry.parameters):
        raise launch.error(
            "args",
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
            raise given.where.error(
                given.key, f"is a {what}, where {signature} takes {_spelled(parameter)}"
            )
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
    table: Table, resources: Mapping[str, Resource], arguments: Sequence[Argument]
) -> tuple[Argument, ...]:
    """The `key` of each is the reference's name."""
    bindings = parse_arguments(table, resources)
    passed = [leaf for argument in arguments for _, leaf in argument.leaves()]
    surfaces = {each.value for each in passed if each.kind == "surface"}
    for binding in bindings:
        if binding.kind not in _DECLARED_AS:
            raise table.error(binding.key, 'takes { texture = "NAME" } or { surface = "NAME" }')
        if binding.kind != "surface":
            continue
        # A launch would hold two copies of the image, and writes to one would miss the other.
        if binding.value in surfaces:
            problem = f"the launch already has {binding.value} as a surface. Give it only once."
            raise table.error(binding.key, problem)
        surfaces.add(binding.value)
    return bindings


def check_declared(binding: Argument, module: Module) -> None:
    wanted = _DECLARED_AS[binding.kind]
    variables = parse(module).scope.variables
    declared = [name for name, variable in variables.items() if variable.type == wanted]
    if binding.key not in declared:
        hint = suggest(binding.key, declared)
        raise binding.where.error(binding.key, f"{module.origin} has no such .{wanted}. {hint}")
