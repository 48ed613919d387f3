"""C++ names as their authors wrote them: demangled, in their parts, and as element types."""

import atexit
import ctypes
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from pytest_d4r.support import limits

_BACK_REFERENCE = re.compile(r"[ST][0-9A-Z]*+_|TL")
_EXPANSION = re.compile(
    "Dp|sp|sZ|f[lLrR]"
)  # printed once for each member of a pack, which `J` opens
_child_lock = threading.Lock()
_LONGEST = 20_000  # the demangler recurses, and a name can come from anybody's capture
# Namespaces that nobody writes. CUDA puts what is private to a file in one named after the file.
_UNWRITTEN = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::")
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


@lru_cache(maxsize=1024)
def demangle(name: str) -> str:
    """`_Z3addPfi` gives `add(float*, int)`. Any other name, or one past the limit, stays as it is.

    Device code has Itanium names on every platform, Windows included.
    """
    if (
        not (name.startswith("_Z") and name.isascii() and name.isprintable())
        or len(name) > _LONGEST
    ):
        return name
    # Each reference to an earlier part can double a name, so a line can stand for gigabytes.
    most = len(name) << len(_BACK_REFERENCE.findall(name))
    if most > limits.CXX_NAME or ("J" in name and _EXPANSION.search(name)):
        plain = _demangle_apart(name)
    else:
        import pycxxfilt

        try:
            plain = pycxxfilt.itanium_demangle(name) or ""
        except ValueError:
            return name
    return plain if 0 < len(plain) <= limits.CXX_NAME else name


def _demangle_apart(name: str) -> str:
    """In a process with little memory, which serves until a name kills it. Empty if one does."""
    with _child_lock:
        child = _child(os.getpid())
        assert child.stdin
        assert child.stdout
        with suppress(OSError):
            child.stdin.write(f"{name}\n".encode())
            child.stdin.flush()
            if line := child.stdout.readline():
                return line.decode(errors="replace").strip()
        _end(child)
        _child.cache_clear()
    return ""


@cache
def _child(owner: int) -> "subprocess.Popen[bytes]":
    """One for each process, as a fork must not share its parent's pipes."""
    program = Path(__file__).with_name("demangler.py")
    child = subprocess.Popen(
        [sys.executable, "-P", program, str(limits.CXX_NAME)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(lambda: _end(child) if owner == os.getpid() else None)
    return child


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), child:
        child.kill()


@dataclass(frozen=True)
class CxxName:
    """`ns::scale<float, 4>(float, float*)`, in its parts."""

    name: str  # with its namespaces and its template arguments
    parameters: tuple[str, ...] | None  # None where they are not known

    @classmethod
    def parse(cls, text: str) -> "CxxName":
        text = _UNWRITTEN.sub("", text).removeprefix("void ").removeprefix("::").strip()
        opening = next((at for at, sign in _outermost(text) if sign == "("), None)
        if opening is None or not text.endswith(")"):
            return cls(text, None)
        inner = text[opening + 1 : -1]
        commas = [at for at, sign in _outermost(inner) if sign == ","]
        starts = [0, *(at + 1 for at in commas)]
        stops = [*commas, len(inner)]
        pieces = (inner[start:stop].strip() for start, stop in zip(starts, stops, strict=True))
        return cls(text[:opening].strip(), tuple(filter(None, pieces)))

    @property
    def template(self) -> str:
        """The name without its template arguments."""
        return self.name.partition("<")[0].strip()

    @property
    def is_instance(self) -> bool:
        return "<" in self.name

    @property
    def signature(self) -> str:
        if self.parameters is None:
            return self.name
        return f"{self.name}({', '.join(self.parameters)})"


def _outermost(text: str) -> Iterable[tuple[int, str]]:
    """The characters that lie in no brackets, with the opening brackets themselves."""
    depth = 0
    for at, sign in enumerate(text):
        if depth == 0:
            yield at, sign
        if sign in "(<[{":
            depth += 1
        elif sign in ")>]}":
            depth -= 1


@lru_cache(maxsize=4096)
def cxx_name(symbol: str) -> CxxName:
    return CxxName.parse(demangle(symbol))


def parameter_types(kernel: str, count: int) -> tuple[str, ...]:
    """The C++ type of each of its `count` parameters in the PTX, or "" if its name does not say."""
    types = cxx_name(kernel).parameters or ()
    return types if len(types) == count else ("",) * count


@dataclass(frozen=True)
class CxxType:
    """`float2 const*` is one pointer away from the scalar `float`. An array is as its elements."""

    scalar: str
    pointers: int

    @property
    def element_name(self) -> str:
        """Empty for a struct, an enum and the like."""
        return _SCALARS.get(self.scalar, "")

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
