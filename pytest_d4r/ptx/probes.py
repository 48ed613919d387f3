"""The points at which two builds of one kernel are traced, and what is recorded there."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

from pytest_d4r.ptx.effects import family, register_type, split_operands, types_in
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import reachable
from pytest_d4r.ptx.syntax import TYPE_BYTES, Function, Instruction, Name, Operand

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
        return self.sites[self.sites[1].is_present].instruction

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
    bodies = [
        module.body(function).instructions
        for module, function in zip(modules, functions, strict=True)
    ]
    a, b = (
        ["".join(m.statement(each).split()) for each in body]
        for m, body in zip(modules, bodies, strict=True)
    )

    def site(side: int, index: int | None, following: int) -> Site:
        at = min(following, len(bodies[side]) - 1) if index is None else index
        return Site(functions[side], bodies[side][at], index is not None)

    # In step where few lines differ, since a matcher could slide along repeated code.
    in_step = (
        len(a) == len(b) and sum(x != y for x, y in zip(a, b, strict=True)) <= 1 + len(a) // 100
    )
    runs = [("", 0, len(a), 0, len(b))] if in_step else SequenceMatcher(None, a, b).get_opcodes()
    for _, a_start, a_stop, b_start, b_stop in runs if a and b else ():
        for x, y in zip_longest(range(a_start, a_stop), range(b_start, b_stop)):
            yield (site(0, x, a_stop), site(1, y, b_stop)), x is None or y is None or a[x] != b[y]


def _probe(sites: tuple[Site, Site], is_edited: bool) -> Probe | None:
    present = [site.instruction for site in sites if site.is_present]
    # Nothing may come between a call and the passing of its parameters.
    if any(".param" in each.opcode or family(each) == "call" for each in present) and not (
        is_edited
        and all(site.function.is_entry and family(site.instruction) == "ld" for site in sites)
    ):
        return None
    written, read = ([o for each in present for o in split_operands(each)[n]] for n in (0, 1))
    read += [each.guard for each in present if each.guard and is_edited]
    results, operands = (_registers(each, sites) for each in (written, read))
    reads_back = family(present[0]) == "st" and not is_edited
    if reads_back:
        size = TYPE_BYTES[(types_in(present[0]) or ["b128"])[-1]]
        count = len(split_operands(present[0]._replace(operands=present[0].operands[1:2]))[0])
        results = tuple(
            Register(f"d4r_back{size}_{n}", f"b{max(8 * size, 16)}")
            for n in range(count)
            if size <= 8
        )
    if not (results or is_edited or family(present[0]) == "sust"):
        return None
    return Probe(sites, is_edited, operands, results, reads_back)


def _registers(operands: list[Operand], sites: tuple[Site, Site]) -> tuple[Register, ...]:
    """Those that both sides declare alike, each once."""
    registers: dict[str, str] = {}
    for operand in operands:
        kinds = {register_type(site.instruction, operand) for site in sites}
        if (
            isinstance(operand, Name)
            and len(kinds) == 1
            and (kind := kinds.pop()) in _WORDS
            and kind
        ):
            name = operand.text.partition(".")[0]
            variable = sites[0].instruction.scope.find(name)
            if variable and variable.vector > 1:
                registers |= {f"{name}.{axis}": kind for axis in "xyzw"[: variable.vector]}
            else:
                registers[name] = kind
    return tuple(Register(*each) for each in registers.items())
