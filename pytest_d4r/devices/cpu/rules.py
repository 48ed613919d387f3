"""How an instruction is declared: a decoder reads its modifiers and returns a `Rule`."""

import re
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from pytest_d4r.model import Array
from pytest_d4r.ptx.grammar import real_value, stored_bits
from pytest_d4r.ptx.syntax import TYPE_BYTES, Number


def _dtype(type_name: str) -> np.dtype[Any]:
    """Floats and pairs travel as their bits."""
    if type_name == "pred":
        return np.dtype(bool)
    is_signed = type_name in ("s8", "s16", "s32", "s64")
    return np.dtype(f"{'i' if is_signed else 'u'}{TYPE_BYTES[type_name]}")


DTYPES = {
    name: _dtype(name)
    for name, size in TYPE_BYTES.items()
    if size <= 8 and not name.endswith("ref")
}
SIGNED = ("s16", "s32", "s64")
INTEGERS = (*SIGNED, "u16", "u32", "u64")
WORDS = ("b16", "b32", "b64")
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
Operation = Callable[..., Any]  # on arrays, with an element for each lane or one for all


class Unsupported(Exception):
    """The CPU device does not know this instruction, or this form of it."""


class RuleKind(Enum):
    PURE = auto()  # the function takes the operands' values
    LANES = auto()  # it takes the `Lanes` first
    POLL = auto()  # as LANES, and a loop around it may be waiting for another thread
    WARP = auto()  # as LANES, once the whole warp has arrived
    MEMBERS = auto()  # as WARP, for the lanes that its last operand names


class Accuracy(Enum):
    """Who works out an approximate instruction."""

    HOPPER = auto()
    COMPILER = auto()  # ptxas, as its last operand is a constant
    NEAREST = auto()  # nobody: the result is the value nearest to the true one


class Rule(NamedTuple):
    """`result` and `operands` are types, such as `f32`, `b16*4` (a vector), `b32|pred` (a pair),
    `[shared]` (an address) and `<f32*2>` (an image with coordinates)."""

    result: str
    operands: str
    function: Operation
    kind: RuleKind = RuleKind.PURE


class Opcode:
    """A decoder takes the modifiers and the selectors that it knows.

    One that is left makes the instruction unsupported, so that none is passed over in silence.
    `shapes` has, for each operand, a vector's length, a selector such as `b0`, or 0.
    """

    def __init__(
        self, text: str, shapes: tuple[int | str, ...], accuracy: Accuracy = Accuracy.HOPPER
    ) -> None:
        self.accuracy = accuracy
        self.name, *self.modifiers = text.split(".")
        # For each operand: a vector's length, or 0.
        self.shapes = tuple(0 if isinstance(each, str) else each for each in shapes)
        self._selectors = {at: each for at, each in enumerate(shapes) if isinstance(each, str)}

    def take(self, modifier: str) -> bool:
        """Whether it had the modifier."""
        if found := modifier in self.modifiers:
            self.modifiers.remove(modifier)
        return found

    def choose(self, options: Collection[str], default: str | None = None) -> str:
        """Takes the first modifier among `options`. Without a default, there must be one."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        if default is None:
            raise Unsupported(f"it needs one of .{' .'.join(options)}")
        return default

    def ignore(self, *modifiers: str) -> None:
        """For those that cannot change a result."""
        self.modifiers = [each for each in self.modifiers if each not in modifiers]

    def take_selector(self, position: int, pattern: str) -> str:
        """That of an operand, or "". The decoder's function is given the whole register."""
        selector = self._selectors.pop(position, "")
        if selector and not re.fullmatch(pattern, selector):
            raise Unsupported(f"the selector .{selector} does not fit operand {position + 1}")
        return selector

    def finish(self) -> None:
        if self.modifiers:
            raise Unsupported(f"the modifier .{self.modifiers[0]} is not known here")
        for position in list(self._selectors):
            self.take_selector(position, pattern="")


Decoder = Callable[[Opcode], Rule]


def repeated(type_name: str, count: int) -> str:
    """For a `Rule` with several operands of one type."""
    return " ".join([type_name] * count)


def literal(number: Number, type_name: str) -> int:
    """An immediate's bits."""
    size = TYPE_BYTES[type_name]
    if number.float_bytes == size:
        return int(number.value)
    value = real_value(number)
    if isinstance(value, int) and type_name not in ("f32", "f64"):
        return int(bool(value)) if type_name == "pred" else value % 256**size
    if size not in (4, 8) or type_name[0] in "us":
        raise Unsupported(f"a floating-point literal is no .{type_name}")
    if size == 8:
        return stored_bits(Number(float(value)))
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


def initial_bits(number: Number, type_name: str) -> int:
    """A variable's element. ptxas rounds a float for .b32, but copies its bits for these types."""
    if type_name in ("b8", "b16", "b128"):
        return stored_bits(number)
    return literal(number, type_name)


def listed_literal(number: Number, type_name: str) -> Number:
    """In a vector or a call, ptxas gives a word that is no .f32 the low half of an f64."""
    if type_name in ("b32", "u32", "s32"):
        return Number(stored_bits(number))
    return number


def packed(function: Operation, part: str = "u2") -> Operation:
    """`function` on each half of 32-bit operands."""

    def on_halves(*words: Array) -> Array:
        count = max(map(len, words))
        # A word that all lanes share is two halves, which would not broadcast.
        full = (
            np.ascontiguousarray(word) if len(word) == count else word.repeat(count)
            for word in words
        )
        halves: Array = function(*(word.view(part) for word in full))
        return halves.view(np.uint32)

    return on_halves


def select(condition: Array, chosen: Array, other: Array) -> Array:
    """`np.where` for integers, without its branches."""
    # `chosen ^ other` turns one into the other, and the condition keeps it or makes it zero.
    blended: Array = other ^ ((chosen ^ other) * condition.astype(other.dtype))
    return blended
