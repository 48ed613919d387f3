"""What a kernel's text says about the things that a launch of it needs."""

import re
from dataclasses import dataclass
from functools import lru_cache

from pytest_d4r.intercept.signature import Pointee, parameter_pointees
from pytest_d4r.model import Module
from pytest_d4r.ptx.handles import image_uses
from pytest_d4r.ptx.parser import ParsedModule, parse
from pytest_d4r.ptx.syntax import Name, Variable
from pytest_d4r.ptx.tokens import IDENTIFIER

_NAME = re.compile(IDENTIFIER, re.ASCII)
_REFERENCES = ("texref", "surfref", "samplerref")
_TEXTURE_FAMILIES = ("tex", "tld4", "txq")


@dataclass(frozen=True)
class HandleSources:
    offsets: frozenset[int]  # of the arguments that are handles
    has_others: bool  # whether some come from memory, or from where they cannot be traced


@dataclass(frozen=True)
class KernelFacts:
    layout: list[tuple[int, int]]
    pointees: dict[int, Pointee]  # by the offset of a pointer among the arguments
    variables: dict[str, Variable]  # all of the module's that can be moved to another process
    named: frozenset[str]  # those of them that the kernel or its callees name
    references: list[str]  # the texture and surface references that they name
    textures: HandleSources
    surfaces: HandleSources


@lru_cache(maxsize=256)
def kernel_facts(module: Module, kernel: str) -> KernelFacts:
    parsed = parse(module)
    layout = parsed.entry(kernel).parameter_layout()
    declared = parsed.scope.variables
    named = _names_reached(parsed, kernel)
    references = [name for name in declared if name in named and declared[name].type in _REFERENCES]
    variables = {name: each for name, each in declared.items() if _is_state(parsed, each)}
    types = zip(layout, parameter_pointees(kernel, len(layout)), strict=True)
    return KernelFacts(
        layout=layout,
        pointees={offset: pointee for (offset, _), pointee in types if pointee},
        variables=variables,
        named=frozenset(named & variables.keys()),
        references=references,
        textures=_sources(module, kernel, of_textures=True),
        surfaces=_sources(module, kernel, of_textures=False),
    )


def _sources(module: Module, kernel: str, *, of_textures: bool) -> HandleSources:
    uses = [
        use
        for use in image_uses(module, kernel)
        if (use.family in _TEXTURE_FAMILIES) == of_textures
    ]
    return HandleSources(
        offsets=frozenset(offset for use in uses for offset in use.offsets),
        has_others=not all(use.is_traced for use in uses),
    )


def _initial_names(variable: Variable) -> set[str]:
    return {value.text for value in variable.initializer if isinstance(value, Name)}


def _is_state(parsed: ParsedModule, variable: Variable) -> bool:
    """A table of functions is left as the module starts it: code lies elsewhere in each process."""
    if variable.space not in ("global", "const") or variable.type in _REFERENCES:
        return False
    if variable.is_extern or not variable.size:
        return False
    return _initial_names(variable).isdisjoint(parsed.functions)


def _names_reached(parsed: ParsedModule, kernel: str) -> set[str]:
    names = {kernel}
    pending = [kernel]
    while pending:
        name = pending.pop()
        found: set[str] = set()
        if name in parsed.functions:
            text = parsed.body_text(parsed.functions[name])
            found = set(_NAME.findall(text))
            if ".callprototype" in text:  # a call through a pointer can reach any function
                found |= {key for key, each in parsed.functions.items() if not each.is_entry}
        elif name in parsed.scope.variables:
            found = _initial_names(parsed.scope.variables[name])
        pending += found - names
        names |= found
    return names
