"""Comparisons and selections."""

import numpy as np

from pytest_d4r.devices.cpu.instructions.floats import TYPES, take_format
from pytest_d4r.devices.cpu.numerics.formats import F32, FORMATS
from pytest_d4r.devices.cpu.rules import (
    DTYPES,
    INTEGERS,
    WORDS,
    Decoder,
    Function,
    Opcode,
    Rule,
    select,
)
from pytest_d4r.launch import Array

ORDERINGS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_FLOAT_ORDERINGS: dict[str, Function] = {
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
_LOGIC: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_ANY = (*INTEGERS, *WORDS, *sorted(TYPES))


def _comparison(op: Opcode) -> tuple[str, Function]:
    """The operands' types, and a function that gives the two predicates of `setp`."""
    name, logic = op.choose(_ANY), op.choose(_LOGIC, "")
    if name in TYPES:
        form, ftz = FORMATS[name.removesuffix("x2")], op.take("ftz")
        ordering = _FLOAT_ORDERINGS[op.choose(_FLOAT_ORDERINGS)]

        def holds(*pair: Array) -> Array:
            result: Array = ordering(*(form.real(form.flush(x) if ftz else x) for x in pair))
            return result

    else:
        holds = ORDERINGS[op.choose(ORDERINGS)]

    def both(a: Array, b: Array, *c: Array) -> list[Array]:
        if name.endswith("x2"):
            results = [
                holds((a >> n).astype(np.uint16), (b >> n).astype(np.uint16)) for n in (0, 16)
            ]
        else:
            results = [first := holds(a, b), ~first]
        return [_LOGIC[logic](each, c[0]) for each in results] if logic else results

    return f"{name} {name}{' pred' * bool(logic)}", both


def _set(op: Opcode) -> Rule:
    result = op.choose(_ANY)
    operands, both = _comparison(op)
    is_pair, dtype = "x2" in operands, np.dtype(f"u{DTYPES[result].itemsize}")
    ones = 0xFFFF if is_pair else np.iinfo(dtype).max
    true = dtype.type(FORMATS[result.removesuffix("x2")].one if result in TYPES else ones)

    def run(*values: Array) -> Array:
        first, second = both(*values)
        bits: Array = first * true | second * true << 16 if is_pair else first * true
        return bits

    return Rule(result, operands, run)


def _select(op: Opcode) -> Rule:
    name = op.choose(_ANY)
    if op.name == "selp":
        return Rule(name, f"{name} {name} pred", lambda a, b, c: select(c, a, b))
    sign, ftz = op.choose(("s32", "f32")), op.take("ftz")

    def run(a: Array, b: Array, c: Array) -> Array:
        return select((F32.real(F32.flush(c) if ftz else c) if sign == "f32" else c) >= 0, a, b)

    return Rule(name, f"{name} {name} {sign}", run)


def _classify(op: Opcode) -> Rule:
    name, form = take_format(op)
    classes: dict[str, Function] = {
        "finite": lambda size: size < form.infinity,
        "infinite": lambda size: size == form.infinity,
        "number": lambda size: size <= form.infinity,
        "notanumber": lambda size: size > form.infinity,
        "normal": lambda size: (size - 1 >= form.smallest_normal - 1) & (size < form.infinity),
        "subnormal": lambda size: size - 1 < form.smallest_normal - 1,
    }
    test = classes[op.choose(classes)]
    return Rule("pred", name, lambda a: test(a & form.nan))


DECODERS: dict[str, Decoder] = {
    "setp": lambda op: Rule("pred|pred", *_comparison(op)),
    "set": _set,
    "selp": _select,
    "slct": _select,
    "testp": _classify,
}
