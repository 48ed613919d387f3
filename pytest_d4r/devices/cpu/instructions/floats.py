"""Floating-point arithmetic that IEEE 754 fixes. A product and a sum are never fused."""

from functools import reduce

import numpy as np

from pytest_d4r.devices.cpu.numerics import exact
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, F64, FORMATS, Format
from pytest_d4r.devices.cpu.rules import MODES, Decoder, Function, Opcode, Rule, packed, select
from pytest_d4r.launch import Array

TYPES = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
QUIET, INVALID = 1 << 51, 0xFFF8 << 48

# Operands, the result to nearest, and the float64 result with its error.
_OPERATIONS: dict[str, tuple[int, Function, Function]] = {
    "add": (2, np.add, exact.add64),
    "sub": (2, np.subtract, lambda a, b: exact.add64(a, -b)),
    "mul": (2, np.multiply, lambda a, b: exact.fma64(a, b, np.array([-0.0]))),
    "fma": (3, exact.fma32, exact.fma64),
    "div": (2, np.divide, exact.divide64),
    "rcp": (1, np.reciprocal, lambda a: exact.divide64(np.ones(1), a)),
    "sqrt": (1, np.sqrt, exact.sqrt64),
}
_SUMS: dict[str, Function] = {
    "add": lambda a, b: (a, b),
    "sub": lambda a, b: (a, -b),
    "fma": lambda a, b, c: (a * b, c),
}
# Of several NaN operands of an f64 instruction, the last one listed here is passed on.
_NAN_ORDER = {"div": (1, 0), "fma": (0, 2, 1)}


def float_rule(name: str, count: int, function: Function) -> Rule:
    return Rule(name, f"{name} " * count, packed(function) if name.endswith("x2") else function)


def take_format(op: Opcode) -> tuple[str, Format]:
    name = op.choose(sorted(TYPES))
    return name, FORMATS[name.removesuffix("x2")]


def round_flushed(values: Array, form: Format, mode: str) -> Array:
    """Hardware rounds as if there were no denormals, and then flushes."""
    return form.flush(form.round(form.quantize(values, mode, denormals=False), "rz"))


def unrounded(name: str, mode: str, values: list[Array]) -> Array:
    """For operands narrower than f64: a float64 that rounds as the exact result does."""
    wide = [value.astype(np.float64) for value in values]
    if name not in _SUMS:
        result: Array = _OPERATIONS[name][1](*wide)
        return result
    a, b = _SUMS[name](*wide)
    # Rounding down, a sum of zero is -0.
    return (
        -exact.to_odd(*exact.two_sum(-a, -b))
        if mode == "rm"
        else exact.to_odd(*exact.two_sum(a, b))
    )


def narrow_operation(name: str, form: Format, mode: str, ftz: bool) -> Function:
    nearest = _OPERATIONS[name][1]
    if form is F16 and name == "fma":  # what float64 loses of this cannot sway an f16
        nearest = lambda a, b, c: (a * b).astype(np.float64) + c  # noqa: E731
    is_plain = mode == "rn" and form in (F16, F32)

    def run(*operands: Array) -> Array:
        values = [form.real(form.flush(each) if ftz else each) for each in operands]
        result = (
            form.round(nearest(*values))
            if is_plain
            else form.round(unrounded(name, mode, values), mode)
        )
        if ftz and ((result + result) - 1).min() < 2 * form.smallest_normal:
            return round_flushed(unrounded(name, mode, values), form, mode)
        return result

    def flushed_sum(a: Array, b: Array) -> Array:
        """A denormal operand sways only a sum that is tiny, so one look at the result will do."""
        total = nearest(a.view(np.float32), b.view(np.float32))
        sizes = np.abs(total)
        if (least := sizes.min()) >= 2.0**-100 or (
            least == 0 and (sizes.view(np.uint32) - 1).min() >= 27 << 23
        ):
            bits: Array = total.view(np.uint32)
            return bits
        return run(a, b)

    return flushed_sum if ftz and is_plain and form is F32 and name in ("add", "sub") else run


def pass_nans(result: Array, operands: list[Array]) -> Array:
    if not (is_nan := F64.is_nan(result)).any():
        return result
    chosen = np.array([INVALID], np.uint64)
    for operand in operands:
        chosen = select(F64.is_nan(operand), operand | QUIET, chosen)
    return select(is_nan, chosen, result)


def double_operation(name: str, mode: str) -> Function:
    count, nearest, inexact = _OPERATIONS[name]

    def run(*operands: Array) -> Array:
        values = [F64.real(each) for each in operands]
        if mode == "rn":
            result = inexact(*values)[0] if name == "fma" else nearest(*values)
        elif mode == "rm" and name in _SUMS:  # for the sign of a zero
            mirrored = [-values[0], *values[1:-1], -values[-1]]
            result = -exact.directed(inexact(*mirrored), "rp")
        else:
            result = exact.directed(inexact(*values), mode)
        order = _NAN_ORDER.get(name, range(count))
        return pass_nans(result.view(np.uint64), [operands[index] for index in order])

    return run


def _arithmetic(op: Opcode) -> Rule:
    operation, (name, form) = "fma" if op.name == "mad" else op.name, take_format(op)
    default = "rn" if operation in ("add", "sub", "mul") else None
    mode = op.choose(MODES if form in (F32, F64) else MODES[:1], default)
    count = _OPERATIONS[operation][0]
    if form is F64:
        return float_rule(name, count, double_operation(operation, mode))
    compute = narrow_operation(operation, form, mode, op.take("ftz"))
    if clamp := op.choose(("sat", "relu"), ""):
        finish = form.saturate if clamp == "sat" else form.relu
        return float_rule(name, count, lambda *operands: finish(compute(*operands)))
    return float_rule(name, count, compute)


def _sign(op: Opcode) -> Rule:
    (name, form), ftz, is_abs = take_format(op), op.take("ftz"), op.name == "abs"

    def run(a: Array) -> Array:
        a = form.flush(a) if ftz else a
        result = a & form.nan if is_abs else a ^ form.sign
        if (is_nan := form.is_nan(a)).any():
            return select(
                is_nan, a | QUIET if form is F64 else np.array([form.nan], a.dtype), result
            )
        return result

    return float_rule(name, 1, run)


def _copy_sign(op: Opcode) -> Rule:
    name, form = take_format(op)
    return float_rule(name, 2, lambda a, b: a & form.sign | b & form.nan)


def _extreme(op: Opcode) -> Rule:
    (name, form), ftz, keeps_nan = take_format(op), op.take("ftz"), op.take("NaN")
    xor_sign, magnitudes = op.take("xorsign"), op.take("abs")
    pick: Function = np.minimum if op.name == "min" else np.maximum

    def ordered(bits: Array) -> Array:
        """Integers in the order of the floats, with -0 below +0. It is its own inverse."""
        signed = bits.view(form.signed)
        flipped: Array = signed ^ (signed >> 8 * signed.itemsize - 1 & form.nan)
        return flipped

    def of_two(a: Array, b: Array) -> Array:
        a, b = (form.flush(a), form.flush(b)) if ftz else (a, b)
        sign, a_is_nan, b_is_nan = (
            (a ^ b) & form.sign if xor_sign else 0,
            form.is_nan(a),
            form.is_nan(b),
        )
        a, b = (a & form.nan, b & form.nan) if magnitudes else (a, b)
        result = ordered(pick(ordered(a), ordered(b))).view(form.bits)
        if not (a_is_nan.any() or b_is_nan.any()):
            usual: Array = result | sign
            return usual
        result = select(a_is_nan, b, select(b_is_nan, a, result)) | sign
        nan = b | QUIET if form is F64 else np.array([form.nan], form.bits)
        return select(a_is_nan | b_is_nan if keeps_nan else a_is_nan & b_is_nan, nan, result)

    count = 3 if name == "f32" and len(op.shapes) == 4 else 2
    return float_rule(name, count, lambda *operands: reduce(of_two, operands))


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys((*_OPERATIONS, "mad"), _arithmetic),
    **dict.fromkeys(("abs", "neg"), _sign),
    **dict.fromkeys(("min", "max"), _extreme),
    "copysign": _copy_sign,
}
