"""The cases that the options ask for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeVar

from pytest_d4r.errors import UsageError
from pytest_d4r.ptx.names import matching
from pytest_d4r.run.cases import Case, Inputs
from pytest_d4r.run.narrowing import Frames, Narrowing, Shard
from pytest_d4r.run.zluda_cases import zluda_cases
from pytest_d4r.sources.capture.facts import FACTS_NAME
from pytest_d4r.sources.capture.folder import Capture, find_captures
from pytest_d4r.sources.capture.store import PackStore
from pytest_d4r.sources.capture.strays import find_strays
from pytest_d4r.sources.capture.zluda_tests import tests_folder
from pytest_d4r.sources.capture.zluda_trace import OnlyModules
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.text import agreeing, counted, listing


class Selectable(Protocol):
    """A launch, or a module of a compile-only run."""

    @property
    def id(self) -> str: ...

    @property
    def kernel(self) -> str: ...

    @property
    def names(self) -> tuple[str, ...]: ...


T = TypeVar("T", bound=Selectable)


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    everything: list[Case]  # before any narrowing
    remarks: list[str]

    @cached_property
    def has_several_groups(self) -> bool:
        return len({case.group for case in self.cases}) > 1


def select(inputs: Inputs, narrowing: Narrowing) -> Selection:
    everything, remarks = find_cases(inputs)
    cases = by_kernel(everything, narrowing.kernels)
    if narrowing.frames:
        cases = _by_frame(cases, narrowing.frames)
    if inputs.forced:
        edited = sum(bool(case.edited) for case in cases)
        path = inputs.settings.ptx
        if not edited:
            raise UsageError(
                f"{path} defines none of the selected kernels ({_kernels(cases)}). "
                f"It defines: {listing(inputs.forced.kernels)}"
            )
        remarks.append(f"{path} is the module of {edited} of {counted(len(cases), 'launch')}")
    if (edit := inputs.baseline_edit) and not any(case.baseline_edited for case in cases):
        raise UsageError(
            f"{edit.path}, the baseline, defines none of the selected kernels ({_kernels(cases)}). "
            f"It defines: {listing(edit.kernels)}"
        )
    if narrowing.shard:
        cases = by_shard(cases, narrowing.shard)
    return Selection(cases, everything, remarks)


def find_cases(inputs: Inputs, *, skip_traces: bool = False) -> tuple[list[Case], list[str]]:
    cases: list[Case] = []
    remarks: list[str] = []
    roots: dict[Path, list[Path]] = {}  # of the captures under each path that was named
    for path in inputs.settings.capture:
        if folder := tests_folder(path):
            cases += zluda_cases(inputs, path, folder)
            continue
        try:
            captures = find_captures(path)
        except OnlyModules:
            if skip_traces:
                continue
            raise
        roots[path] = [capture.root for capture, _ in captures]
        for capture, entries in captures:
            cases += inputs.capture_cases(capture, entries)
            remarks += _remarks_on(capture, inputs)
    remarks += map(str, find_strays(roots))
    if inputs.settings.recipe:
        from pytest_d4r.run.recipe_cases import recipe_cases

        cases += recipe_cases(inputs)
    if not (cases or skip_traces):
        raise UsageError("no launches were named. Pass --d4r-capture=DIR or --d4r-recipe=PATH.")
    return _distinct(cases), remarks


def _remarks_on(capture: Capture, inputs: Inputs) -> Iterator[str]:
    name = capture.root.name
    if provenance := dict(capture.facts.provenance):
        yield f"{name} was recorded on {provenance.get('gpu', '?')}"
    if lost := len(capture.launches_without_inputs):
        yield (
            f"{name}: {counted(lost, 'more launch')} {agreeing(lost, 'has', 'have')} outputs but "
            f"no inputs, and {agreeing(lost, 'is', 'are')} not replayed "
            "(D4R_CUDA_REPLAY_DUMP_LIMIT records more)"
        )
    beside = capture.root / FACTS_NAME
    if (
        isinstance(capture.store, PackStore)
        and beside.is_file()
        and beside not in inputs.fact_files
    ):
        yield f"{beside} is not read, as it lies beside a pack. Pass it as --d4r-facts."


def _distinct(cases: list[Case]) -> list[Case]:
    """Each launch once, and sources that share a name told apart by their folders."""
    cases = list({(case.source, case.folder, case.sequence): case for case in cases}.values())
    sources: dict[str, set[Path]] = defaultdict(set)
    for case in cases:
        sources[case.group].add(case.source)
    names: dict[Path, str] = {}
    for paths in sources.values():
        if len(paths) > 1:
            names |= _distinct_names(paths)
    return [
        replace(case, group=names[case.source]) if case.source in names else case for case in cases
    ]


def _distinct_names(paths: set[Path]) -> dict[Path, str]:
    """From the fewest last parts that tell the paths apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return {path: "+".join(map(safe_name, path.parts[-depth:])) for path in paths}


def _kernels(things: Sequence[Selectable]) -> str:
    return listing(dict.fromkeys(cxx_name(each.kernel).name for each in things))


def by_kernel(things: list[T], wanted: tuple[str, ...]) -> list[T]:
    if not wanted:
        return things
    chosen: set[T] = set()
    for name in wanted:
        found = _matching(things, name)
        if not found:
            raise UsageError(f"no kernel matches {name!r}. There are: {_kernels(things)}")
        chosen.update(found)
    return [each for each in things if each in chosen]


def _matching(things: list[T], wanted: str) -> list[T]:
    """By the exact name, else by a C++ name, else by a pattern or a part of a name."""
    if exact := [each for each in things if wanted in each.names]:
        return exact
    if named := set(matching(wanted, {name for each in things for name in each.names})):
        return [each for each in things if not named.isdisjoint(each.names)]

    def matches(name: str) -> bool:
        if "*" in wanted or "?" in wanted:
            return fnmatchcase(name, wanted)
        # DLSS has a `diamond` twin of many kernels. A part of a name means the plain one.
        return wanted in name and ("diamond" in wanted or "diamond" not in name)

    def spellings(thing: T) -> set[str]:
        return {*thing.names, *(cxx_name(name).name for name in thing.names)}

    return [each for each in things if any(map(matches, spellings(each)))]


def _by_frame(cases: list[Case], frames: Frames) -> list[Case]:
    if chosen := [case for case in cases if case.frame in frames]:
        return chosen
    held = sorted({case.frame for case in cases})
    raise UsageError(
        f"there is no frame {frames}. {_kernels(cases)}: frames {held[0]} to {held[-1]}"
    )


def by_shard(things: list[T], shard: Shard) -> list[T]:
    if shard.count > len(things):
        verb = agreeing(len(things), "is", "are")
        raise UsageError(f"--d4r-shard={shard}: there {verb} only {len(things)} to share")
    # By kernel, so that each machine compiles few modules.
    ordered = sorted(things, key=lambda each: (each.kernel, each.id))
    mine = set(ordered[shard.share_of(len(things))])
    return [each for each in things if each in mine]
