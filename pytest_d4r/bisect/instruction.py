"""The first PTX instruction whose result differs although its operands agree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

from pytest_d4r.bisect.answer import Answer
from pytest_d4r.bisect.explanation import explain
from pytest_d4r.bisect.reproducer import can_reproduce, write_reproducer
from pytest_d4r.bisect.suspects import Clue, Suspect, TraceReader
from pytest_d4r.bisect.tracing import TracedSide, Tracer, handle_offsets
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import D4rError, DeviceError, MarkedError, RaceError, UnprovenError
from pytest_d4r.model import FIRST_INDIRECT, Launch, Outputs
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.probes import Probe, find_probes
from pytest_d4r.run.cases import Case
from pytest_d4r.run.devices import takes_switches
from pytest_d4r.run.options import Options
from pytest_d4r.run.results import rerun_command
from pytest_d4r.run.run import Run
from pytest_d4r.run.side import Edit
from pytest_d4r.support import progress
from pytest_d4r.support.outputs import refuse_inside
from pytest_d4r.support.processes import command_line
from pytest_d4r.support.sources import is_source
from pytest_d4r.support.text import counted
from pytest_d4r.zluda.switches import Switches

PROBES_AT_ONCE = 4000  # each adds about fifteen instructions to the kernel


@dataclass(frozen=True)
class InstructionSearch:
    good: str
    bad: str
    output: Path
    pass_approximate: bool = False


def bisect_instruction(run: Run, search: InstructionSearch) -> Answer:
    cases = run.cases
    refuse_inside(search.output, {case.source for case in cases}, "--output")
    good = _Chosen(run, search.good, other=search.bad)
    bad = _Chosen(run, search.bad, other=search.good)
    compared = 0
    for case in cases:
        try:
            good_side = good.side(case, good)
            bad_side = bad.side(case, good)
        except MarkedError as mark:
            progress.show(f"{case.id} is passed over, as it is marked: {mark}")
            continue
        compared += 1
        good_outputs = _run(good_side, case)
        bad_outputs = _run(bad_side, case)
        if differing := _differing(good_outputs, bad_outputs):
            progress.show(f"{case.id} differs between the sides")
            if race := _race(run, case, good_side.launch):
                return race
            sides = (good_side, bad_side)
            scan = _Scan(sides, differing, pass_approximate=search.pass_approximate)
            return _answer(scan, case, run.options, search.output)
    if not compared:
        raise UnprovenError("every launch is marked, so none can be searched")
    launches = "launches" if compared == len(cases) else "launches that are not marked"
    agreement = f"the two sides give the same bits in all {compared} {launches}"
    return Answer(is_found=False, lines=[f"{agreement}, so there is nothing to find"])


def _race(run: Run, case: Case, good: Launch) -> Answer | None:
    """Two right translations of a kernel with a race may differ, so neither can be blamed.

    The bad side is not checked: a race that only it has comes from an edit, which is to blame.
    """
    try:
        CpuDevice(races=True).run(good)
    except RaceError as error:
        lines = [f"{case.id} has a race, so its result is not defined:", str(error)]
        return Answer(is_found=False, lines=lines, facts={"launch": case.id, "race": str(error)})
    except D4rError as error:
        progress.show(f"{case.id} was not checked for races: {str(error).splitlines()[0]}")
    return None


class _Chosen:
    """What --good or --bad names. A file runs on the other side's device, or on the chosen one."""

    def __init__(self, run: Run, name: str, other: str) -> None:
        choice = run.choice
        if devices := [side for side in (name, other) if not is_source(side)]:
            choice = choice.other_side(devices[0], "--good or --bad")
        switches = run.only_switches if takes_switches(choice) else Switches()
        edit = Edit(Path(name), run.options) if is_source(name) else run.edits[0]
        self.device = replace(run.device(choice, switches), edit=edit)
        self._name = name

    def side(self, case: Case, good: "_Chosen") -> TracedSide:
        return TracedSide(self._name, self.device, case.launch(self.device, good.device))


def _run(side: TracedSide, case: Case) -> Outputs:
    try:
        return side.device.run(side.launch)
    except DeviceError as error:
        raise DeviceError(
            f"{case.id} does not run on {side.name}, so it cannot be traced: {error}"
        ) from None


def _differing(good: Outputs, bad: Outputs) -> set[tuple[str, int]]:
    return {(kind, key) for kind, key, _ in good.differences(bad)}


def _shares(probes: list[Probe]) -> list[dict[int, Probe]]:
    """The probes of each share are numbered from 1, as 0 in a trace means no record."""
    return [
        dict(enumerate(probes[at : at + PROBES_AT_ONCE], 1))
        for at in range(0, len(probes), PROBES_AT_ONCE)
    ]


def _image_numbers(launch: Launch, differing: set[tuple[str, int]]) -> set[int]:
    """Of the surfaces that differ. They are numbered after the textures."""
    return {
        number
        for number, surface in enumerate(launch.surfaces, len(launch.textures))
        if ("surface", surface.offset) in differing
    }


class _Scan:
    """Traces every instruction of one launch in every block, a share of them at a time."""

    def __init__(
        self,
        sides: tuple[TracedSide, TracedSide],
        differing: set[tuple[str, int]],
        *,
        pass_approximate: bool,
    ) -> None:
        good, bad = sides
        self.sides = sides
        self._launch = good.launch
        self._reader = TraceReader(
            prod(good.launch.block),
            _image_numbers(good.launch, differing),
            pass_approximate=pass_approximate,
        )
        probes = find_probes(
            parse(good.launch.module), parse(bad.launch.module), good.launch.kernel
        )
        self._shares = _shares(probes)
        self._blocks_traced = [0] * len(self._shares)
        self._is_cut_short = False

    def strongest_suspect(self) -> Suspect | None:
        best = None
        for suspect in self._suspects():
            if suspect.clue is Clue.RESULT:
                return suspect
            if best is None or suspect.clue < best.clue:
                best = suspect
        return best

    def is_to_blame(self, suspect: Suspect) -> bool:
        """What was passed over flows on into loads and stores, which are then not to blame."""
        return not self._reader.passed_over or suspect.clue <= Clue.EDITED

    def hides_the_difference(self) -> bool:
        return any(not _differing(*self._tracer(share).outputs()) for share in self._shares)

    def remarks(self) -> list[str]:
        remarks = []
        if passed_over := self._reader.passed_over:
            remarks.append(f"passed over {counted(passed_over, 'result')} within the ISA's bounds")
        if self._is_cut_short:
            remarks.append(
                "one block alone outgrew the trace, so only the start of its run was traced"
            )
        if max(handle_offsets(self._launch), default=0) >= FIRST_INDIRECT:
            remarks.append("instructions on an image that is not an argument cannot be blamed")
        return remarks

    def _suspects(self) -> Iterator[Suspect]:
        numbers = range(len(self._shares))
        if len(self._shares) > 1:
            # Most faults show in the first blocks, so all instructions are tried there first.
            for number in numbers:
                yield from self._trace_share(number, runs=1)
        for number in numbers:
            yield from self._trace_share(number, runs=None)

    def _trace_share(self, number: int, runs: int | None) -> Iterator[Suspect]:
        """Goes on from where this share last stopped, for so many runs of blocks or to the end."""
        if self._blocks_traced[number] >= prod(self._launch.grid):
            return
        tracer = self._tracer(self._shares[number])
        for blocks in islice(tracer.blocks_from(self._blocks_traced[number]), runs):
            yield from self._reader.suspects(blocks, tracer.probes)
            self._blocks_traced[number] += blocks.count
            self._is_cut_short |= tracer.is_cut_short

    def _tracer(self, share: dict[int, Probe]) -> Tracer:
        if len(self._shares) > 1:
            for side in self.sides:
                side.device.close()  # frees the module of the share before
            lines = [probe.instruction.line for probe in share.values()]
            progress.show(f"tracing lines {min(lines)} to {max(lines)}")
        return Tracer(self.sides, share)


def _answer(scan: _Scan, case: Case, settings: Options, output: Path) -> Answer:
    good, bad = scan.sides
    suspect = scan.strongest_suspect()
    command = _replay_command(case, bad, settings)
    facts: dict[str, Any] = {"launch": case.id}

    is_certain = suspect and suspect.clue is Clue.RESULT
    if not is_certain and scan.hides_the_difference():
        line = (
            f"{case.id} differs, but the difference vanishes once the kernel is instrumented. "
            "Look for an optimization across instructions, such as a fused multiply-add, or for "
            "a race."
        )
        facts["vanished"] = True
        return Answer(is_found=False, lines=[line], reproduce=command, facts=facts)

    remarks = scan.remarks()
    if not suspect or not scan.is_to_blame(suspect):
        lines = [f"{case.id} differs, but no traced instruction is to blame", *remarks]
        return Answer(is_found=False, lines=lines, reproduce=command, facts=facts)

    explanation, details = explain(suspect, scan.sides)
    facts |= details
    if can_reproduce(suspect):
        recipe = write_reproducer(suspect, good.launch, parse(bad.launch.module), output)
        command = _recipe_command(recipe, bad, settings)
        facts["recipe"] = str(recipe)
    else:
        remarks.append("no recipe was written: this instruction depends on more than its registers")
    lines = [f"in {case.id}:", *explanation, *remarks]
    return Answer(is_found=True, lines=lines, reproduce=command, facts=facts)


def _replay_command(case: Case, bad: TracedSide, settings: Options) -> str:
    if is_source(bad.name):
        settings = replace(settings, ptx=Path(bad.name))
    return rerun_command(case, bad.device, None, settings)


def _recipe_command(recipe: Path, bad: TracedSide, settings: Options) -> str:
    """Of the options, only those that say how to open the device apply to the recipe."""
    opening = Options(
        rocm=settings.rocm,
        emulate=settings.emulate,
        cache_dir=settings.cache_dir,
        wrap=settings.wrap,
    )
    words = [f"--d4r-recipe={recipe}", *bad.device.arguments(), *opening.arguments()]
    return command_line(["pytest", *words])
