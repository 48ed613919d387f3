"""The points at which two builds of one kernel are traced, and what is recorded there."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import reachable
from pytest_d4r.ptx.syntax import (
    TYPE_BYTES,
    Function,
    Instruction,
    Name,
    Operand,
    family,
    register_type,
    split_operands,
    types_in,
)

_WORDS = {"pred": 1, "b8": 1, "b16": 1, "b32": 1, "b64": 2}


class Register(NamedTuple):
    name: str
    type: str

    @property
    def words(self) -> int:
        return _WORDS[self.type]


class Site(NamedTuple):
    """An instruction on one side. Where that side lacks it, the one that would follow it."""

    function: Function
    instruction: Instruction
    is_present: bool = True


@dataclass(frozen=True)
class Probe:
    sites: tuple[Site, Site]
    is_edited: bool
    operands: tuple[Register, ...]
    results: tuple[Register, ...]
    reads_back: bool  # a store, whose result is what its address holds afterwards

    @property
    def instruction(self) -> Instruction:
        """The second side's, if it has one."""
        first, second = self.sites
        return second.instruction if second.is_present else first.instruction

    @property
    def operand_words(self) -> int:
        return sum(each.words for each in self.operands)

    @property
    def words(self) -> int:
        """Its number, whether the guard held, the operands, and the results."""
        return 2 + self.operand_words + sum(each.words for each in self.results)


def find_probes(first: ParsedModule, second: ParsedModule, kernel: str) -> list[Probe]:
    probes = []
    for function in reachable(first, kernel):
        if (twin := second.functions.get(function.name)) and twin.body_span:
            for sites, is_edited in _aligned((first, second), (function, twin)):
                if probe := _probe(sites, is_edited):
                    probes.append(probe)
    return probes


def _aligned(
    modules: tuple[ParsedModule, ParsedModule], functions: tuple[Function, Function]
) -> Iterator[tuple[tuple[Site, Site], bool]]:
    """The sites that belong together, and whether the two sides differ there."""
    bodies = [
        module.body(function).instructions
        for module, function in zip(modules, functions, strict=True)
    ]
    if not all(bodies):
        return
    old = _without_spaces(modules[0], bodies[0])
    new = _without_spaces(modules[1], bodies[1])

    def site(side: int, index: int | None, following: int) -> Site:
        body = bodies[side]
        if index is None:
            return Site(functions[side], body[min(following, len(body) - 1)], is_present=False)
        return Site(functions[side], body[index])

    for old_run, new_run in _matching_runs(old, new):
        for in_old, in_new in zip_longest(old_run, new_run):
            is_edited = in_old is None or in_new is None or old[in_old] != new[in_new]
            yield (site(0, in_old, old_run.stop), site(1, in_new, new_run.stop)), is_edited


def _without_spaces(parsed: ParsedModule, instructions: list[Instruction]) -> list[str]:
    return ["".join(parsed.statement(each).split()) for each in instructions]


def _matching_runs(old: list[str], new: list[str]) -> list[tuple[range, range]]:
    # In step where few lines differ, since a matcher could slide along repeated code.
    if len(old) == len(new) and sum(map(operator.ne, old, new)) <= 1 + len(old) // 100:
        return [(range(len(old)), range(len(new)))]
    opcodes = SequenceMatcher(None, old, new).get_opcodes()
    return [
        (range(old_start, old_stop), range(new_start, new_stop))
        for _, old_start, old_stop, new_start, new_stop in opcodes
    ]


def _probe(sites: tuple[Site, Site], is_edited: bool) -> Probe | None:
    present = [site.instruction for site in sites if site.is_present]
    # Nothing may come between a call and the passing of its parameters.
    may_be_in_call = any(".param" in each.opcode or family(each) == "call" for each in present)
    is_kernels_load = all(
        site.function.is_entry and family(site.instruction) == "ld" for site in sites
    )
    if may_be_in_call and not (is_edited and is_kernels_load):
        return None
    written: list[Operand] = []
    read: list[Operand] = []
    for instruction in present:
        targets, sources = split_operands(instruction)
        written += targets
        read += sources
    if is_edited:
        read += [each.guard for each in present if each.guard]
    reads_back = family(present[0]) == "st" and not is_edited
    results = _read_back_registers(present[0]) if reads_back else _registers(written, sites)
    if not (results or is_edited or family(present[0]) == "sust"):
        return None
    return Probe(
        sites,
        is_edited=is_edited,
        operands=_registers(read, sites),
        results=results,
        reads_back=reads_back,
    )


def _read_back_registers(store: Instruction) -> tuple[Register, ...]:
    """One for each value that it stores. `instrument` declares them, up to 64 bits."""
    types = types_in(store)
    if not types or (size := TYPE_BYTES[types[-1]]) > 8:
        return ()
    values, _ = split_operands(store._replace(operands=store.operands[1:2]))
    kind = f"b{max(8 * size, 16)}"
    return tuple(Register(f"d4r_back{size}_{index}", kind) for index in range(len(values)))


def _registers(operands: list[Operand], sites: tuple[Site, Site]) -> tuple[Register, ...]:
    """Those that both sides declare alike, each once."""
    registers: dict[str, str] = {}
    for operand in operands:
        kind, other_kind = (register_type(site.instruction, operand) for site in sites)
        if not isinstance(operand, Name) or kind != other_kind or kind not in _WORDS:
            continue
        name = operand.text.partition(".")[0]
        variable = sites[0].instruction.scope.find(name)
        if variable and variable.vector > 1:
            registers |= {f"{name}.{axis}": kind for axis in "xyzw"[: variable.vector]}
        else:
            registers[name] = kind
    return tuple(Register(*each) for each in registers.items())
