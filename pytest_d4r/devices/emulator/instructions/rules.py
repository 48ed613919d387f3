"""How a family of instructions says what its members do.

A family lists patterns of names, each with a function that takes the instruction and the wave's
mode. It is called once for each address and mode, and returns a `Step`, which runs every time.
Most instructions are a pure function of their sources: `Family.computes` wraps that with the
reading and writing of operands, DPP, and the modifiers of a float's result.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from pytest_d4r.devices.emulator.decoder import Instruction
from pytest_d4r.devices.emulator.faults import Unjudged
from pytest_d4r.devices.emulator.floats import DX10_CLAMP, IEEE, Arithmetic
from pytest_d4r.devices.emulator.waves import Waves, reader, writer
from pytest_d4r.model import Array


@dataclass(frozen=True)
class Transfer:
    """What the scheduler is to do with the waves that ran an instruction.

    An array has an element for each of them, or one for all. `distance` is in bytes from the next
    instruction, `address` is absolute, and `link` is where the next instruction's address goes.
    """

    distance: int | Array = 0
    address: Array | None = None
    link: Callable[[Waves, Array], None] | None = None
    mode: Array | None = None
    signals: bool = False
    waits: bool = False
    ends: bool = False

    @property
    def only_jumps(self) -> bool:
        return self.mode is None and not (self.signals or self.waits or self.ends)


Step = Callable[[Waves], Transfer | None]
Function = Callable[..., Any]  # from the sources to an array, or to a tuple of them
StepRule = Callable[[Instruction, int], Step]
FunctionRule = Callable[[Instruction, int], Function]


class Family:
    """The first pattern that matches a whole name has its rule."""

    def __init__(self) -> None:
        self._steps: dict[str, StepRule] = {}
        self._functions: dict[str, FunctionRule] = {}
        self._step_rule = cache(partial(_matching, self._steps))
        self._function_rule = cache(partial(_matching, self._functions))

    def runs(self, pattern: str) -> Callable[[StepRule], StepRule]:
        return lambda rule: self._steps.setdefault(pattern, rule)

    def computes(self, pattern: str) -> Callable[[FunctionRule], FunctionRule]:
        return lambda rule: self._functions.setdefault(pattern, rule)

    def computes_each(self, functions: dict[str, Function]) -> None:
        """For functions that need nothing from the instruction or the mode."""
        for pattern, function in functions.items():
            self._functions[pattern] = _always(function)

    def function(self, instruction: Instruction, mode: int) -> Function | None:
        rule: FunctionRule | None = self._function_rule(instruction.name)
        return rule(instruction, mode) if rule else None

    def step(self, instruction: Instruction, mode: int) -> Step | None:
        rule: StepRule | None = self._step_rule(instruction.name)
        if rule and has_dpp(instruction):
            raise Unjudged("the emulator does not run this instruction with DPP")
        if rule:
            return rule(instruction, mode)
        function = self.function(instruction, mode)
        return function and _computing(instruction, mode, function)


def _always(function: Function) -> FunctionRule:
    return lambda instruction, mode: function


def _matching(rules: dict[str, Any], name: str) -> Any:
    return next((rule for pattern, rule in rules.items() if re.fullmatch(pattern, name)), None)


def do_nothing(waves: Waves) -> None:
    pass


def has_dpp(instruction: Instruction) -> bool:
    return "fetch_inactive" in instruction.fields


def _computing(instruction: Instruction, mode: int, function: Function) -> Step:
    for_lanes = not instruction.name.startswith(("s_", "v_s_"))
    readers = [reader(source, for_lanes=for_lanes) for source in instruction.sources]
    writers = [writer(destination) for destination in instruction.destinations]
    function = with_output_modifiers(instruction, mode, function)
    first, *others = writers

    def write(waves: Waves, results: Any) -> None:
        for each, result in zip(writers, results if others else (results,), strict=True):
            each(waves, result)

    if has_dpp(instruction):
        fetch = _dpp(instruction)
        # A lane with no source reads 0, and the operand's modifiers then apply to that.
        zero = instruction.sources[0].negated << (instruction.sources[0].bits - 1)

        def run_with_dpp(waves: Waves) -> None:
            moved, *rest = (read(waves) for read in readers)
            moved, enabled = fetch(waves, moved, zero)
            results = function(moved, *rest)
            waves.narrow(enabled)
            write(waves, results)
            waves.narrow(None)

        return run_with_dpp
    if others:
        return lambda waves: write(waves, function(*[read(waves) for read in readers]))
    return lambda waves: first(waves, function(*[read(waves) for read in readers]))


def with_output_modifiers(instruction: Instruction, mode: int, function: Function) -> Function:
    """`mul:2`, `mul:4`, `div:2` and `clamp` on a float. Integer instructions clamp themselves."""
    type_ = instruction.destinations[0].type
    if not type_.startswith("f") or not (instruction["omod"] or instruction["clamp"]):
        return function
    if instruction.name.startswith("v_dot2"):
        return function  # it ignores clamp, which ROCm's own dot product always sets
    if len(instruction.destinations) > 1:
        raise Unjudged("the emulator does not run this instruction with output modifiers")
    arithmetic = Arithmetic.of(type_, mode)
    form = arithmetic.format
    is_rdna3 = instruction.generation == 11
    scales = instruction["omod"] and not (is_rdna3 and (mode & IEEE or arithmetic.keeps_results))
    exponent = np.array([(0, 1, 2, -1)[instruction["omod"]]])

    def modified(*sources: Array) -> Array:
        bits: Array = function(*sources)
        if scales:
            scaled = arithmetic.flushing().scale(bits, exponent)
            bits = scaled * (bits & form.infinity != 0)  # a zero or a denormal gives +0
        if instruction["clamp"]:
            keeps_nans = is_rdna3 and not mode & DX10_CLAMP
            clamped = form.saturate(bits)
            bits = np.where(form.is_nan(bits), bits, clamped) if keeps_nans else clamped
        return bits

    return modified


def _dpp(instruction: Instruction) -> Callable[[Waves, Array, int], tuple[Array, Array]]:
    """Gives the first source as each lane sees it, and the lanes that may write."""
    lane = np.arange(64)
    if "dpp8" in instruction.fields:
        source = (lane & ~7) | (instruction["dpp8"] >> 3 * (lane & 7) & 7)
        is_enabled, reads_zero = np.ones(64, bool), True
    else:
        source = _dpp16_sources(instruction["dpp"], lane)
        rows, banks = (
            instruction["row_mask"] >> lane // 16,
            instruction["bank_mask"] >> lane // 4 % 4,
        )
        is_enabled, reads_zero = (rows & banks & 1).astype(bool), bool(instruction["bound_ctrl"])

    def fetch(waves: Waves, values: Array, zero: int) -> tuple[Array, Array]:
        shape = waves.count, waves.lanes
        lanes = source[: waves.lanes]
        is_valid = np.broadcast_to(lanes // 16 == lane[: waves.lanes] // 16, shape)
        lanes = lanes % waves.lanes
        if waves.active is not None and not instruction["fetch_inactive"]:
            is_valid = is_valid & waves.active.reshape(shape)[:, lanes]
        moved = np.where(
            is_valid,
            values.reshape(shape)[:, lanes],
            np.array(zero, np.uint64).astype(values.dtype),
        )
        return moved.ravel(), ((is_valid | reads_zero) & is_enabled[: waves.lanes]).ravel()

    return fetch


def _dpp16_sources(control: int, lane: Array) -> Array:
    """The lane that each reads. One in another row of 16 is out of range."""
    if control < 0x100:  # quad_perm
        permuted: Array = (lane & ~3) | (control >> 2 * (lane & 3) & 3)
        return permuted
    row, amount = lane & ~15, control & 15
    sources: dict[int, Array] = {
        0x100 + amount: lane + amount,  # row_shl
        0x110 + amount: lane - amount,  # row_shr
        0x120 + amount: row | (lane - amount) & 15,  # row_ror
        0x140: lane ^ 15,  # row_mirror
        0x141: lane ^ 7,  # row_half_mirror
        0x150 + amount: row | amount,  # row_share
        0x160 + amount: lane ^ amount,  # row_xmask
    }
    if control not in sources:
        raise Unjudged(f"the emulator does not know the DPP control {control:#x}")
    return sources[control]
