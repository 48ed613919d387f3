"""Declarations of variables, registers and parameters."""

import math
from collections.abc import Iterator

from pytest_d4r.ptx.operands import integer, operand
from pytest_d4r.ptx.syntax import TYPE_BYTES, Name, Number, Operand, Scope, Variable, Vector
from pytest_d4r.ptx.tokens import PtxSyntaxError, Tokens
from pytest_d4r.support import limits

SPACES = {"reg", "param", "local", "shared", "global", "const", "tex"}
LINKAGES = {"visible", "extern", "weak", "common"}


def declare(tokens: Tokens, scope: Scope, line: int, *, several: bool = True) -> list[Variable]:
    """Reads `.space .type name, name…` into `scope`."""
    space, type_name, align, vector, is_extern = _qualifiers(tokens)
    declared: list[Variable] = []
    while not declared or (several and tokens.accept(",")):
        name = tokens.name()
        if is_range := tokens.accept("<"):
            if not tokens.next.isdigit() or len(tokens.next) > 10:
                raise tokens.unexpected("a register count")
            sides = [int(tokens.take())]
            tokens.expect(">")
        else:
            sides = _array_sides(tokens)
        values: tuple[tuple[int, Name | Number], ...] = ()
        if tokens.accept("="):
            inner = [*sides[1:], vector] if sides and vector > 1 else sides[1:]
            values = tuple(_flatten(operand(tokens), inner, 0))
            if sides and not sides[0] and values:
                sides[0] = values[-1][0] // max(math.prod(inner), 1) + 1
        count = math.prod(sides)
        variable = Variable(name, space, type_name, count, align, vector, is_extern, values, line)
        if variable.size > limits.ALLOCATION_BYTES:
            raise PtxSyntaxError(f"{name} is past the limit of {limits.ALLOCATION_BYTES:,} bytes")
        if values and values[-1][0] >= count * vector:
            raise PtxSyntaxError(f"{name} has more initial values than elements")
        (scope.ranges if is_range else scope.variables)[name] = variable
        declared.append(variable)
    return declared


def _qualifiers(tokens: Tokens) -> tuple[str, str, int, int, bool]:
    space = type_name = ""
    align, vector, is_extern, is_pointer = 0, 1, False, False
    while tokens.next.startswith("."):
        word = tokens.take()[1:].partition("::")[0]
        if word == "align":
            value = integer(tokens)
            if not 0 < value <= 1 << 20:
                raise PtxSyntaxError(f"bad alignment {value}")
            # After `.ptr` it describes what the parameter points to.
            align = align if is_pointer else value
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
    return space, type_name, max(align, TYPE_BYTES[type_name] * vector), vector, is_extern


def skip_brackets(tokens: Tokens) -> None:
    tokens.expect("(")
    depth = 1
    while depth:
        depth += {"(": 1, ")": -1}.get(tokens.take(), 0)


def _array_sides(tokens: Tokens) -> list[int]:
    sides = []
    while tokens.accept("["):
        sides.append(0 if tokens.next == "]" else integer(tokens))
        tokens.expect("]")
    if any(side < 0 for side in sides) or len(sides) > limits.NESTING:
        raise PtxSyntaxError("bad array size")
    return sides


def _flatten(value: Operand, inner: list[int], first: int) -> Iterator[tuple[int, Name | Number]]:
    if isinstance(value, Name | Number):
        yield first, value
    elif isinstance(value, Vector):
        for position, item in enumerate(value.items):
            stride = math.prod(inner) if isinstance(item, Vector) else 1
            yield from _flatten(item, inner[1:], first + position * stride)
    else:
        raise PtxSyntaxError("an initial value is a number, a name or a list of them")
