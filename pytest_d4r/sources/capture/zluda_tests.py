"""The PTX tests of a ZLUDA checkout, read in place.

Their inputs and answers are array literals in `mod.rs`. We read as much Rust as those are written
in, and evaluate nothing. A test with any other expression is unproven.
"""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.model import ELEMENTS, Array, Blob, Launch, Module, Region, Tolerance
from pytest_d4r.model.builder import LaunchBuilder
from pytest_d4r.model.relocation import WORD
from pytest_d4r.ptx.parser import parse
from pytest_d4r.support import limits
from pytest_d4r.support.text import read_text

_PLACE = Path("ptx", "src", "test", "spirv_run")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# A test with no data checks only the text of the LLVM that ZLUDA makes.
_TEST = re.compile(r"^(test_ptx\w*)!\(\s*(\w+)\s*,(.*?)(?:\);|\Z)", re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(r"\[([^\[\]]*)\]")
_SHARED_BYTES = 1024
_LONGEST_ITEM = 200  # which bounds the depth of `_value`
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


@dataclass(frozen=True)
class _Macro:
    arrays: int  # any input, and then the expected output
    threads: int


_MACROS = {
    "test_ptx": _Macro(arrays=2, threads=1),
    "test_ptx_with_32": _Macro(arrays=2, threads=1),
    "test_ptx_warp": _Macro(arrays=1, threads=64),
}


def tests_folder(path: Path) -> Path | None:
    """If `path` is a checkout of ZLUDA, or its folder of tests."""
    folder = path if path.name == _PLACE.name else path / _PLACE
    return folder if (folder / "mod.rs").is_file() else None


@dataclass(frozen=True)
class ZludaTest:
    folder: Path
    name: str
    macro: str
    data: str

    @property
    def ptx(self) -> Path:
        return self.folder / f"{self.name}.ptx"

    def launch(self, module: Module) -> Launch:
        *inputs, expected = self._arrays()
        builder = LaunchBuilder()
        buffers = []
        for data in inputs:  # ZLUDA does not look at it again, and some kernels work in it
            ignored = (Region(0, data.nbytes, ignored=True),)
            buffers.append(builder.add_buffer(data, name="input", regions=ignored))
        zeros = np.zeros_like(expected)
        output = builder.add_buffer(zeros, name="output", regions=(_region(expected),))
        # With no input, ZLUDA offers the output twice, and a kernel may take either number.
        taken = len(parse(module).entry(self.name).parameters)
        offered = [*buffers, output] if buffers else [output, output]
        for number, buffer in enumerate(offered[:taken]):
            builder.pass_pointer(number * WORD, buffer)
        block = (_MACROS[self.macro].threads, 1, 1)
        launch = builder.build(module, self.name, block=block, shared_bytes=_SHARED_BYTES)
        allocations = (
            replace(each, expected=Blob.of(expected) if each.index == output else each.before)
            for each in launch.allocations
        )
        return replace(launch, allocations=tuple(allocations))

    def _arrays(self) -> list[Array]:
        texts = _ARRAY.findall(self.data)
        try:
            if self.macro not in _MACROS:
                raise ValueError(f"the macro {self.macro}")
            other_text = _ARRAY.sub("", self.data).strip(", \r\n")
            if len(texts) != _MACROS[self.macro].arrays or other_text:
                raise ValueError("data that is not plain arrays")
            return list(map(read_array, texts))
        except ValueError as error:
            raise UnprovenError(
                f"{self.folder / 'mod.rs'}: the test {self.name} has {error}, which is not read "
                "here. Run it with cargo, or list it as a known failure."
            ) from None


def _region(expected: Array) -> Region:
    kind = expected.dtype.kind.replace("i", "s")
    element = ELEMENTS[f"{kind}{8 * expected.itemsize}"]
    # Rust's `==` takes either zero for the other, and so does a tolerance of no steps.
    return Region(0, expected.nbytes, element, tolerance=Tolerance() if element.is_float else None)


def read_tests(folder: Path) -> list[ZludaTest]:
    listing = folder / "mod.rs"
    found = _TEST.findall(_COMMENT.sub("", read_text(listing)))
    if not found:
        raise InputError(f"{listing} has no test_ptx! with data. Is it ZLUDA's?")
    return [
        ZludaTest(folder=folder, name=name, macro=macro, data=data) for macro, name, data in found
    ]


def read_array(text: str) -> Array:
    """Of what stands between the brackets. Raises a `ValueError` for what it does not know."""
    items, _, repeats = text.partition(";")
    if any(len(item.strip()) > _LONGEST_ITEM for item in items.split(",")):
        raise ValueError(f"an expression past the limit of {_LONGEST_ITEM} characters")
    values = [_value(item) for item in items.split(",") if item.strip()]
    count = int(repeats or 1)
    types = {each.dtype for each in values if isinstance(each, np.generic)}
    if len(types) > 1 or not 0 < len(values) * count <= limits.TEXT_BYTES:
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
