"""Video instructions: arithmetic on selected bytes and half-words."""

import re

import numpy as np

from pytest_d4r.devices.cpu.instructions.comparisons import ORDERINGS
from pytest_d4r.devices.cpu.instructions.integers import field
from pytest_d4r.devices.cpu.rules import Decoder, Function, Opcode, Rule, Unsupported
from pytest_d4r.launch import Array

_TYPES = ("s32", "u32")
_SECONDARY: dict[str, Function] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_OPERATIONS: dict[str, Function] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
}


def _operation(op: Opcode, name: str) -> tuple[Function, str, str, str]:
    """The function, and the types of d, a and b."""
    if name == "vset":
        compare = ORDERINGS[op.choose(("eq", "ne", "lt", "le", "gt", "ge"))]
        return lambda a, b: compare(a, b) * 1, "u32", op.choose(_TYPES), op.choose(_TYPES)
    types = op.choose(_TYPES), op.choose(_TYPES), op.choose(_TYPES)
    if name in _OPERATIONS:
        return _OPERATIONS[name], *types
    wraps = op.choose(("wrap", "clamp")) == "wrap"

    def shift(a: Array, b: Array) -> Array:
        count = b & 31 if wraps else np.minimum(b, 32)
        # The intermediate result has 34 bits.
        return a << count << 30 >> 30 if name == "vshl" else a >> count

    return shift, *types


def _saturate(value: Array, type_name: str, bits: int) -> Array:
    low = -(1 << bits - 1) if type_name == "s32" else 0
    clamped: Array = np.clip(value, low, low + (1 << bits) - 1)
    return clamped


def _merge(value: Array, into: Array, index: int, bits: int) -> Array:
    mask = (1 << bits) - 1 << bits * index
    merged: Array = into & ~mask | value << bits * index & mask
    return merged


def _part(selector: int | str) -> tuple[int, int]:
    if selector and not re.fullmatch("b[0-3]|h[01]", str(selector)):
        raise Unsupported(f".{selector} selects no part of a word")
    return (
        (int(selector[1]), 8 if selector[0] == "b" else 16)
        if isinstance(selector, str)
        else (0, 32)
    )


def _scalar(op: Opcode) -> Rule:
    function, result, a_type, b_type = _operation(op, op.name)
    saturates, secondary = op.take("sat"), op.choose(_SECONDARY, "")
    d_part, a_part, b_part = map(_part, (*op.shapes, 0, 0, 0)[:3])

    def run(a: Array, b: Array, *c: Array) -> Array:
        value: Array = function(field(a, *a_part), field(b, *b_part))
        value = _saturate(value, result, d_part[1]) if saturates else value
        if secondary:
            value = _SECONDARY[secondary](value, c[0])
        elif c:
            value = _merge(value, c[0].astype(np.int64), *d_part)
        return value.astype(np.uint32)

    return Rule("u32", f"{a_type} {b_type} {result if secondary or d_part[1] < 32 else ''}", run)


def _simd(op: Opcode) -> Rule:
    count = int(op.name[-1])
    function, result, a_type, b_type = _operation(op, op.name[:-1])
    saturates, accumulates, bits = op.take("sat"), op.take("add"), 32 // count
    defaults = range(count), range(count), range(count, 2 * count)
    written, a_parts, b_parts = (
        [int(digit) for digit in reversed(shape[1:])] if isinstance(shape, str) else list(default)
        for shape, default in zip((*op.shapes, 0, 0, 0), defaults, strict=False)
    )
    if max(written) >= count or not len(a_parts) == len(b_parts) == count:
        raise Unsupported("these selectors do not fit it")

    def run(a: Array, b: Array, c: Array) -> Array:
        def pick(index: int, like: Array) -> Array:
            return field((a if index < count else b).view(like.dtype), index % count, bits)

        total = c.astype(np.int64)
        for index in written:
            value = function(pick(a_parts[index], a), pick(b_parts[index], b))
            value = _saturate(value, result, bits) if saturates else value
            total = total + value if accumulates else _merge(value, total, index, bits)
        return total.astype(np.uint32)

    return Rule("u32", f"{a_type} {b_type} u32", run)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys({*_OPERATIONS, "vset", "vshl", "vshr"} - {"vavrg"}, _scalar),
    **{f"{name}{count}": _simd for name in (*_OPERATIONS, "vset") for count in (2, 4)},
}
