"""Video instructions: arithmetic on selected bytes and half-words.

Hopper has none. ptxas spells them out in 64-bit arithmetic, which departs from the ISA where a
scalar result does not fit into a word. The rules here follow its machine code.
"""

from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu.instructions.comparisons import ORDERINGS
from pytest_d4r.devices.cpu.instructions.integers import field
from pytest_d4r.devices.cpu.rules import Decoder, Opcode, Operation, Rule
from pytest_d4r.model import Array

_TYPES = ("s32", "u32")
_SECONDARY: dict[str, Operation] = {"add": np.add, "min": np.minimum, "max": np.maximum}
# By whether it saturates: those whose result is cut to a signed word before `.min` or `.max`.
_CUT_TO_A_WORD = {False: ("vadd", "vsub"), True: ("vadd", "vsub", "vshl", "vshr")}
_OPERATIONS: dict[str, Operation] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,  # a half rounds away from zero
}
# By the number of parts: what can follow d, and what can follow a or b.
_SIMD_SELECTORS = {2: ("h1?0?", "h[0-3]{2}"), 4: ("b3?2?1?0?", "b[0-7]{4}")}


class _Part(NamedTuple):
    """Of a 32-bit word."""

    number: int
    bits: int


def _operation(op: Opcode, name: str) -> tuple[Operation, str, str, str]:
    """The function, and the types of d and c, of a, and of b."""
    if name == "vset":
        compare = ORDERINGS[op.choose(("eq", "ne", "lt", "le", "gt", "ge"))]
        a_type = op.choose(_TYPES)
        b_type = op.choose(_TYPES)
        return (lambda a, b: compare(a, b).astype(np.int64)), a_type, a_type, b_type
    types = op.choose(_TYPES), op.choose(_TYPES), op.choose(_TYPES)
    if name in _OPERATIONS:
        return _OPERATIONS[name], *types
    wraps = op.choose(("wrap", "clamp")) == "wrap"

    def shift(a: Array, b: Array) -> Array:
        count = b & 31 if wraps else np.minimum(b, 32)
        return a >> count if name == "vshr" else a << count

    return shift, *types


def _saturate(value: Array, type_name: str, bits: int) -> Array:
    low = -(1 << (bits - 1)) if type_name == "s32" else 0
    clamped: Array = np.clip(value, low, low + (1 << bits) - 1)
    return clamped


def _saturate_scalar(value: Array, name: str, type_name: str, bits: int) -> Array:
    if name == "vshl":
        value = (value << 30) >> 30  # the intermediate result has 34 of these 64 bits
    elif type_name == "u32" and bits == 32:
        return np.maximum(value, 0)  # ptxas leaves out the upper limit
    return _saturate(value, type_name, bits)


def _merge(value: Array, into: Array, index: int, bits: int) -> Array:
    mask = ((1 << bits) - 1) << (bits * index)
    merged: Array = (into & ~mask) | ((value << (bits * index)) & mask)
    return merged


def _take_part(op: Opcode, position: int) -> _Part:
    if not (selector := op.take_selector(position, "b[0-3]|h[01]")):
        return _Part(0, bits=32)
    return _Part(int(selector[1]), bits=8 if selector[0] == "b" else 16)


def _listed_parts(selector: str, default: range) -> list[int]:
    """A selector such as `b3210` names the lowest part last."""
    if selector:
        return [int(digit) for digit in reversed(selector[1:])]
    return list(default)


def _scalar(op: Opcode) -> Rule:
    function, result, a_type, b_type = _operation(op, op.name)
    saturates = op.take("sat")
    secondary = op.choose(_SECONDARY, "")
    d_part = _Part(0, bits=32) if secondary else _take_part(op, 0)
    a_part = _take_part(op, 1)
    b_part = _take_part(op, 2)
    name = op.name
    is_cut = name in _CUT_TO_A_WORD[saturates]
    wide = np.int64 if result == "s32" else np.uint64  # where a negative result counts as large

    def run(a: Array, b: Array, *c: Array) -> Array:
        value: Array = function(field(a, *a_part), field(b, *b_part))
        if saturates:
            value = _saturate_scalar(value, name, result, d_part.bits)
        if secondary:
            if is_cut:
                value = value.astype(np.int32)
            value = _SECONDARY[secondary](value.astype(wide), c[0])
        elif c:
            value = _merge(value, c[0].astype(np.int64), *d_part)
        return value.astype(np.uint32)

    has_third = secondary or d_part.bits < 32
    return Rule("u32", f"{a_type} {b_type} {result}" if has_third else f"{a_type} {b_type}", run)


def _simd(op: Opcode) -> Rule:
    count = int(op.name[-1])
    function, result, a_type, b_type = _operation(op, op.name[:-1])
    saturates = op.take("sat")
    accumulates = op.take("add")
    bits = 32 // count
    mask, sources = _SIMD_SELECTORS[count]
    written = _listed_parts(op.take_selector(0, mask), range(count))
    # The parts of a and b are numbered through, so either operand can select from both.
    a_parts = _listed_parts(op.take_selector(1, sources), range(count))
    b_parts = _listed_parts(op.take_selector(2, sources), range(count, 2 * count))

    def run(a: Array, b: Array, c: Array) -> Array:
        def pick(index: int, like: Array) -> Array:
            return field((a if index < count else b).view(like.dtype), index % count, bits)

        total = c.astype(np.int64)
        for index in written:
            value = function(pick(a_parts[index], a), pick(b_parts[index], b))
            value = _saturate(value, result, bits) if saturates else value
            if accumulates:
                total = total + value
            else:
                total = _merge(value, into=total, index=index, bits=bits)
        return total.astype(np.uint32)

    return Rule("u32", f"{a_type} {b_type} u32", run)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys({*_OPERATIONS, "vset", "vshl", "vshr"} - {"vavrg"}, _scalar),
    **{f"{name}{count}": _simd for name in (*_OPERATIONS, "vset") for count in (2, 4)},
}
