"""Declarations of variables, registers and parameters."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pytest_d4r.ptx.operands import integer, operand
from pytest_d4r.ptx.syntax import TYPE_BYTES, Name, Number, Operand, Scope, Variable, Vector
from pytest_d4r.ptx.tokens import PtxSyntaxError, Tokens
from pytest_d4r.support import limits

SPACES = {"reg", "param", "local", "shared", "global", "const", "tex"}
LINKAGES = {"visible", "extern", "weak", "common", "hidden"}
# A list of plain decimal integers is kept as text, since a table can have millions.
_DECIMAL = r"\s*+(?:0|[1-9][0-9]{0,17}+)"
_DECIMALS = re.compile(rf"\{{((?:{_DECIMAL},)*+{_DECIMAL})\s*+\}}", re.ASCII)
_MOST_NUMBERED_VARIABLES = 1 << 16


def declare(tokens: Tokens, scope: Scope, line: int, *, several: bool = True) -> list[Variable]:
    """Reads `.space .type name, name…` into `scope`."""
    variable_named = _qualifiers(tokens, line)
    declared: list[Variable] = []
    while True:
        variable = variable_named(tokens.name())
        if tokens.accept("<"):
            declared += _declare_numbered(tokens, scope, variable)
        else:
            variable = _with_size_and_values(tokens, variable)
            if not (variable.is_extern and variable.name in scope.variables):
                scope.variables[variable.name] = variable
            declared.append(variable)
        if not (several and tokens.accept(",")):
            return declared


def _declare_numbered(tokens: Tokens, scope: Scope, stem: Variable) -> list[Variable]:
    """`name<3>` declares name0, name1 and name2."""
    if not tokens.next[:1].isdigit():
        raise tokens.unexpected("a register count")
    count = integer(Tokens(tokens.take()))
    tokens.expect(">")
    if stem.space == "reg":
        scope.ranges[stem.name] = _within_limit(replace(stem, count=count))
        return [scope.ranges[stem.name]]
    if count > _MOST_NUMBERED_VARIABLES:
        raise PtxSyntaxError(f"{stem.name} is past the limit of {_MOST_NUMBERED_VARIABLES:,} names")
    variables = [replace(stem, name=f"{stem.name}{number}") for number in range(count)]
    scope.variables |= {each.name: each for each in variables}
    return variables


def _with_size_and_values(tokens: Tokens, variable: Variable) -> Variable:
    if tokens.next not in ("[", "="):
        return variable
    sides = _array_sides(tokens)
    rows = 0
    if tokens.accept("="):
        variable, rows = _with_values(tokens, variable)
    if sides and not sides[0]:  # `name[]` is as long as its outermost list
        sides[0] = rows
    variable = _within_limit(replace(variable, count=math.prod(sides)))
    given = rows if variable.decimals else len(variable.initializer)
    if given > variable.count * variable.vector:
        raise PtxSyntaxError(f"{variable.name} has more initial values than elements")
    return variable


def _with_values(tokens: Tokens, variable: Variable) -> tuple[Variable, int]:
    """Also gives the length of the outermost list."""
    if variable.type.endswith("ref"):  # `{field = value}`, of a reference that nothing here runs
        tokens.skip_past("}")
        return variable, 0
    is_integer = variable.type[0] in "bus" and variable.type[1:] in ("8", "16", "32", "64")
    if is_integer and (plain := _DECIMALS.match(tokens.text, tokens.start)):
        tokens.seek(plain.end())
        return replace(variable, decimals=plain[1]), plain[1].count(",") + 1
    values = operand(tokens)
    rows = len(values.items) if isinstance(values, Vector) else 1
    return replace(variable, initializer=tuple(_flatten(values))), rows


def _within_limit(variable: Variable) -> Variable:
    if variable.size > limits.ALLOCATION_BYTES:
        raise PtxSyntaxError(
            f"{variable.name} is past the limit of {limits.ALLOCATION_BYTES:,} bytes"
        )
    return variable


def _qualifiers(tokens: Tokens, line: int) -> Callable[[str], Variable]:
    """Reads all that stands before the names. The result makes the variable for a name."""
    space = type_name = ""
    align = 0
    vector = 1
    is_extern = is_pointer = False
    while tokens.next.startswith("."):
        word = tokens.take()[1:].partition("::")[0]
        if word == "align":
            value = integer(tokens)
            if not 0 < value <= (1 << 20):
                raise PtxSyntaxError(f"bad alignment {value}")
            if not is_pointer:  # after `.ptr` it describes what the parameter points to
                align = value
        elif word == "ptr":
            is_pointer = True
        elif word in SPACES:
            space = space or word
        elif word in TYPE_BYTES:
            type_name = word
        elif word in ("v2", "v4", "v8"):
            vector = int(word[1])
        elif word in LINKAGES:
            is_extern |= word == "extern"
        elif word == "attribute":
            skip_brackets(tokens)
        else:
            raise PtxSyntaxError(f"unknown directive .{word}")
    if not (space and type_name):
        raise tokens.unexpected("a state space and a type")
    align = max(align, TYPE_BYTES[type_name] * vector)
    return partial(
        Variable,
        space=space,
        type=type_name,
        align=align,
        vector=vector,
        is_extern=is_extern,
        line=line,
    )


def skip_brackets(tokens: Tokens) -> None:
    tokens.expect("(")
    depth = 1
    while depth:
        token = tokens.take()
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1


def _array_sides(tokens: Tokens) -> list[int]:
    sides = []
    while tokens.accept("["):
        sides.append(0 if tokens.next == "]" else integer(tokens))
        tokens.expect("]")
    if any(side < 0 for side in sides) or len(sides) > limits.NESTING:
        raise PtxSyntaxError("bad array size")
    return sides


def _flatten(value: Operand) -> Iterator[Name | Number]:
    """Unlike C, ptxas leaves no gap after a short row: `{{1}, {2}}` fills the first elements."""
    if isinstance(value, Name | Number):
        yield value
    elif isinstance(value, Vector):
        for item in value.items:
            yield from _flatten(item)
    else:
        raise PtxSyntaxError("an initial value is a number, a name or a list of them")
