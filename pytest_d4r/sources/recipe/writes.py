"""Which of its module's variables a kernel may write. In doubt, it may.

A variable is safe only if its address goes nowhere but into loads. One that is passed to a
function, stored, or held by another variable can be written from anywhere.
"""

import re
from collections import defaultdict
from functools import lru_cache

from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.rewrite import reachable
from pytest_d4r.ptx.syntax import (
    Address,
    Instruction,
    Name,
    Operand,
    Variable,
    family,
    split_operands,
)
from pytest_d4r.sources.recipe.variables import module_variables

_LOADS = ("ld", "ldu", "prefetch", "prefetchu")
# Strings, constant tables and tables of virtual functions. A driver need not give their addresses.
_COMPILERS_OWN = re.compile(r"\$|__(unnamed_|const[_$]|cudart_|func__|PRETTY_|T\d)|_ZT[VIS]")


@lru_cache(maxsize=64)
def writable(module: Module, kernel: str) -> tuple[Variable, ...]:
    declared = module_variables(module)
    if not any(each.space == "global" for each in declared.values()):
        return ()
    parsed = parse(module)
    named: set[str] = set()
    exposed: set[str] = set()
    for function in reachable(parsed, kernel):
        instructions = parsed.body(function).instructions
        for instruction in instructions:
            named |= declared.keys() & _texts(split_operands(instruction)[1])
        exposed |= _used_beyond_loads(instructions)
    pending = list(named)
    while pending:
        held = declared.keys() & _texts(list(declared[pending.pop()].initializer))
        exposed |= held
        pending += held - named
        named |= held
    return tuple(
        variable
        for name, variable in declared.items()
        if name in exposed and variable.space == "global" and not _COMPILERS_OWN.match(name)
    )


def _used_beyond_loads(instructions: list[Instruction]) -> set[str]:
    """The names that reach a store, an atomic or a call, also by way of registers."""
    made_from: dict[str, set[str]] = defaultdict(set)
    used: set[str] = set()
    for instruction in instructions:
        if family(instruction) in _LOADS:
            continue
        results, sources = map(_texts, split_operands(instruction))
        if not results or any(isinstance(each, Address) for each in instruction.operands):
            used |= sources
        for result in results:
            made_from[result] |= sources
    pending = list(used)
    while pending:
        fresh = made_from[pending.pop()] - used
        used |= fresh
        pending += fresh
    return used


def _texts(operands: list[Operand]) -> set[str]:
    return {each.text for each in operands if isinstance(each, Name)}
