"""Integer arithmetic."""

import numpy as np

from pytest_d4r.devices.cpu.batch import CARRY, Lanes
from pytest_d4r.devices.cpu.numerics.arrays import at_least, like
from pytest_d4r.devices.cpu.rules import (
    DTYPES,
    INTEGERS,
    SIGNED,
    Decoder,
    Opcode,
    Operation,
    Rule,
    RuleKind,
    packed,
    repeated,
    select,
)
from pytest_d4r.model import Array

_PAIRS = {"s16x2": "i2", "u16x2": "u2"}
_WORDS = ("s32", "u32")
_WIDENED = {"s16": "s32", "s32": "s64", "u16": "u32", "u32": "u64"}
_LOW = 0xFFFFFFFF


def _widen(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _unsigned(a: Array) -> Array:
    return a.view(f"u{a.itemsize}")


def saturate_s32(wide: Array) -> Array:
    clamped: Array = np.clip(wide, -(2**31), 2**31 - 1)
    return clamped.astype(np.int32)


def _wide_product(a: Array, b: Array) -> Array:
    product: Array = _widen(a) * _widen(b)
    return product


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> (8 * a.itemsize)).astype(a.dtype)
    # NumPy has no 128 bits, so this is long multiplication with digits of 32.
    a_high, a_low = _digits(a)
    b_high, b_low = _digits(b)
    middle = a_high * b_low + ((a_low * b_low) >> 32)
    other = a_low * b_high + (middle & _LOW)
    high: Array = (a_high * b_high + (middle >> 32) + (other >> 32)).view(a.dtype)
    if a.dtype.kind == "i":
        # Read as unsigned, a negative factor is 2**64 too large, which adds the other factor.
        high = high - (a < 0) * b - (b < 0) * a
    return high


def _digits(a: Array) -> tuple[Array, Array]:
    bits = _unsigned(a)
    return bits >> 32, bits & _LOW


def _low_24_bits(a: Array) -> Array:
    """Extended as the type says."""
    return (a << 8) >> 8


def _product24(half: str) -> Operation:
    shift = 16 if half == "hi" else 0

    def product(a: Array, b: Array) -> Array:
        return (_wide_product(_low_24_bits(a), _low_24_bits(b)) >> shift).astype(a.dtype)

    return product


_PRODUCTS: dict[str, Operation] = {"lo": np.multiply, "hi": _high_product, "wide": _wide_product}


def _with_carry(op: Opcode, name: str, first: Operation, count: int) -> Rule:
    """The last operand is added to `first` of the others. Subtraction adds the complement."""
    takes = op.name.endswith("c")
    gives = op.take("cc")
    subtracts = op.name.startswith("sub")

    def run(lanes: Lanes, *values: Array) -> Array:
        a = _unsigned(first(*values[:-1]))
        b = _unsigned(values[-1])
        partial = a + (~b if subtracts else b)
        # Without a carry to take, a subtraction adds the 1 that makes the complement a negation.
        total: Array = partial + (lanes[CARRY] if takes else subtracts)
        if gives:
            lanes[CARRY] = (partial < a) | (total < partial)  # either sum has wrapped
        return total

    return Rule(name, repeated(name, count), run, RuleKind.LANES)


def _sum(op: Opcode) -> Rule:
    name = op.choose((*INTEGERS, *_PAIRS))
    function: Operation = np.add if op.name.startswith("add") else np.subtract
    if op.name.endswith("c") or "cc" in op.modifiers:
        return _with_carry(op, name, np.asarray, count=2)
    if name == "s32" and op.take("sat"):
        return Rule(name, "s32 s32", lambda a, b: saturate_s32(function(_widen(a), b)))
    return Rule(name, f"{name} {name}", packed(function) if name in _PAIRS else function)


def _product(op: Opcode) -> Rule:
    if op.name.endswith("24"):
        half = op.choose(("lo", "hi"))
        name = op.choose(_WORDS)
        product = _product24(half)
    else:
        half = op.choose(_PRODUCTS)
        name = op.choose(_WIDENED if half == "wide" else INTEGERS)
        product = _PRODUCTS[half]
    result = _WIDENED[name] if half == "wide" else name
    if op.name.startswith("mul"):
        return Rule(result, f"{name} {name}", product)
    if op.name == "madc" or "cc" in op.modifiers:
        return _with_carry(op, name, product, count=3)
    if name == "s32" and half == "hi" and op.take("sat"):
        return Rule(name, "s32 s32 s32", lambda a, b, c: saturate_s32(_widen(product(a, b)) + c))
    return Rule(result, f"{name} {name} {result}", lambda a, b, c: product(a, b) + c)


def _quotient(a: Array, b: Array) -> Array:
    """Toward zero, where NumPy's rounds down."""
    if a.dtype.kind == "u":
        return a // b
    size = (_unsigned(np.abs(a)) // _unsigned(np.abs(b))).view(a.dtype)
    flips = (a ^ b) >> (8 * a.itemsize - 1)  # all ones where the signs differ
    signed: Array = (size ^ flips) - flips  # there it inverts and adds one, which negates
    return signed


def _division(op: Opcode) -> Rule:
    name = op.choose(INTEGERS)
    is_remainder = op.name == "rem"

    def divide(a: Array, b: Array) -> Array:
        result = a - _quotient(a, b) * b if is_remainder else _quotient(a, b)
        # The ISA leaves a zero divisor open. NVIDIA gives all ones.
        return result if b.all() else select(b == 0, ~np.zeros(1, a.dtype), result)

    return Rule(name, f"{name} {name}", divide)


def _extreme(op: Opcode) -> Rule:
    name = op.choose((*INTEGERS, *_PAIRS))
    pick: Operation = np.minimum if op.name == "min" else np.maximum
    floors = op.take("relu")

    def function(a: Array, b: Array) -> Array:
        if len(b) == 1:
            b = like(a, int(b[0]))
        chosen: Array = pick(a, b)
        return at_least(chosen, 0) if floors else chosen

    if name in _PAIRS:
        return Rule(name, f"{name} {name}", packed(function, _PAIRS[name]))
    return Rule(name, f"{name} {name}", function)


def _sign(op: Opcode) -> Rule:
    name = op.choose(SIGNED)
    return Rule(name, name, np.abs if op.name == "abs" else np.negative)


def _absolute_difference(op: Opcode) -> Rule:
    name = op.choose(INTEGERS)
    return Rule(name, repeated(name, 3), lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)


def field(word: Array, index: int, bits: int) -> Array:
    """Part `index` of a 32-bit word, extended as the word's type says, as int64."""
    at_top = word << (32 - bits * (index + 1))
    return (at_top >> (32 - bits)).astype(np.int64)


def _dot_product(op: Opcode) -> Rule:
    count = 2 if op.name == "dp2a" else 4
    first = 0  # of the bytes of b
    if count == 2 and op.choose(("lo", "hi")) == "hi":
        first = 2
    a_type = op.choose(_WORDS)
    b_type = op.choose(_WORDS)

    def dot(a: Array, b: Array, c: Array) -> Array:
        terms = (field(a, n, 32 // count) * field(b, first + n, 8) for n in range(count))
        return sum(terms, c).astype(DTYPES["u32"])

    return Rule("u32", f"{a_type} {b_type} u32", dot)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("add", "sub", "addc", "subc"), _sum),
    **dict.fromkeys(("mul", "mad", "madc", "mul24", "mad24"), _product),
    **dict.fromkeys(("div", "rem"), _division),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("abs", "neg"), _sign),
    **dict.fromkeys(("dp2a", "dp4a"), _dot_product),
    "sad": _absolute_difference,
}
