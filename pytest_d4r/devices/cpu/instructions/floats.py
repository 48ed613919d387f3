"""Floating-point arithmetic that IEEE 754 fixes. Fusions come spelled out, as `fma`."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu import compiled
from pytest_d4r.devices.cpu.compiled.calls import OPERATIONS as COMPILED_OPERATIONS
from pytest_d4r.devices.cpu.numerics import exact
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, F64, FLOAT_FORMATS, FloatFormat
from pytest_d4r.devices.cpu.rules import (
    Decoder,
    Opcode,
    Operation,
    Rule,
    packed,
    repeated,
    select,
)
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import FLOAT_TYPES, ROUNDING_MODES

# Bits of an f64.
QUIET = 1 << 51
UPPER_WORD = 0xFFFFFFFF << 32
_INVALID = 0xFFF8 << 48  # the NaN of an invalid operation

# No denormal can sway an f32 sum that is at least this large.
_SAFE_SUM = 2.0**-100
_SAFE_SUM_BITS = (127 - 100) << 23


class _Arithmetic(NamedTuple):
    operand_count: int
    nearest: Operation
    with_error: Operation  # of float64, as an `exact.Inexact`


_OPERATIONS = {
    "add": _Arithmetic(2, np.add, exact.add64),
    "sub": _Arithmetic(2, np.subtract, lambda a, b: exact.add64(a, -b)),
    # Adding -0 keeps the sign of a zero product.
    "mul": _Arithmetic(2, np.multiply, lambda a, b: exact.fma64(a, b, np.array([-0.0]))),
    "fma": _Arithmetic(3, exact.fma32, exact.fma64),
    "div": _Arithmetic(2, np.divide, exact.divide64),
    "rcp": _Arithmetic(1, np.reciprocal, lambda a: exact.divide64(np.ones(1), a)),
    "sqrt": _Arithmetic(1, np.sqrt, exact.sqrt64),
}
# The two terms of each. A product of narrow operands is exact in float64.
_SUMS: dict[str, Operation] = {
    "add": lambda a, b: (a, b),
    "sub": lambda a, b: (a, -b),
    "fma": lambda a, b, c: (a * b, c),
}
# Of several NaN operands of an f64 instruction, the last one listed here is passed on.
_NAN_ORDER = {"div": (1, 0), "fma": (0, 2, 1)}


def float_rule(name: str, count: int, function: Operation) -> Rule:
    """With `count` operands of the result's type. For a pair, `function` gets the halves."""
    return Rule(name, repeated(name, count), packed(function) if name.endswith("x2") else function)


def format_of(name: str) -> FloatFormat:
    """Of a type, or of each half of a pair."""
    return FLOAT_FORMATS[name.removesuffix("x2")]


def take_format(op: Opcode) -> tuple[str, FloatFormat]:
    name = op.choose(sorted(FLOAT_TYPES))
    return name, format_of(name)


def round_flushed(values: Array, form: FloatFormat, mode: str) -> Array:
    """Hardware rounds as if there were no denormals, and then flushes."""
    return form.flush(form.round(form.quantize(values, mode, denormals=False), "rz"))


def unrounded(name: str, mode: str, values: list[Array]) -> Array:
    """For operands narrower than f64: a float64 that rounds as the exact result does."""
    wide = [value.astype(np.float64) for value in values]
    if name not in _SUMS:
        result: Array = _OPERATIONS[name].nearest(*wide)
        return result
    a, b = _SUMS[name](*wide)
    if mode == "rm":  # mirrored, because rounding down makes a sum of zero -0
        return -exact.to_odd(*exact.two_sum(-a, -b))
    return exact.to_odd(*exact.two_sum(a, b))


def _half_fma(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float32, and what float64 loses of the sum cannot sway an f16."""
    total: Array = (a * b).astype(np.float64) + c
    return total


def _is_near_denormal(bits: Array, form: FloatFormat) -> bool:
    """Whether any value is not zero, and at most the least normal one."""
    # Doubling drops the sign, and taking one away wraps a zero to the top.
    return bool((bits + bits - 1).min() < 2 * form.smallest_normal)


def _are_safe_sums(totals: Array) -> bool:
    sizes = np.abs(totals)
    least = sizes.min()
    if least == 0:  # taking one away wraps the zeros to the top
        return bool((sizes.view(np.uint32) - 1).min() >= _SAFE_SUM_BITS)
    return bool(least >= _SAFE_SUM)


def narrow_operation(name: str, form: FloatFormat, mode: str, *, ftz: bool) -> Operation:
    """For any format but f64."""
    nearest: Operation = _half_fma if form is F16 and name == "fma" else _OPERATIONS[name].nearest
    is_plain = mode == "rn" and form in (F16, F32)

    def run(*operands: Array) -> Array:
        values = [form.real(form.flush(each) if ftz else each) for each in operands]
        if is_plain:
            result = form.round(nearest(*values))
        else:
            result = form.round(unrounded(name, mode, values), mode)
        if ftz and _is_near_denormal(result, form):
            return round_flushed(unrounded(name, mode, values), form, mode)
        return result

    def flushed_sum(a: Array, b: Array) -> Array:
        """A denormal operand sways only a sum that is tiny, so one look at the result will do."""
        total: Array = nearest(a.view(np.float32), b.view(np.float32))
        return total.view(np.uint32) if _are_safe_sums(total) else run(a, b)

    if not (is_plain and form is F32 and name in COMPILED_OPERATIONS):
        return run
    in_numpy: Operation = flushed_sum if ftz and name in ("add", "sub") else run

    def quickest(*operands: Array) -> Array:
        loops = compiled.loops()
        result = loops.arithmetic(name, operands, ftz=ftz) if loops else None
        return in_numpy(*operands) if result is None else result

    return quickest


def pass_nans(result: Array, operands: list[Array]) -> Array:
    """Where an f64 result is a NaN, it becomes the last operand that is one, made quiet."""
    if not (is_nan := F64.is_nan(result)).any():
        return result
    chosen = np.array([_INVALID], np.uint64)
    for operand in operands:
        chosen = select(F64.is_nan(operand), operand | QUIET, chosen)
    return select(is_nan, chosen, result)


def double_operation(name: str, mode: str) -> Operation:
    arithmetic = _OPERATIONS[name]
    inexact = arithmetic.with_error

    def run(*operands: Array) -> Array:
        values = [F64.real(each) for each in operands]
        if mode == "rn":
            result = inexact(*values)[0] if name == "fma" else arithmetic.nearest(*values)
        elif mode == "rm" and name in _SUMS:  # for the sign of a zero
            mirrored = [-values[0], *values[1:-1], -values[-1]]
            result = -exact.directed(inexact(*mirrored), "rp")
        else:
            result = exact.directed(inexact(*values), mode)
        order = _NAN_ORDER.get(name, range(arithmetic.operand_count))
        return pass_nans(result.view(np.uint64), [operands[index] for index in order])

    return run


def _arithmetic(op: Opcode) -> Rule:
    operation = "fma" if op.name == "mad" else op.name
    name, form = take_format(op)
    default = "rn" if operation in ("add", "sub", "mul") else None
    mode = op.choose(ROUNDING_MODES if form in (F32, F64) else ("rn",), default)
    count = _OPERATIONS[operation].operand_count
    if form is F64:
        return float_rule(name, count, double_operation(operation, mode))
    compute = narrow_operation(operation, form, mode, ftz=op.take("ftz"))
    if clamp := op.choose(("sat", "relu"), ""):
        finish = form.saturate if clamp == "sat" else form.relu
        return float_rule(name, count, lambda *operands: finish(compute(*operands)))
    return float_rule(name, count, compute)


def _nan_from(operand: Array, form: FloatFormat) -> Array:
    """Only f64 keeps an operand's payload."""
    return operand | QUIET if form is F64 else np.array([form.nan], form.bits)


def _sign(op: Opcode) -> Rule:
    name, form = take_format(op)
    ftz = op.take("ftz")
    is_abs = op.name == "abs"

    def run(a: Array) -> Array:
        a = form.flush(a) if ftz else a
        result = a & form.magnitude if is_abs else a ^ form.sign
        if (is_nan := form.is_nan(a)).any():
            return select(is_nan, _nan_from(a, form), result)
        return result

    return float_rule(name, 1, run)


def _copy_sign(op: Opcode) -> Rule:
    name, form = take_format(op)
    return float_rule(name, 2, lambda a, b: (a & form.sign) | (b & form.magnitude))


def _extreme(op: Opcode) -> Rule:
    name, form = take_format(op)
    ftz = op.take("ftz")
    keeps_nan = op.take("NaN")
    xor_sign = op.take("xorsign")
    magnitudes = op.take("abs")
    pick: Operation = np.minimum if op.name == "min" else np.maximum

    def ordered(bits: Array) -> Array:
        """Integers in the order of the floats, with -0 below +0. It is its own inverse."""
        signed = bits.view(form.signed)
        if_negative = signed >> (8 * signed.itemsize - 1)  # all ones, or zero
        flipped: Array = signed ^ (if_negative & form.magnitude)
        return flipped

    def of_two(a: Array, b: Array) -> Array:
        if ftz:
            a = form.flush(a)
            b = form.flush(b)
        sign = (a ^ b) & form.sign if xor_sign else 0
        a_is_nan = form.is_nan(a)
        b_is_nan = form.is_nan(b)
        if magnitudes:
            a = a & form.magnitude
            b = b & form.magnitude
        result = ordered(pick(ordered(a), ordered(b))).view(form.bits)
        if not (a_is_nan.any() or b_is_nan.any()):
            usual: Array = result | sign
            return usual
        result = select(a_is_nan, b, select(b_is_nan, a, result)) | sign
        gives_nan = (a_is_nan | b_is_nan) if keeps_nan else (a_is_nan & b_is_nan)
        return select(gives_nan, _nan_from(b, form), result)

    count = 3 if name == "f32" and len(op.shapes) == 4 else 2
    return float_rule(name, count, lambda *operands: reduce(of_two, operands))


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys((*_OPERATIONS, "mad"), _arithmetic),
    **dict.fromkeys(("abs", "neg"), _sign),
    **dict.fromkeys(("min", "max"), _extreme),
    "copysign": _copy_sign,
}
