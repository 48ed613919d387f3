"""Rust's array literals, as far as ZLUDA's tests write them. Nothing is evaluated."""

import math
import re
from typing import Any

import numpy as np

from pytest_d4r.model import Array
from pytest_d4r.support import limits

DType = np.dtype[Any]

_INTEGER_TYPE = r"[ui](?:8|16|32|64)"
_FLOAT_TYPE = r"f(?:16|32|64)"
_TYPE = f"{_INTEGER_TYPE}|{_FLOAT_TYPE}"
# In `0x1f32` the last three characters are digits, so a hexadecimal takes no float's suffix.
_RADIX_NUMBER = re.compile(rf"(-?0[xbo][\da-fA-F_]+)({_INTEGER_TYPE})?")
_DECIMAL = re.compile(rf"(-?\d[\d_]*(?:\.[\d_]*)?(?:[eE][-+]?\d+)?)_?({_TYPE})?")
_CONSTANT = re.compile(rf"(-?)({_TYPE})::(?:consts::)?(\w+)(?:\(\))?")
_CONVERSION = re.compile(rf"({_FLOAT_TYPE})::from_(bits|f32|f64)\((.*)\)")
_FLOATS = {"NAN": math.nan, "INFINITY": math.inf, "NEG_INFINITY": -math.inf, "PI": math.pi}


def read_array(text: str) -> Array:
    """Of what stands between the brackets. Raises a `ValueError` for what it does not know."""
    items, _, repeats = text.partition(";")
    values = [_value(item) for item in items.split(",") if item.strip()]
    count = int(repeats or 1)
    types = {each.dtype for each in values if isinstance(each, np.generic)}
    if len(types) > 1 or not 0 < len(values) * count <= limits.MODULE_BYTES:
        raise ValueError("an array of several types, or of no size that can be")
    # As in Rust, one item's type is that of all, and with none they are i32 or f64.
    default = np.dtype("f8" if isinstance(values[0], float) else "i4")
    dtype = types.pop() if types else default
    return np.tile(np.array([_typed(each, dtype) for each in values], dtype), count)


def _dtype(name: str) -> DType:
    return np.dtype(f"{name[0]}{int(name[1:]) // 8}")


def _typed(value: Any, dtype: DType) -> Any:
    if isinstance(value, float) and dtype.kind != "f":
        raise ValueError(f"{value} among integers")
    try:
        return dtype.type(value)
    except OverflowError:
        raise ValueError(f"{value}, which does not fit in {dtype}") from None


def _value(text: str) -> Any:
    """A NumPy scalar if the text has a type, or else a Python number."""
    text = re.sub(r"\b(std|half)::", "", text.strip())
    if number := _RADIX_NUMBER.fullmatch(text) or _DECIMAL.fullmatch(text):
        return _number(number[1].replace("_", ""), number[2] or "")
    if constant := _CONSTANT.fullmatch(text):
        value = _constant(constant[3], _dtype(constant[2]))
        return -value if constant[1] else value
    if text.endswith(".to_bits()"):
        value = np.asarray(_value(text.removesuffix(".to_bits()")))
        return value.view(f"u{value.itemsize}")[()]
    if conversion := _CONVERSION.fullmatch(text):
        dtype = _dtype(conversion[1])
        given = _value(conversion[3])
        if conversion[2] == "bits":
            return _typed(given, np.dtype(f"u{dtype.itemsize}")).view(dtype)
        return dtype.type(_typed(given, _dtype(conversion[2])))
    dividend, slash, divisor = text.rpartition("/")
    if slash and isinstance(value := _value(dividend), np.floating):
        return value / _typed(_value(divisor), value.dtype)
    raise ValueError(f"the expression `{text[:80]}`")


def _number(digits: str, suffix: str) -> Any:
    number: int | float
    if _RADIX_NUMBER.fullmatch(digits):
        number = int(digits, 0)
    elif suffix.startswith("f") or not digits.lstrip("-").isdigit():
        number = float(digits)
    else:
        number = int(digits)
    return _typed(number, _dtype(suffix)) if suffix else number


def _constant(name: str, dtype: DType) -> Any:
    if dtype.kind == "f" and name in _FLOATS:
        return dtype.type(_FLOATS[name])
    bounds: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    known = {"MAX": bounds.max, "max_value": bounds.max, "MIN": bounds.min, "min_value": bounds.min}
    if name not in known:
        raise ValueError(f"the constant {name}")
    return dtype.type(known[name])
