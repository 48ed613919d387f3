"""`.approx` and `.full` as the nearest value, which is inside any bound of the ISA."""

import numpy as np

from pytest_d4r.devices.cpu.instructions.floats import (
    UPPER_WORD,
    float_rule,
    pass_nans,
    take_format,
)
from pytest_d4r.devices.cpu.numerics import elementary
from pytest_d4r.devices.cpu.numerics.arrays import tabulated
from pytest_d4r.devices.cpu.numerics.formats import F64
from pytest_d4r.devices.cpu.rules import Opcode, Operation, Rule, Unsupported, select
from pytest_d4r.model import Array

_FUNCTIONS: dict[str, Operation] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "div": np.divide,
    "ex2": elementary.exp2,
    "lg2": elementary.log2,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "tanh": elementary.tanh,
}


def _fast_quotient(a: Array, b: Array) -> Array:
    """The ISA says that the reciprocal of a divisor above 2**126 counts as zero."""
    quotient: Array = a / np.where(np.abs(b) > 2.0**126, b * np.inf, b)
    return quotient


def _on_upper_word(function: Operation) -> Operation:
    def run(a: Array) -> Array:
        result = function(F64.real(F64.flush(a & UPPER_WORD))).view(np.uint64)
        rounded = F64.flush((result + (1 << 31)) & UPPER_WORD)  # adds half a step, and cuts
        return select(F64.is_nan(result), np.array([F64.nan & UPPER_WORD], np.uint64), rounded)

    return run


def _on_double(function: Operation) -> Operation:
    return lambda a: pass_nans(function(F64.real(a)).view(np.uint64), [a])


def decode(op: Opcode) -> Rule:
    is_full = op.choose(("approx", "full") if op.name == "div" else ("approx",)) == "full"
    name, form = take_format(op)
    ftz = op.take("ftz")
    function: Operation = (
        _fast_quotient if op.name == "div" and not is_full else _FUNCTIONS[op.name]
    )
    if form is F64:
        if op.name not in ("rcp", "rsqrt"):
            raise Unsupported("it has no approximate form for .f64")
        return float_rule(name, 1, _on_upper_word(function) if ftz else _on_double(function))
    # 2**denormal is 1 either way.
    flushes_input = (ftz and op.name != "ex2") or op.name in ("sin", "cos")

    def run(*operands: Array) -> Array:
        values = (form.double(form.flush(each) if flushes_input else each) for each in operands)
        result = form.round(function(*values))
        return form.flush(result) if ftz else result

    if form.bits.itemsize == 2 and op.name != "div":
        return float_rule(name, 1, tabulated(run))
    return float_rule(name, 2 if op.name == "div" else 1, run)
