"""Operands, and the constant expressions in them."""

import operator
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_d4r.ptx.syntax import Address, Name, Number, Operand, Pair, Vector
from pytest_d4r.ptx.tokens import PtxSyntaxError, Tokens
from pytest_d4r.support import limits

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
        index = integer(tokens, depth)
        tokens.expect("]")
        return Address(Name(text), rest=(Number(index),))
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
