"""`cvt`."""

import numpy as np

from pytest_d4r.devices.cpu.instructions.floats import QUIET, round_flushed
from pytest_d4r.devices.cpu.numerics import exact
from pytest_d4r.devices.cpu.numerics.arrays import tabulated
from pytest_d4r.devices.cpu.numerics.formats import F32, F64, FORMATS, ROUNDERS, Format
from pytest_d4r.devices.cpu.rules import (
    DTYPES,
    INTEGERS,
    MODES,
    Decoder,
    Function,
    Opcode,
    Rule,
    Unsupported,
    select,
)
from pytest_d4r.launch import Array

_WHOLE = ("s8", "u8", *INTEGERS)
_REAL = ("f16", "bf16", "tf32", "f32", "f64", "f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_TO_INTEGRAL = tuple(f"{mode}i" for mode in MODES)


def _between_integers(op: Opcode, target: str, source: str) -> Function:
    dtype, limits, held = DTYPES[target], np.iinfo(DTYPES[target]), np.iinfo(DTYPES[source])
    if op.take("sat"):
        low, high = max(limits.min, held.min), min(limits.max, held.max)
        return lambda a: np.clip(a, low, high).astype(dtype)
    return lambda a: a.astype(dtype, copy=False)


def _to_integer(op: Opcode, target: str, source: Format) -> Function:
    rounder, ftz = ROUNDERS[op.choose(_TO_INTEGRAL)[:2]], op.take("ftz")
    op.take("sat")  # it always saturates
    dtype = DTYPES[target]
    limits = np.iinfo(dtype)
    top_bit = 1 << 8 * dtype.itemsize - 1
    of_nan = np.array([top_bit if source is F64 or dtype.itemsize == 8 else 0]).astype(dtype)

    def run(a: Array) -> Array:
        whole = rounder(source.real(source.flush(a) if ftz else a))
        if limits.min <= float(whole.min()) and float(whole.max()) < limits.max:
            return whole.astype(dtype)
        whole = whole.astype(np.float64)
        too_large, is_nan = whole >= float(limits.max), np.isnan(whole)
        inside = np.where(too_large | is_nan, 0, np.maximum(whole, limits.min)).astype(dtype)
        return select(is_nan, of_nan, select(too_large, np.array([limits.max], dtype), inside))

    return run


def _from_integer(op: Opcode, target: Format) -> Function:
    mode, saturates = op.choose(MODES), op.take("sat")
    op.take("ftz")  # no integer becomes a denormal

    def run(a: Array) -> Array:
        if target is F32 and mode == "rn" and a.itemsize < 8:
            bits = a.astype(np.float32).view(np.uint32)
        elif target is F64:
            nearest, error = exact.from_integer(a)
            bits = (nearest if mode == "rn" else exact.directed((nearest, error), mode)).view(
                np.uint64
            )
        else:
            bits = target.round(exact.to_odd(*exact.from_integer(a)), mode)
        return target.saturate(bits) if saturates else bits

    return run


def carried_nan(a: Array, target: Format, source: Format) -> Array:
    """A quiet NaN with the sign of `a` and the top of its payload."""
    wide = a.astype(np.uint64)
    payload = (wide & source.smallest_normal - 1) << 52 - source.mantissa | QUIET
    bits: Array = (
        payload >> 52 - target.mantissa
        | target.infinity
        | (a >= source.sign) * np.uint64(target.sign)
    )
    return bits.astype(target.bits)


def _unusual_nan(
    target: Format, source: Format, mode: str, *, ftz: bool, finite: bool
) -> Function | None:
    """What NVIDIA makes of a NaN, where that is not the target's usual one."""
    if target is FORMATS["tf32"]:
        return lambda a: (a & 0xFFFFE000) - finite * 0x2000 if mode == "rna" else a & 0 | 0x7FFFE000
    if (target, source.name) == (F32, "bf16"):
        return lambda a: a.astype(np.uint32) << 16
    if F64 in (source, target):
        return lambda a: carried_nan(
            a & 0 | F32.nan if ftz and source is F32 else a, target, source
        )
    return None


def _between_floats(op: Opcode, target: Format, source: Format) -> Function:
    integral = op.choose(_TO_INTEGRAL, "")
    narrows = target.mantissa < source.mantissa and source.bits.itemsize > 2
    mode = op.choose((*MODES, "rna"), None if narrows else "rn")
    ftz, saturates, relu, finite = map(op.take, ("ftz", "sat", "relu", "satfinite"))
    nan_of = _unusual_nan(target, source, mode, ftz=ftz, finite=finite)

    def run(a: Array) -> Array:
        values = source.real(source.flush(a) if ftz and source is F32 else a)
        values = ROUNDERS[integral[:2]](values) if integral else values
        if ftz and target is F32:
            bits = round_flushed(values, target, mode)
        else:
            bits = target.round(values, mode, finite=finite)
        if nan_of and (is_nan := source.is_nan(a)).any():
            bits = select(is_nan, nan_of(a), bits)
        return target.saturate(bits) if saturates else target.relu(bits) if relu else bits

    return tabulated(run) if source.bits.itemsize == 2 else run


def _pair(op: Opcode, target: str, source: str) -> Rule:
    form, source_form = FORMATS[target[:-2]], FORMATS[source.removesuffix("x2")]
    convert, dtype = _between_floats(op, form, source_form), DTYPES[target]
    if source.endswith("x2"):

        def both(a: Array) -> Array:
            halves: Array = convert(np.ascontiguousarray(a).view(source_form.bits))
            return halves.view(dtype)

        return Rule(target, source, tabulated(both) if DTYPES[source].itemsize == 2 else both)
    shift = 4 * dtype.itemsize
    return Rule(
        target, f"{source} {source}", lambda a, b: convert(a).astype(dtype) << shift | convert(b)
    )


def _pack(op: Opcode) -> Rule:
    target = op.choose([f"{kind}{bits}" for kind in "su" for bits in (2, 4, 8, 16)])
    op.ignore("sat", "s32", "b32")
    bits = int(target[1:])
    mask, low = (1 << bits) - 1, -(1 << bits - 1) if target[0] == "s" else 0

    def run(a: Array, b: Array, *rest: Array) -> Array:
        a, b = (np.clip(each, low, low + mask).view(np.uint32) & mask for each in (a, b))
        joined: Array = a << bits | b | (rest[0] << 2 * bits if rest else 0)
        return joined

    return Rule("u32", "s32 s32" + " b32" * (bits < 16), run)


def _convert(op: Opcode) -> Rule:
    if op.take("pack"):
        return _pack(op)
    target, source = op.choose(_WHOLE + _REAL), op.choose(_WHOLE + _REAL)
    if target.endswith("x2") and source in _REAL:
        return _pair(op, target, source)
    if "x2" in target + source:
        raise Unsupported("a pair converts only to a pair")
    if target in _WHOLE:
        is_whole = source in _WHOLE
        function = (
            _between_integers(op, target, source)
            if is_whole
            else _to_integer(op, target, FORMATS[source])
        )
    elif source in _WHOLE:
        function = _from_integer(op, FORMATS[target])
    else:
        function = _between_floats(op, FORMATS[target], FORMATS[source])
    return Rule(target, source, function)


DECODERS: dict[str, Decoder] = {"cvt": _convert}
