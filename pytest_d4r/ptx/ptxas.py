"""What ptxas reads into PTX, other than the fusions of `fusion.py`.

It supplies the modifiers that old PTX leaves unsaid, works out approximations of constants, and
cancels the approximate reciprocal of an approximate reciprocal.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property, lru_cache
from operator import attrgetter

from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor, guard_of, reachable
from pytest_d4r.ptx.syntax import (
    ROUNDING_MODES,
    Address,
    Body,
    Instruction,
    Name,
    Number,
    Operand,
    family,
    names_in,
    spell,
)

_APPROXIMATED = {"div", "rcp", "sqrt", "rsqrt", "sin", "cos", "lg2", "ex2"}
_FLUSHED = _APPROXIMATED | {"add", "sub", "mul", "mad", "fma", "min", "max", "abs", "neg"}
_FLUSHED |= {"set", "setp", "slct", "cvt"}
_BEFORE_EXPLICIT_ACCURACY = {"1.0", "1.1", "1.2", "1.3"}
_WITHOUT_DENORMALS = {"sm_10", "sm_11", "sm_12", "sm_13"}


def is_legacy(version: str, target: str) -> bool:
    """Whether the module's head changes what its instructions mean."""
    return version in _BEFORE_EXPLICIT_ACCURACY or target in _WITHOUT_DENORMALS


@lru_cache(maxsize=4096)
def spelled_out(opcode: str, version: str, target: str) -> str:
    """The opcode as today's PTX would have it."""
    name, *modifiers = opcode.split(".")
    kind = modifiers[-1] if modifiers else ""
    added = []
    states_accuracy = not {*ROUNDING_MODES, "approx", "full"}.isdisjoint(modifiers)
    if kind in ("f32", "f64") and not states_accuracy:
        if name == "mad":
            added.append("rn")
        elif name in _APPROXIMATED and version in _BEFORE_EXPLICIT_ACCURACY:
            added.append("approx" if kind == "f32" or name == "rsqrt" else "rn")
    if target in _WITHOUT_DENORMALS and _flushes(name, modifiers):
        added.append("ftz")
    return ".".join([name, *added, *modifiers])


def _flushes(name: str, modifiers: list[str]) -> bool:
    if name not in _FLUSHED or "ftz" in modifiers or "f32" not in modifiers[-1:]:
        return False
    return name != "cvt" or not modifiers[-2].endswith("64")


_LONGEST_CHAIN = 16
_BARE_RECIPROCAL = {"approx", "ftz", "f32"}  # the modifiers with which it needs no scaling


class Setters:
    """Follows a register that is set only once, or with no label between there and its use."""

    def __init__(self, body: Body) -> None:
        self._body = body

    @cached_property
    def _setters(self) -> dict[str, list[Instruction]]:
        setters = defaultdict(list)
        for instruction in self._body.instructions:
            target = instruction.operands[0] if instruction.operands else None
            if type(target) is Name:
                setters[target.text].append(instruction)
            elif target and not isinstance(target, Address):
                for name in names_in(target):
                    setters[name.text].append(instruction)
        return setters

    @cached_property
    def _joins(self) -> list[int]:
        """Where the instructions start that a label stands before."""
        instructions = self._body.instructions
        indices = {index for scope in self._body.scopes for index in scope.labels.values()}
        return sorted(instructions[index].start for index in indices if index < len(instructions))

    def _setter(self, name: str, user: Instruction) -> Instruction | None:
        declared = user.scope.find(name)
        setters = self._setters.get(name, [])
        if len(setters) == 1:
            return setters[0] if setters[0].scope.find(name) is declared else None
        for index in reversed(range(bisect_left(setters, user.start, key=attrgetter("start")))):
            setter = setters[index]
            if setter.scope.find(name) is declared:
                joins = self._joins
                is_straight = bisect_right(joins, setter.start) == bisect_right(joins, user.start)
                return setter if is_straight else None
        return None

    def _source(self, operand: Operand, user: Instruction) -> Instruction | Number | None:
        """The literal or the instruction that a value comes from, through any moves."""
        for _ in range(_LONGEST_CHAIN):
            if not isinstance(operand, Name):
                return operand if isinstance(operand, Number) else None
            setter = self._setter(operand.text, user)
            if not setter or setter.guard:
                return None
            if not setter.opcode.startswith("mov."):
                return setter
            operand = setter.operands[-1]
            user = setter
        return None

    def is_constant(self, operand: Operand, user: Instruction) -> bool:
        return isinstance(self._source(operand, user), Number)

    def cancelled_by(self, instruction: Instruction) -> Instruction | None:
        """The reciprocal that it takes the reciprocal of, or divides by."""
        if not (
            instruction.operands and _takes_a_bare_reciprocal(instruction.opcode, "rcp", "div")
        ):
            return None
        source = self._source(instruction.operands[-1], instruction)
        if isinstance(source, Instruction) and _takes_a_bare_reciprocal(source.opcode, "rcp"):
            return source
        return None


def with_reciprocals_cancelled(parsed: ParsedModule, kernel: str) -> ParsedModule:
    """`1 / (1 / x)` becomes `x`, and `a / (1 / x)` becomes `a * x`. Lines keep their numbers."""
    editor = Editor(parsed)
    has_changed = False
    for function in reachable(parsed, kernel):
        if not function.body_span or "rcp." not in parsed.body_text(function):
            continue
        body = parsed.body(function)
        setters = Setters(body)
        kept: dict[int, str] = {}  # for the start of each inner one, a register with its operand
        for outer in body.instructions:
            if inner := setters.cancelled_by(outer):
                operand = kept.setdefault(inner.start, f"d4r_divisor{len(kept)}")
                operands = [*map(spell, outer.operands[:-1]), operand]
                opcode = "mov.f32" if family(outer) == "rcp" else "mul.ftz.f32"
                editor.overwrite(outer, f"{guard_of(outer)}{opcode} {', '.join(operands)};")
        if kept:
            has_changed = True
            editor.insert(function.body_span[0], f" .reg .b32 d4r_divisor<{len(kept)}>; ")
        for inner in body.instructions:
            if inner.start in kept:
                copy = f"mov.f32 {kept[inner.start]}, {spell(inner.operands[-1])}; "
                editor.insert(inner.start, copy)
    return ParsedModule(editor.text(), parsed.origin) if has_changed else parsed


@lru_cache(maxsize=4096)
def _takes_a_bare_reciprocal(opcode: str, *names: str) -> bool:
    name, *modifiers = opcode.split(".")
    return name in names and set(modifiers) == _BARE_RECIPROCAL
