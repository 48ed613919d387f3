"""What each of a kernel's parameters takes, by its PTX type and any C++ type in its name."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from pytest_d4r.errors import UnprovenError, UsageError
from pytest_d4r.model import ELEMENTS, Array, Element, Launch, Module
from pytest_d4r.ptx.parser import entry_names, parse
from pytest_d4r.ptx.syntax import Function, Variable
from pytest_d4r.sources.call.arrays import element_of
from pytest_d4r.sources.call.values import Field, Struct, Surface, Texture, Value
from pytest_d4r.support.cxx import CxxType, cxx_type, demangle, parameter_types
from pytest_d4r.support.text import counted

_ADDRESS = ELEMENTS["u64"]


@dataclass(frozen=True)
class Slot:
    """A parameter, or a variable of the module."""

    variable: Variable
    spelling: str = ""  # of its C++ type, if that is known

    def __str__(self) -> str:
        if self.spelling:
            return self.spelling
        if self.variable.type in ELEMENTS and not self._is_scalar:
            return f"{self.variable.type} [{self.variable.count * self.variable.vector}]"
        return self.variable.type if self._is_scalar else counted(self.variable.size, "byte")

    @property
    def _type(self) -> CxxType:
        return cxx_type(self.spelling)

    @property
    def _is_scalar(self) -> bool:
        return self.variable.count == 1 and self.variable.vector == 1

    @property
    def _is_pointer(self) -> bool:
        """Also for a reference, and for a pointer to a function or to an array."""
        return bool(self._type.pointers) or "*" in self.spelling.rpartition(">")[2]

    @property
    def _element(self) -> Element | None:
        """Of a number. PTX calls every integer unsigned, and the C++ type knows better."""
        known = ELEMENTS.get(self._type.element_name)
        if known and known.size == self.variable.size:
            return known
        return ELEMENTS.get(self.variable.type) if self._is_scalar else None

    @property
    def stored_element(self) -> Element | None:
        """Of the numbers in the slot itself, however many it has."""
        if self._type.pointers:
            return _ADDRESS
        return ELEMENTS.get(self._type.element_name) or ELEMENTS.get(self.variable.type)

    def check_contents(self, array: Array) -> None:
        """For an array that is a variable's contents."""
        wanted = self.stored_element
        self._check_elements(array, wanted)
        given = element_of(array.dtype)
        # A struct is aligned at least as its widest number. Bytes may belong to anything.
        if given and not wanted and 1 < self.variable.align < given.size:
            raise UsageError(
                f"is an array of {array.dtype}, where the kernel takes {self}, whose numbers have "
                f"at most {self.variable.align} bytes. Give the array their type"
            )

    def typed(self, value: Value) -> Field:
        """The value, with a number in the type that the slot has."""
        if isinstance(value, Struct | np.void):
            return value
        if isinstance(value, np.ndarray | Texture | Surface) or value is None:
            self._check_address(value)
            return value
        if not isinstance(value, Real | np.generic):
            raise UsageError(
                f"is a {type(value).__name__}. Pass a number, a NumPy array, None, or a Struct, "
                "Texture or Surface of pytest_d4r.kernels"
            )
        if self._is_pointer:
            raise self._mismatch("a number")
        return self._number(value)

    def _check_address(self, value: Array | Texture | Surface | None) -> None:
        is_image = isinstance(value, Texture | Surface)
        is_word = self._is_scalar and self.variable.type in ("u64", "b64", "s64")
        if is_image:
            if not is_word or self._is_pointer:
                raise self._mismatch(f"a {type(value).__name__}")
        elif not is_word or (self.spelling and not self._is_pointer):
            raise self._mismatch("None" if value is None else "an array")
        elif isinstance(value, np.ndarray):
            is_table = self._type.pointers > 1
            self._check_elements(
                value, _ADDRESS if is_table else ELEMENTS.get(self._type.element_name)
            )

    def _accepts(self, dtype: np.dtype[Any], wanted: Element | None) -> bool:
        given = element_of(dtype)
        if not wanted or wanted == given or issubclass(dtype.type, np.void):  # the last is a record
            return True
        if wanted.is_float:
            return False
        if wanted.size == 1 and self._type.scalar != "bool":  # bytes may belong to anything
            return True
        return given is not None and not given.is_float and given.size == wanted.size

    def _check_elements(self, array: Array, wanted: Element | None) -> None:
        if wanted and not self._accepts(array.dtype, wanted):
            raise UsageError(
                f"is an array of {array.dtype}, where the kernel takes {self}. Make it one of "
                f"{wanted.dtype}, or pass its .view() of that type if you mean the bits"
            )

    def _number(self, value: Real | np.generic) -> np.generic:
        element = self._element
        if not element:
            if isinstance(value, np.generic):
                if not self._accepts(value.dtype, self.stored_element):
                    raise self._mismatch(f"a number of type {value.dtype}")
                return value
            if not self._is_scalar or f"u{self.variable.type[1:]}" not in ELEMENTS:
                raise self._mismatch("a number with no NumPy type")
            # `.b32` and the like say only how wide it is.
            kind = "u" if isinstance(value, Integral) else "f"
            element = ELEMENTS.get(f"{kind}{self.variable.type[1:]}", ELEMENTS["u8"])
        if isinstance(value, np.generic) and element_of(value.dtype) == element:
            return value  # with its very bits, which a NaN would lose on the way through Python
        number = value.item() if isinstance(value, np.generic) else value
        if element.is_float and isinstance(number, Real):
            return self._float(number, element)
        if not isinstance(number, Integral):
            raise self._mismatch(f"{value!r}")
        return self._integer(int(number), element)

    def _float(self, number: Real, element: Element) -> np.generic:
        try:
            with np.errstate(over="ignore"):
                rounded: np.generic = element.dtype.type(float(number))
            if math.isfinite(rounded.item()) or not math.isfinite(number):
                return rounded
        except OverflowError:
            pass
        raise UsageError(f"is {number}, which does not fit in {self}")

    def _integer(self, number: int, element: Element) -> np.generic:
        bits = 8 * element.size
        lowest = -(1 << (bits - 1))
        highest = (1 << bits) - 1
        if self._type.has_known_range:
            lowest = int(np.iinfo(element.dtype).min)
            highest = 1 if self._type.scalar == "bool" else int(np.iinfo(element.dtype).max)
        if not lowest <= number <= highest:
            raise UsageError(f"is {number}, which does not fit in {self}")
        stored: np.generic = element.bits.type(number % (1 << bits))
        return stored

    def _mismatch(self, what: str) -> UsageError:
        return UsageError(f"is {what}, where the kernel takes {self}")


def parameter_slots(entry: Function) -> list[Slot]:
    types = parameter_types(entry.name, len(entry.parameters))
    return [Slot(*pair) for pair in zip(entry.parameters, types, strict=True)]


_NUMBER_WORDS = re.compile(r"\b(?:float|double|int|short|long|__half|__nv_bfloat16)(?=\d*\b)")


class _Parameter(NamedTuple):
    size: int
    ptx_type: str
    cxx_type: str  # empty if it is not known

    def is_like(self, other: "_Parameter") -> bool:
        if self.cxx_type and other.cxx_type and self.cxx_type != other.cxx_type:
            return False
        # A type such as `.b32` says only how wide it is.
        kinds = {self.ptx_type[0], other.ptx_type[0]} - {"b"}
        is_float_and_integer = "f" in kinds and len(kinds) > 1
        return self.size == other.size and not is_float_and_integer


def _parameters(module: Module, kernel: str) -> list[_Parameter]:
    """Without qualifiers and the names of structs, which a rewrite may change and mean the same."""
    declared = parse(module).entry(kernel).parameters
    spelt = parameter_types(kernel, len(declared))
    return [
        _Parameter(each.size, each.type, " ".join(_NUMBER_WORDS.findall(text)))
        for each, text in zip(declared, spelt, strict=True)
    ]


@lru_cache(maxsize=64)
def _take_the_same(ours: Module, our_kernel: str, theirs: Module, their_kernel: str) -> bool:
    # A kernel that is missing is left for the device to report.
    if ours is theirs or their_kernel not in entry_names(theirs.ptx):
        return True
    new = _parameters(ours, our_kernel)
    old = _parameters(theirs, their_kernel)
    return len(new) == len(old) and all(map(_Parameter.is_like, new, old))


def check_same_parameters(ours: Launch, theirs: Launch) -> None:
    """Both sides get the same bytes, which must mean the same to both."""
    if not _take_the_same(ours.module, ours.kernel, theirs.module, theirs.kernel):
        raise UnprovenError(
            f"{demangle(ours.kernel)} takes other parameters in {theirs.module.origin}, so the two "
            "sides cannot be given the same arguments. Wrap one in a kernel that takes the other's"
        )
