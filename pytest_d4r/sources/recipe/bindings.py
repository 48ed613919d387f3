"""A launch's `bind` table: the images behind a module's texture and surface references."""

from collections.abc import Mapping, Sequence

from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import parse
from pytest_d4r.sources.recipe.arguments import Argument, parse_arguments
from pytest_d4r.sources.recipe.resources import Resource
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import suggest

_DECLARED_AS = {"texture": "texref", "surface": "surfref"}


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
