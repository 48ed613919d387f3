"""`cvt`."""

import numpy as np

from pytest_d4r.devices.cpu import compiled
from pytest_d4r.devices.cpu.instructions.floats import QUIET, format_of, round_flushed
from pytest_d4r.devices.cpu.numerics import exact
from pytest_d4r.devices.cpu.numerics.arrays import tabulated
from pytest_d4r.devices.cpu.numerics.formats import (
    F32,
    F64,
    FLOAT_FORMATS,
    ROUNDERS,
    TF32_DIGITS,
    FloatFormat,
)
from pytest_d4r.devices.cpu.rules import (
    DTYPES,
    INTEGERS,
    Decoder,
    Opcode,
    Operation,
    Rule,
    Unsupported,
    select,
)
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import ROUNDING_MODES

_WHOLE = ("s8", "u8", *INTEGERS)
_REAL = ("f16", "bf16", "tf32", "f32", "f64", "f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_TO_INTEGRAL = {f"{mode}i": ROUNDERS[mode] for mode in ROUNDING_MODES}
_TF32_STEP = 0x2000  # its last bit


def _between_integers(op: Opcode, target: str, source: str) -> Operation:
    dtype = DTYPES[target]
    limits = np.iinfo(DTYPES[target])
    held = np.iinfo(DTYPES[source])
    if op.take("sat"):
        low = max(limits.min, held.min)
        high = min(limits.max, held.max)
        return lambda a: np.clip(a, low, high).astype(dtype)
    return lambda a: a.astype(dtype, copy=False)


def _to_integer(op: Opcode, target: str, source: FloatFormat) -> Operation:
    rounder = _TO_INTEGRAL[op.choose(_TO_INTEGRAL)]
    ftz = op.take("ftz")
    op.take("sat")  # it always saturates
    dtype = DTYPES[target]
    limits = np.iinfo(dtype)
    top_bit = 1 << (8 * dtype.itemsize - 1)
    # NVIDIA makes a NaN the top bit alone where either side has 64 bits, and otherwise zero.
    of_nan = np.array([top_bit if source is F64 or dtype.itemsize == 8 else 0]).astype(dtype)

    def run(a: Array) -> Array:
        whole = rounder(source.real(source.flush(a) if ftz else a))
        if limits.min <= float(whole.min()) and float(whole.max()) < limits.max:
            return whole.astype(dtype)
        whole = whole.astype(np.float64)
        too_large = whole >= float(limits.max)
        is_nan = np.isnan(whole)
        inside = np.where(too_large | is_nan, 0, np.maximum(whole, limits.min)).astype(dtype)
        return select(is_nan, of_nan, select(too_large, np.array([limits.max], dtype), inside))

    return run


def _from_integer(op: Opcode, target: FloatFormat) -> Operation:
    mode = op.choose(ROUNDING_MODES)
    saturates = op.take("sat")
    op.take("ftz")  # no integer becomes a denormal

    def run(a: Array) -> Array:
        if target is F32 and mode == "rn" and a.itemsize < 8:
            bits = a.astype(np.float32).view(np.uint32)
        elif target is F64:
            nearest, error = exact.from_integer(a)
            rounded = nearest if mode == "rn" else exact.directed((nearest, error), mode)
            bits = rounded.view(np.uint64)
        else:
            bits = target.round(exact.to_odd(*exact.from_integer(a)), mode)
        return target.saturate(bits) if saturates else bits

    return run


def carried_nan(a: Array, target: FloatFormat, source: FloatFormat) -> Array:
    """A quiet NaN with the sign of `a` and the top of its payload."""
    fraction = a.astype(np.uint64) & (source.smallest_normal - 1)
    # Lined up as in an f64, whichever of the two formats is wider.
    payload = (fraction << (F64.mantissa - source.mantissa)) | QUIET
    sign = (a >= source.sign) * np.uint64(target.sign)
    bits: Array = sign | target.infinity | (payload >> (F64.mantissa - target.mantissa))
    return bits.astype(target.bits)


def _unusual_nan(
    target: FloatFormat, source: FloatFormat, mode: str, *, ftz: bool, finite: bool
) -> Operation | None:
    """What NVIDIA makes of a NaN, where that is not the target's usual one."""
    if target is FLOAT_FORMATS["tf32"]:
        if mode != "rna":
            return lambda a: np.full_like(a, F32.nan & TF32_DIGITS)
        if finite:
            return lambda a: (a & TF32_DIGITS) - _TF32_STEP
        return lambda a: a & TF32_DIGITS
    if target is F32 and source.name == "bf16":
        return lambda a: a.astype(np.uint32) << 16
    if F64 not in (source, target):
        return None
    if ftz and source is F32:  # flushing has already made it the usual f32 NaN
        return lambda a: carried_nan(np.full_like(a, F32.nan), target, source)
    return lambda a: carried_nan(a, target, source)


def _between_floats(op: Opcode, target: FloatFormat, source: FloatFormat) -> Operation:
    integral = op.choose(_TO_INTEGRAL, "")
    narrows = target.mantissa < source.mantissa and source.bits.itemsize > 2
    mode = op.choose((*ROUNDING_MODES, "rna"), None if narrows else "rn")
    ftz = op.take("ftz")
    saturates = op.take("sat")
    relu = not saturates and op.take("relu")
    finite = op.take("satfinite")
    nan_of = _unusual_nan(target, source, mode, ftz=ftz, finite=finite)

    def run(a: Array) -> Array:
        values = source.real(source.flush(a) if ftz and source is F32 else a)
        if integral:
            values = _TO_INTEGRAL[integral](values)
        if ftz and target is F32:
            bits = round_flushed(values, target, mode)
        else:
            bits = target.round(values, mode, finite=finite)
        if nan_of and (is_nan := source.is_nan(a)).any():
            bits = select(is_nan, nan_of(a), bits)
        if saturates:
            return target.saturate(bits)
        return target.relu(bits) if relu else bits

    return tabulated(run) if source.bits.itemsize == 2 else run


def _pair(op: Opcode, target: str, source: str) -> Rule:
    form = format_of(target)
    source_form = format_of(source)
    is_plain = (target, source, op.modifiers) == ("f16x2", "f32", ["rn"])
    convert = _between_floats(op, form, source_form)
    dtype = DTYPES[target]
    if source.endswith("x2"):

        def both(a: Array) -> Array:
            halves: Array = convert(np.ascontiguousarray(a).view(source_form.bits))
            return halves.view(dtype)

        return Rule(target, source, tabulated(both) if DTYPES[source].itemsize == 2 else both)

    def join(high: Array, low: Array) -> Array:
        if is_plain and (loops := compiled.loops()):
            return loops.nearest_pairs(high, low)
        joined: Array = (convert(high).astype(dtype) << (4 * dtype.itemsize)) | convert(low)
        return joined

    return Rule(target, f"{source} {source}", join)


def _pack(op: Opcode) -> Rule:
    target = op.choose([f"{kind}{bits}" for kind in "su" for bits in (2, 4, 8, 16)])
    op.choose(("sat",))
    op.choose(("s32",))
    bits = int(target[1:])
    if bits < 16:
        op.choose(("b32",))
    mask = (1 << bits) - 1
    low = -(1 << (bits - 1)) if target[0] == "s" else 0

    def saturated(value: Array) -> Array:
        field: Array = np.clip(value, low, low + mask).view(np.uint32) & mask
        return field

    def run(a: Array, b: Array, c: Array | None = None) -> Array:
        joined: Array = (saturated(a) << bits) | saturated(b)
        return joined if c is None else joined | (c << (2 * bits))

    # Two narrow fields leave room, which a third operand fills.
    return Rule("u32", "s32 s32 b32" if bits < 16 else "s32 s32", run)


def _convert(op: Opcode) -> Rule:
    if op.take("pack"):
        return _pack(op)
    target = op.choose(_WHOLE + _REAL)
    source = op.choose(_WHOLE + _REAL)
    if target.endswith("x2") and source in _REAL:
        return _pair(op, target, source)
    if "x2" in target + source:
        raise Unsupported("a pair converts only to a pair")
    if target in _WHOLE and source in _WHOLE:
        function = _between_integers(op, target, source)
    elif target in _WHOLE:
        function = _to_integer(op, target, FLOAT_FORMATS[source])
    elif source in _WHOLE:
        function = _from_integer(op, FLOAT_FORMATS[target])
    else:
        function = _between_floats(op, FLOAT_FORMATS[target], FLOAT_FORMATS[source])
    return Rule(target, source, function)


DECODERS: dict[str, Decoder] = {"cvt": _convert}
