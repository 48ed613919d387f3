"""`.approx` and `.full`, in two ways: as the nearest value, and as Hopper works them out.

The nearest value is inside any bound of the ISA. Hopper's comes from the special function unit,
inside the steps that ptxas puts around it. The unit knows no denormals, so a form without `.ftz`
scales an operand into the unit's range, and scales the result back.
"""

from functools import partial

import numpy as np

from pytest_d4r.devices.cpu.instructions.floats import (
    UPPER_WORD,
    float_rule,
    narrow_operation,
    pass_nans,
    take_format,
)
from pytest_d4r.devices.cpu.numerics import elementary, exact, sfu
from pytest_d4r.devices.cpu.numerics.arrays import tabulated
from pytest_d4r.devices.cpu.numerics.formats import F32, F64, FloatFormat
from pytest_d4r.devices.cpu.rules import (
    Accuracy,
    Decoder,
    Opcode,
    Operation,
    Rule,
    Unsupported,
    select,
)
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


def _nearest_upper_word(function: Operation) -> Operation:
    def run(a: Array) -> Array:
        result = function(F64.real(F64.flush(a & UPPER_WORD))).view(np.uint64)
        rounded = F64.flush((result + (1 << 31)) & UPPER_WORD)  # adds half a step, and cuts
        return select(F64.is_nan(result), np.array([F64.nan & UPPER_WORD], np.uint64), rounded)

    return run


def _on_double(function: Operation) -> Operation:
    return lambda a: pass_nans(function(F64.real(a)).view(np.uint64), [a])


def _nearest(op: Opcode) -> Rule:
    is_full = op.choose(("approx", "full") if op.name == "div" else ("approx",)) == "full"
    name, form = take_format(op)
    ftz = op.take("ftz")
    function: Operation = (
        _fast_quotient if op.name == "div" and not is_full else _FUNCTIONS[op.name]
    )
    if form is F64:
        if op.name not in ("rcp", "rsqrt"):
            raise Unsupported("it has no approximate form for .f64")
        return float_rule(name, 1, _nearest_upper_word(function) if ftz else _on_double(function))
    # 2**denormal is 1 either way.
    flushes_input = (ftz and op.name != "ex2") or op.name in ("sin", "cos")

    def run(*operands: Array) -> Array:
        values = (form.double(form.flush(each) if flushes_input else each) for each in operands)
        result = form.round(function(*values))
        return form.flush(result) if ftz else result

    if form.bits.itemsize == 2 and op.name != "div":
        return float_rule(name, 1, tabulated(run))
    return float_rule(name, 2 if op.name == "div" else 1, run)


_UNITS: dict[str, Operation] = {
    "rcp": sfu.reciprocal,
    "sqrt": sfu.root,
    "rsqrt": sfu.reciprocal_root,
    "ex2": sfu.exp2,
    "lg2": sfu.log2,
    "sin": sfu.sin,
    "cos": sfu.cos,
    "tanh": sfu.tanh,
}
_TINY = 2.0**-126  # the least normal f32
_HUGE = 2.0**126  # above it, a reciprocal is denormal
_RAISE = 2.0**24  # makes any denormal normal


def _scaled(bits: Array, where: Array, factor: float) -> Array:
    if not where.any():
        return bits
    return np.where(where, F32.round(F32.real(bits) * factor), bits)


def _is_tiny(bits: Array) -> Array:
    tiny: Array = np.abs(F32.real(bits)) < _TINY
    return tiny


def _is_huge(bits: Array) -> Array:
    huge: Array = np.abs(F32.real(bits)) > _HUGE
    return huge


def _reciprocal_with_denormals(a: Array) -> Array:
    tiny = _is_tiny(a)
    huge = _is_huge(a)
    result = sfu.reciprocal(_scaled(_scaled(a, tiny, _RAISE), huge, 0.25))
    return _scaled(_scaled(result, tiny, _RAISE), huge, 0.25)


def _root_with_denormals(unit: Operation, factor: float, a: Array) -> Array:
    tiny = _is_tiny(a)
    return _scaled(unit(_scaled(a, tiny, _RAISE)), tiny, factor)


def _exp2_with_denormals(a: Array) -> Array:
    """A denormal result is the square of 2**(a / 2), which is normal."""
    is_low = F32.real(a) < -126
    result = sfu.exp2(_scaled(a, is_low, 0.5))
    if not is_low.any():
        return result
    return np.where(is_low, F32.round(np.square(F32.real(result))), result)


def _log2_with_denormals(a: Array) -> Array:
    tiny = _is_tiny(a)
    result = sfu.log2(_scaled(a, tiny, _RAISE))
    if not tiny.any():
        return result
    return np.where(tiny, F32.round(F32.real(result) - 24), result)


_WITH_DENORMALS: dict[str, Operation] = {
    **_UNITS,
    "rcp": _reciprocal_with_denormals,
    "sqrt": partial(_root_with_denormals, sfu.root, 2.0**-12),
    "rsqrt": partial(_root_with_denormals, sfu.reciprocal_root, 2.0**12),
    "ex2": _exp2_with_denormals,
    "lg2": _log2_with_denormals,
}


def _on_half(unit: Operation, form: FloatFormat, a: Array) -> Array:
    """The f32 result is cut, but one that is past the format's exponents is infinite."""
    result = F32.real(unit(form.real(a).view(np.uint32)))
    overflows = result >= 2.0 ** (2 - form.min_exponent)
    return form.round(np.where(overflows, np.inf, result), "rz")


def _split(name: str, value: Array) -> tuple[Array, Array]:
    """A fraction near 1, and the exponent that scales the function of it to that of `value`."""
    fraction, exponent = np.frexp(value)
    if name == "rsqrt":  # a root halves the exponent, so an odd one gives a 2 to the fraction
        return np.ldexp(fraction, exponent & 1), -(exponent >> 1)
    return fraction, -exponent


def _on_upper_word(name: str, a: Array) -> Array:
    """The unit reads and writes the upper half of an f64, with the tables of f32."""
    fraction, exponent = _split(name, F64.real(F64.flush(a & UPPER_WORD)))
    result = F32.double(_UNITS[name](fraction.astype(np.float32).view(np.uint32)))
    bits = F64.flush(np.ldexp(result, exponent).view(np.uint64))
    return np.where(np.isnan(result), np.uint64(F64.nan), bits) & UPPER_WORD


def _refined_reciprocal_root(a: Array) -> Array:
    """One step of the third order, from the unit's guess."""
    value = F64.real(a)
    is_usual = (value > 0) & (value < np.inf)
    fraction, exponent = _split("rsqrt", np.where(is_usual, value, 1))
    guess = F64.real(_on_upper_word("rsqrt", fraction.view(np.uint64)))
    error, _ = exact.fma64(fraction, -(guess * guess), np.ones(1))
    series, _ = exact.fma64(error, np.array([0.375]), np.array([0.5]))
    refined, _ = exact.fma64(series, guess * error, guess)
    result = np.where(is_usual, np.ldexp(refined, exponent), 1 / np.sqrt(value))
    return pass_nans(result.view(np.uint64), [a])


def _nearest_reciprocal(bits: Array) -> Array:
    return F32.flush(F32.round(np.reciprocal(F32.real(F32.flush(bits)))))


def _division(op: Opcode) -> Rule:
    """A product with the divisor's reciprocal. Only `.full` makes room for a huge divisor."""
    if op.accuracy is Accuracy.NEAREST:
        return _nearest(op)
    is_full = op.choose(("approx", "full")) == "full"
    name = op.choose(("f32",))
    ftz = op.take("ftz")
    multiply = narrow_operation("mul", F32, "rn", ftz=ftz)
    reciprocal = _nearest_reciprocal if op.accuracy is Accuracy.COMPILER else sfu.reciprocal

    def run(a: Array, b: Array) -> Array:
        if is_full and (huge := _is_huge(b)).any():
            quarter = F32.round(np.array([0.25]))
            a = np.where(huge, multiply(a, quarter), a)
            b = _scaled(b, huge, 0.25)
        if not ftz:
            tiny = _is_tiny(b)
            a = _scaled(a, tiny, _RAISE)
            b = _scaled(b, tiny, _RAISE)
        quotient: Array = multiply(a, reciprocal(b))
        return quotient

    return float_rule(name, 2, run)


def _function(op: Opcode) -> Rule:
    # Of a constant, ptxas works out the value itself.
    is_folded = op.accuracy is Accuracy.COMPILER and op.name != "tanh" and "f32" in op.modifiers
    if is_folded or op.accuracy is Accuracy.NEAREST:
        return _nearest(op)
    op.choose(("approx",))
    name, form = take_format(op)
    ftz = op.take("ftz")
    if form is F32:
        return float_rule(name, 1, _UNITS[op.name] if ftz else _WITH_DENORMALS[op.name])
    if form is not F64 and op.name in ("ex2", "tanh"):
        return float_rule(name, 1, tabulated(partial(_on_half, _UNITS[op.name], form)))
    if form is F64 and ftz and op.name in ("rcp", "rsqrt"):
        return float_rule(name, 1, partial(_on_upper_word, op.name))
    if form is F64 and op.name == "rsqrt":
        return float_rule(name, 1, _refined_reciprocal_root)
    raise Unsupported(f"it has no such approximate form for .{name}")


DECODERS: dict[str, Decoder] = {**dict.fromkeys(_UNITS, _function), "div": _division}
