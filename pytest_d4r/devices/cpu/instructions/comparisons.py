"""Comparisons and selections."""

import numpy as np

from pytest_d4r.devices.cpu.instructions.floats import format_of, take_format
from pytest_d4r.devices.cpu.numerics.formats import F32
from pytest_d4r.devices.cpu.rules import (
    DTYPES,
    INTEGERS,
    WORDS,
    Decoder,
    Opcode,
    Operation,
    Rule,
    select,
)
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import FLOAT_TYPES

ORDERINGS: dict[str, Operation] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
# Those that end in `u` also hold for a NaN, so each is the negation of its opposite.
_FLOAT_ORDERINGS: dict[str, Operation] = {
    **{name: ORDERINGS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_LOGIC: dict[str, Operation] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_ANY = (*INTEGERS, *WORDS, *sorted(FLOAT_TYPES))


def _ordering(op: Opcode, name: str) -> Operation:
    if name not in FLOAT_TYPES:
        return ORDERINGS[op.choose(ORDERINGS)]
    form = format_of(name)
    ftz = op.take("ftz")
    ordering = _FLOAT_ORDERINGS[op.choose(_FLOAT_ORDERINGS)]
    if ftz:
        return lambda a, b: ordering(form.real(form.flush(a)), form.real(form.flush(b)))
    return lambda a, b: ordering(form.real(a), form.real(b))


def _comparison(op: Opcode) -> tuple[str, Operation]:
    """The operands' types, and a function that gives the two predicates of `setp`."""
    name = op.choose(_ANY)
    logic = op.choose(_LOGIC, "")
    holds = _ordering(op, name)

    def both(a: Array, b: Array, c: Array | None = None) -> list[Array]:
        if name.endswith("x2"):
            low = holds(a.astype(np.uint16), b.astype(np.uint16))
            high = holds((a >> 16).astype(np.uint16), (b >> 16).astype(np.uint16))
            results = [low, high]
        else:
            first = holds(a, b)
            results = [first, ~first]
        return [_LOGIC[logic](each, c) for each in results] if logic else results

    operands = f"{name} {name} pred" if logic else f"{name} {name}"
    return operands, both


def _set(op: Opcode) -> Rule:
    result = op.choose(_ANY)
    operands, both = _comparison(op)
    is_pair = "x2" in operands
    dtype = np.dtype(f"u{DTYPES[result].itemsize}")
    ones = 0xFFFF if is_pair else np.iinfo(dtype).max
    true = dtype.type(format_of(result).one if result in FLOAT_TYPES else ones)

    def run(*values: Array) -> Array:
        first, second = both(*values)
        bits: Array = first * true
        if is_pair:
            bits = bits | ((second * true) << 16)
        return bits

    return Rule(result, operands, run)


def _select(op: Opcode) -> Rule:
    name = op.choose(_ANY)
    if op.name == "selp":
        return Rule(name, f"{name} {name} pred", lambda a, b, c: select(c, a, b))
    sign = op.choose(("s32", "f32"))
    ftz = sign == "f32" and op.take("ftz")

    def run(a: Array, b: Array, c: Array) -> Array:
        if sign == "f32":
            c = F32.real(F32.flush(c) if ftz else c)
        return select(c >= 0, a, b)

    return Rule(name, f"{name} {name} {sign}", run)


def _classify(op: Opcode) -> Rule:
    name, form = take_format(op)
    classes: dict[str, Operation] = {
        "finite": lambda size: size < form.infinity,
        "infinite": lambda size: size == form.infinity,
        "number": lambda size: size <= form.infinity,
        "notanumber": lambda size: size > form.infinity,
        # Less one, a zero wraps to the largest size. PTX counts it as normal.
        "normal": lambda size: (size - 1 >= form.smallest_normal - 1) & (size < form.infinity),
        "subnormal": lambda size: size - 1 < form.smallest_normal - 1,
    }
    test = classes[op.choose(classes)]
    return Rule("pred", name, lambda a: test(a & form.magnitude))


DECODERS: dict[str, Decoder] = {
    "setp": lambda op: Rule("pred|pred", *_comparison(op)),
    "set": _set,
    "selp": _select,
    "slct": _select,
    "testp": _classify,
}
