"""A module's variables, as a recipe meets them."""

import re

import numpy as np

from pytest_d4r.model import Array, Module
from pytest_d4r.ptx.names import matching
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.rewrite import reachable
from pytest_d4r.ptx.syntax import Name, Variable
from pytest_d4r.sources.recipe.resources import Resource
from pytest_d4r.support.cxx_names import cxx_name
from pytest_d4r.support.text import counted, suggest

_COMPILERS_OWN = ("__", "$")  # tables and strings, which no kernel writes
_WORD = re.compile(r"[\w$%]+")


def module_variables(module: Module) -> dict[str, Variable]:
    """Those that hold data in global or constant memory."""
    return {
        name: each
        for name, each in parse(module).scope.variables.items()
        if each.space in ("global", "const") and not (each.is_extern or each.type.endswith("ref"))
    }


def declaration(module: Module, resource: Resource) -> Variable:
    """Of a variable that the recipe names."""
    variables = module_variables(module)
    found = matching(resource.symbol, variables)
    if len(found) != 1:
        hint = suggest(resource.symbol, {cxx_name(each).name for each in found or variables})
        problem = "several such variables" if found else "no such variable"
        raise resource.where.error("", f"{module.origin} has {problem}. {hint}")
    variable = variables[found[0]]
    if variable.size != resource.size:
        raise resource.where.error(
            "shape",
            f"gives {counted(resource.size, 'byte')}, and {variable.name} has {variable.size:,}",
        )
    if holds_addresses(variable) and "fill" not in resource.where:
        raise resource.where.error(
            "fill", f"missing. {variable.name} starts with addresses, so give it with `pointers`."
        )
    return variable


def writable_variables(module: Module, kernel: str) -> list[Variable]:
    """Those in which a kernel may leave something for a later launch."""
    candidates = [
        each
        for each in module_variables(module).values()
        if each.space == "global" and not each.name.startswith(_COMPILERS_OWN)
    ]
    if not candidates:
        return []
    parsed = parse(module)
    words: set[str] = set()
    for function in reachable(parsed, kernel):
        words.update(_WORD.findall(parsed.body_text(function)))
    return [each for each in candidates if each.name in words]


def holds_addresses(variable: Variable) -> bool:
    return any(isinstance(value, Name) for value in variable.initializer)


def initial_bytes(module: Module, variable: Variable) -> Array:
    data = np.zeros(variable.size, np.uint8)
    if variable.is_initialized:
        from pytest_d4r.devices.cpu.layout import Layout  # slow to import

        parsed = parse(module)
        layout = Layout(parsed, parsed.entry(parsed.entries[0]))
        layout.address(variable)
        given = layout.contents[variable]
        data[: given.size] = given
    return data
