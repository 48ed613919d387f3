"""The pieces of a PTX statement: tokens, operands, constant expressions and declarations.

Each function reads one piece from a cursor over the tokens. `parser.py` puts them together.
"""

import math
import operator
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pytest_d4r.ptx.syntax import (
    TYPE_BYTES,
    Address,
    Name,
    Number,
    Operand,
    Pair,
    Scope,
    Variable,
    Vector,
)
from pytest_d4r.support import limits

IDENTIFIER = r"[A-Za-z_$%][\w$]*"
_TOKEN = re.compile(
    rf"""\s*(
        {IDENTIFIER}(?:\.[xyzwrgba]\b|\.[bh][0-7]+\b)?  # a name, with a component or a selector
      | 0[fF][0-9a-fA-F]{{8}} | 0[dD][0-9a-fA-F]{{16}}  # a float's bits
      | 0[xX][0-9a-fA-F]+U? | 0[bB][01]+U?
      | (?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+  # a decimal float
      | \d+U?
      | \.[A-Za-z_](?:\w|::)*  # a directive or a modifier
      | "[^"\n]*"
      | << | >> | [<>=!]= | && | \|\| | \S | $
    )""",
    re.VERBOSE | re.ASCII,
)
_COMMENT_OR_STRING = re.compile(
    r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"|#[ \t]*(?:line\b|\d)[^\n]*', re.DOTALL
)
_NOT_NEWLINE = re.compile(r"[^\n]")


class PtxSyntaxError(Exception):
    """The parser adds the file and the line."""


def blank_comments(text: str) -> str:
    """Spaces in place of comments, line markers and what strings hold, so every offset stays."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        if found[0] == '"':
            return f'"{" " * (len(found) - 2)}"'
        if found.startswith("/*"):
            return _NOT_NEWLINE.sub(" ", found)
        return " " * len(found)

    if not any(opener in text for opener in '/"#'):
        return text  # much faster to find out than by the pattern
    return _COMMENT_OR_STRING.sub(blank, text)


class Tokens:
    """`next` is the token under the cursor, or "" at the end."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.seek(0)

    def seek(self, position: int) -> None:
        match = _TOKEN.match(self.text, position)
        assert match
        self.next: str = match[1]
        self.start, self.end = match.span(1)

    def take(self) -> str:
        token = self.next
        if not token:
            raise PtxSyntaxError("the text ends in the middle of a statement")
        self.seek(self.end)
        return token

    def accept(self, token: str) -> bool:
        if found := self.next == token:
            self.seek(self.end)
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def at_name(self) -> bool:
        first = self.next[:1]
        return bool(first) and (first.isalpha() or first in "_$%") and self.next != "%"

    def name(self) -> str:
        if not self.at_name():
            raise self.unexpected("a name")
        return self.take()

    def unexpected(self, wanted: str) -> PtxSyntaxError:
        found = repr(self.next[:40]) if self.next else "nothing"
        return PtxSyntaxError(f"expected {wanted}, found {found}")


_WORD = 1 << 64


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    size = abs(a) // abs(b)  # toward zero, as in C
    return -size if (a < 0) != (b < 0) else size


class _Operator(NamedTuple):
    level: int
    apply: Callable[[Any, Any], Any]


# Loosest first, as in C.
_LEVELS: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: (a % _WORD) % (b % _WORD)},
]
_BINARY = {
    sign: _Operator(level, apply)
    for level, row in enumerate(_LEVELS)
    for sign, apply in row.items()
}
_SHIFTS = ("<<", ">>")
_ALWAYS_SIGNED = ("||", "&&", "==", "!=", "<", ">", "<=", ">=")
_UNARY: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}


def operand_list(tokens: Tokens, closer: str, depth: int = 0) -> tuple[Operand, ...]:
    items: list[Operand] = []
    while not tokens.accept(closer):
        if items:
            tokens.expect(",")
        items.append(operand(tokens, depth + 1))
    return tuple(items)


def operand(tokens: Tokens, depth: int = 0) -> Operand:
    first = _single(tokens, depth)
    return Pair(first, _single(tokens, depth)) if tokens.accept("|") else first


def call_operands(tokens: Tokens) -> tuple[Operand, ...]:
    """Only in a call do brackets make a list and not a sum."""
    items: list[Operand] = []
    while tokens.next:
        if items:
            tokens.expect(",")
        if tokens.accept("("):
            items.append(Vector(operand_list(tokens, ")"), is_call_list=True))
        else:
            items.append(operand(tokens))
    return tuple(items)


def _single(tokens: Tokens, depth: int) -> Operand:
    _check_depth(depth)
    if tokens.accept("{"):
        return Vector(operand_list(tokens, "}", depth))
    if tokens.accept("["):
        return _address(operand_list(tokens, "]", depth))
    start = tokens.start
    sign = tokens.take() if tokens.next in ("!", "-") else ""
    if tokens.at_name() and tokens.next != "WARP_SZ":
        return _signed(_named(tokens, depth), sign)
    tokens.seek(start)
    number = constant(tokens, depth)
    if isinstance(number.value, int) and tokens.accept("("):
        return _masked_byte(tokens, number.value, depth)
    return number


def _signed(named: Name | Address, sign: str) -> Operand:
    if not sign:
        return named
    if isinstance(named, Address):
        raise PtxSyntaxError(f"`{sign}` cannot stand before an element of an array")
    return replace(named, negated=sign == "!", minus=sign == "-")


def _address(items: tuple[Operand, ...]) -> Address:
    match items:
        case (Name(text, offset=offset) as first, *rest) if first == Name(text, offset=offset):
            return Address(Name(text), offset, tuple(rest))
        case (Number(int(offset)), *rest):
            return Address(None, offset, tuple(rest))
    raise PtxSyntaxError("an address starts with a register, a variable or an integer")


def _masked_byte(tokens: Tokens, mask: int, depth: int) -> Operand:
    """The rest of `0xFF00(x)`, which stands for the byte of x that the mask covers."""
    byte = max(mask.bit_length() - 1, 0) // 8
    inner = _single(tokens, depth + 1)
    tokens.expect(")")
    if isinstance(inner, Name):
        return replace(inner, byte=byte)
    if isinstance(inner, Number) and isinstance(inner.value, int):
        return Number((inner.value >> (8 * byte)) & 0xFF)
    raise PtxSyntaxError("a byte mask takes a name or an integer")


def _named(tokens: Tokens, depth: int) -> Name | Address:
    text = tokens.name()
    is_generic = text == "generic" and tokens.accept("(")
    if is_generic:
        text = tokens.name()
        tokens.expect(")")
    if not is_generic and tokens.accept("["):
        index = _single(tokens, depth + 1)
        tokens.expect("]")
        return Address(Name(text), rest=(index,), is_element=True)
    offset = integer(tokens, depth) if tokens.next in ("+", "-") else 0
    return Name(text, offset=offset, generic=is_generic)


def integer(tokens: Tokens, depth: int = 0) -> int:
    number = constant(tokens, depth)
    if number.float_bytes or not isinstance(number.value, int):
        raise PtxSyntaxError("expected an integer")
    return number.value


def constant(tokens: Tokens, depth: int = 0) -> Number:
    try:
        condition = _binary(tokens, 0, depth)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise PtxSyntaxError(f"bad constant: {error}") from None
    if not tokens.accept("?"):
        return condition
    chosen = constant(tokens, depth + 1)
    tokens.expect(":")
    other = constant(tokens, depth + 1)
    return chosen if condition.value else other


def _binary(tokens: Tokens, level: int, depth: int) -> Number:
    starts_with_single = _is_at_single(tokens)
    left = _atom(tokens, depth)
    while (found := _BINARY.get(tokens.next)) and found.level >= level:
        sign = tokens.take()
        if starts_with_single or _is_at_single(tokens):
            raise PtxSyntaxError(f"a `0f` literal cannot be an operand of `{sign}`")
        left = _combine(sign, left, _binary(tokens, found.level + 1, depth + 1))
    return left


def _is_at_single(tokens: Tokens) -> bool:
    """In an expression, ptxas takes such a literal only in brackets."""
    return tokens.next.startswith(("0f", "0F"))


def _combine(sign: str, left: Number, right: Number) -> Number:
    """Integers have 64 bits. As in C, one unsigned operand makes the other unsigned too."""
    is_unsigned = left.is_unsigned or sign == "%" or (right.is_unsigned and sign not in _SHIFTS)
    operands = (_wrapped(real_value(each), is_unsigned).value for each in (left, right))
    return _wrapped(_BINARY[sign].apply(*operands), is_unsigned and sign not in _ALWAYS_SIGNED)


def _atom(tokens: Tokens, depth: int) -> Number:
    _check_depth(depth)
    if tokens.accept("("):
        if tokens.next in (".s64", ".u64"):
            is_unsigned = tokens.take() == ".u64"
            tokens.expect(")")
            return _wrapped(int(real_value(_atom(tokens, depth + 1))), is_unsigned)
        inner = constant(tokens, depth + 1)
        tokens.expect(")")
        return inner
    if tokens.next in _UNARY:
        sign = tokens.take()
        if sign == "-" and _is_at_single(tokens):  # ptxas refuses it, but its meaning is plain
            return Number(int(_literal(tokens.take()).value) ^ (1 << 31), float_bytes=4)
        return _apply_unary(sign, _atom(tokens, depth + 1))
    if tokens.accept("WARP_SZ"):
        return Number(32)
    if not tokens.next.lstrip(".")[:1].isdigit():
        raise tokens.unexpected("an operand")
    return _literal(tokens.take())


def _apply_unary(sign: str, number: Number) -> Number:
    if sign == "+":
        return number
    if number.float_bytes and sign == "-":  # it stays bits, so a NaN keeps its payload
        return Number(int(number.value) ^ (1 << 63), float_bytes=8)
    is_unsigned = sign == "~" or (number.is_unsigned and sign != "!")
    return _wrapped(_UNARY[sign](number.value), is_unsigned)


def _literal(text: str) -> Number:
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        return Number(int(text[2:], 16), 4 if prefix == "0f" else 8)
    digits = text.removesuffix("U")
    if prefix in ("0x", "0b"):
        value = int(digits, 0)
    elif digits.isdigit():
        value = int(digits, 8 if digits[0] == "0" else 10)
    else:
        return Number(float(digits))
    return _wrapped(value, is_unsigned=text.endswith("U") or value >= _WORD // 2)


def _wrapped(value: Any, is_unsigned: bool) -> Number:
    """An integer is brought into the range of 64 bits."""
    if isinstance(value, float):
        return Number(value)
    least = 0 if is_unsigned else -_WORD // 2
    return Number((value - least) % _WORD + least, is_unsigned=is_unsigned)


def real_value(number: Number) -> int | float:
    """ptxas never converts a `0f` literal. As an f64, its bits are the low word of a denormal."""
    if not number.float_bytes:
        return number.value
    return float(struct.unpack("<d", int(number.value).to_bytes(8, "little"))[0])


def stored_bits(number: Number) -> int:
    """As ptxas holds it. A decimal fraction is an f64."""
    if isinstance(number.value, float):
        return int.from_bytes(struct.pack("<d", number.value), "little")
    return number.value


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise PtxSyntaxError(f"nested more than {limits.NESTING} deep")


SPACES = {"reg", "param", "local", "shared", "global", "const", "tex"}
LINKAGES = {"visible", "extern", "weak", "common", "hidden"}
# A list of plain decimal integers is kept as text, since a table can have millions.
_DECIMAL = r"\s*+(?:0|[1-9][0-9]{0,17}+)"
_DECIMALS = re.compile(rf"\{{((?:{_DECIMAL},)*+{_DECIMAL})\s*+\}}", re.ASCII)


def declare(tokens: Tokens, scope: Scope, line: int, *, several: bool = True) -> list[Variable]:
    """Reads `.space .type name, name…` into `scope`."""
    variable_named = _qualifiers(tokens, line)
    declared: list[Variable] = []
    while True:
        variable = variable_named(tokens.name())
        if tokens.accept("<"):
            declared += _declare_numbered(tokens, scope, variable, len(declared))
        else:
            variable = _with_size_and_values(tokens, variable)
            if not (variable.is_extern and variable.name in scope.variables):
                scope.variables[variable.name] = variable
            declared.append(variable)
        if not (several and tokens.accept(",")):
            return declared


def label_list(tokens: Tokens, earlier: int) -> list[str]:
    """What follows `.branchtargets` or `.calltargets`. `L<2>` stands for L0 and L1."""
    labels: list[str] = []
    tokens.take()
    while tokens.next:
        stem = tokens.name()
        if tokens.accept("<"):
            labels += _numbered_names(stem, _count(tokens), earlier + len(labels))
        else:
            labels.append(stem)
        if tokens.next:
            tokens.expect(",")
    return labels


def _count(tokens: Tokens) -> int:
    """The rest of `<3>`."""
    if not tokens.next[:1].isdigit():
        raise tokens.unexpected("a register count")
    count = integer(Tokens(tokens.take()))
    tokens.expect(">")
    return count


def _numbered_names(stem: str, count: int, earlier: int) -> list[str]:
    if earlier + count > limits.NUMBERED_NAMES:
        raise PtxSyntaxError(f"{stem} is past the limit of {limits.NUMBERED_NAMES:,} names")
    return [f"{stem}{number}" for number in range(count)]


def _declare_numbered(tokens: Tokens, scope: Scope, stem: Variable, earlier: int) -> list[Variable]:
    """`name<3>` declares name0, name1 and name2."""
    count = _count(tokens)
    if stem.space == "reg":
        scope.ranges[stem.name] = _within_limit(replace(stem, count=count))
        return [scope.ranges[stem.name]]
    variables = [replace(stem, name=name) for name in _numbered_names(stem.name, count, earlier)]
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
