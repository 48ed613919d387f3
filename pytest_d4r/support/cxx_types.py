"""The numbers that a C++ type holds, or points to."""

import ctypes
import re
from dataclasses import dataclass
from functools import lru_cache

from pytest_d4r.model import ELEMENTS, Element

_LONG_BITS = 8 * ctypes.sizeof(ctypes.c_long)  # device code takes its host's
_SCALARS = {
    "bool": "u8",
    "char": "s8",  # as on x86. See `CxxType.has_known_range`.
    "signed char": "s8",
    "unsigned char": "u8",
    "short": "s16",
    "unsigned short": "u16",
    "int": "s32",
    "unsigned int": "u32",
    "long": f"s{_LONG_BITS}",
    "unsigned long": f"u{_LONG_BITS}",
    "long long": "s64",
    "unsigned long long": "u64",
    "float": "f32",
    "double": "f64",
    "__half": "f16",
    "__half2": "f16",
    "_Float16": "f16",
    "c10::Half": "f16",
    "__nv_bfloat16": "bf16",
    "__nv_bfloat162": "bf16",
    "c10::BFloat16": "bf16",
    "__nv_fp8_e4m3": "e4m3",
    "__nv_fp8_e5m2": "e5m2",
}
# CUDA's vector types, such as `uchar4`, `ulonglong2` and `double4_32a`.
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)[1-4](?:_\d\da)?")
_COMPLEX = re.compile(r"[\w:]*\bcomplex<(.+)>")
_QUALIFIER = re.compile(r"\s*\b(?:const|volatile|restrict)\b")
_ARRAY_SIDE = re.compile(r"\s*\[\d*\]")


@dataclass(frozen=True)
class CxxType:
    """`float2 const*` is one pointer away from the scalar `float`. An array is as its elements."""

    scalar: str
    pointers: int

    @property
    def element(self) -> Element | None:
        """None for a struct, an enum and the like."""
        return ELEMENTS[_SCALARS[self.scalar]] if self.scalar in _SCALARS else None

    @property
    def has_known_range(self) -> bool:
        """A plain `char` has a sign on some hosts and none on others."""
        return self.scalar in _SCALARS and self.scalar != "char"


@lru_cache(maxsize=1024)
def cxx_type(text: str) -> CxxType:
    """`text` is spelt as the demangler spells it."""
    bare = _ARRAY_SIDE.sub("", _QUALIFIER.sub("", text)).strip()
    name = bare.rstrip("*&")
    return CxxType(_scalar_in(name), pointers=len(bare) - len(name))


def _scalar_in(name: str) -> str:
    if pair := _COMPLEX.fullmatch(name):
        return pair[1]
    if vector := _VECTOR.fullmatch(name):
        scalar = vector[2].replace("longlong", "long long")
        return f"unsigned {scalar}" if vector[1] else scalar
    return name
