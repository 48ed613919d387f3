"""`d4r compare`: judges folder B's outputs against folder A's, as a replay's against a capture.

B is a side whose device runs nothing, and gives the outputs that B holds.
"""

import filecmp
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_d4r.devices.protocol import DeviceInfo, LoadedModule
from pytest_d4r.errors import UnprovenError, UsageError
from pytest_d4r.judge.conclude import Asked, Ending, conclude
from pytest_d4r.model import Launch, Module, Outputs
from pytest_d4r.report.documents import Report
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.run.cases import Case, Inputs
from pytest_d4r.run.results import portable_command
from pytest_d4r.run.run import Run
from pytest_d4r.run.selection import by_kernel
from pytest_d4r.run.side import Side
from pytest_d4r.sources.stored import (
    StoredLaunch,
    StoredOutputs,
    paired_outputs,
    stored_launches,
    unread_names,
    with_frames_of,
    with_textures_compared,
)
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.text import agreeing, listing
from pytest_d4r.zluda.switches import Switches

USUAL_PROFILE = "stored"
_NO_REPLAY = "nothing was replayed: both sides' outputs were read from their files"


@dataclass(frozen=True, eq=False)
class _StoredDevice:
    stored: StoredLaunch | None
    info: DeviceInfo  # its kind is the profile

    @cached_property
    def outputs(self) -> StoredOutputs:
        assert self.stored
        return self.stored.read()

    def load(self, module: Module, kernel: str) -> LoadedModule:
        return LoadedModule(module)

    def run(self, launch: Launch, *, surface_fill: int = 0, timeout: float = 0) -> Outputs:
        """With the same data for any fill, every texel counts as written."""
        return paired_outputs(launch, self.outputs)

    def close(self) -> None:
        pass


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _StoredCase(Case):
    inputs: Inputs
    first: StoredLaunch | None
    second: StoredLaunch | None

    def module(self, device: DeviceInfo) -> Module:
        return Module("", "")

    def load(self, side: Side, baseline: Side | None = None) -> Launch:
        """With the types, tolerances and ignores that a replay of it would have."""
        if not (self.first and self.second):
            raise UnprovenError(f"only {'A' if self.first else 'B'} holds this launch")
        held = self.first.read()
        if held.bare_surfaces:
            raise UnprovenError(
                "A's files do not give its surfaces' shapes. Name the capture as A."
            )
        launch = replace(held.launch, kernel=self.kernel or "outputs", sequence=self.sequence)
        launch = self.inputs.finish(replace(launch, provenance=()), self.first.facts)
        assert isinstance(side.backend, _StoredDevice)
        return with_textures_compared(launch, side.backend.outputs)


def compare_folders(run: Run, first: Path, second: Path, profile: str) -> tuple[Report, Gallery]:
    """`first` is A, which holds what is expected."""
    options = run.options
    gallery = Gallery()
    results = []
    for ours, theirs in _pairs(run, first, second):
        named = ours or theirs
        assert named
        source = first if ours else second
        case = _StoredCase(
            group=safe_name(source.name),
            option="capture",
            source=source,
            kernel=named.kernel,
            sequence=named.sequence,
            label=named.label,
            inputs=run.inputs,
            first=ours,
            second=theirs,
        )
        device = _StoredDevice(theirs, DeviceInfo(profile, "stored outputs"))
        examination = run.examine(case, Side(device, run.choice, "", Switches(), timeout=0))
        if envelope := run.blessed(examination):
            run.envelopes.write(*envelope)
        words = ["d4r", "compare", str(first), str(second)]
        words += [f"--kernel={named.kernel}", f"--frame={named.frame}"] * bool(named.kernel)
        words += [f"--profile={profile}"] * (profile != USUAL_PROFILE)
        result = replace(
            examination.result(options),
            rerun=portable_command(words + options.arguments("--"), options.root),
            test=case.id,
            outcome=examination.verdict.outcome,
        )
        results.append(result)
        if result.outputs and options.html:
            gallery.add(result, examination.pictures())
    ending = Ending(troubles=tuple(_unread(first, second)))
    conclusion = conclude(Asked(comparison="d4r compare"), results, ending)
    report = Report(
        results=results,
        devices=[f"A, expected: {first}", f"B: {second}"],
        exit_status=conclusion.status,
        is_complete=True,
        problems=conclusion.problems,
        remarks=(_NO_REPLAY, *conclusion.remarks),
    )
    return report, gallery


def _unread(first: Path, second: Path) -> Iterator[str]:
    """A file that is the same on both sides hides no difference, whatever it holds."""
    for side, other in ((first, second), (second, first)):
        names = [name for name in unread_names(side) if not _are_equal(side / name, other / name)]
        if names:
            yield (
                f"not compared, as no output has such a name, in {side}: {listing(names, 8)}. "
                "Rename each as an output, or move it away."
            )


def _are_equal(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _pairs(
    run: Run, first: Path, second: Path
) -> list[tuple[StoredLaunch | None, StoredLaunch | None]]:
    firsts = stored_launches(first, run.inputs)
    seconds = stored_launches(second, run.inputs)
    firsts = with_frames_of(firsts, seconds)
    seconds = with_frames_of(seconds, firsts)
    frames = run.narrowing.frames
    selected = {
        each
        for each in by_kernel([*firsts, *seconds], run.narrowing.kernels)
        if not frames or each.frame in frames
    }
    firsts = [each for each in firsts if each in selected]
    pairs: list[tuple[StoredLaunch | None, StoredLaunch | None]]
    if any(not each.kernel for each in seconds):
        if len(firsts) != 1 or len(seconds) != 1:
            raise UsageError(
                f"{second} holds the outputs of one launch, and {len(firsts)} of {first} "
                f"{agreeing(len(firsts), 'is', 'are')} selected. Choose with --kernel and --frame."
            )
        pairs = [(firsts[0], seconds[0])]
    else:
        twins = {each.key: each for each in seconds if each in selected}
        pairs = [(each, twins.pop(each.key, None)) for each in firsts]
        pairs += [(None, each) for each in twins.values()]
    for ours, theirs in pairs:
        is_one_launch = ours and theirs and ours.sequence == theirs.sequence
        if ours and theirs and is_one_launch and ours.folder.samefile(theirs.folder):
            raise UsageError(f"A and B are both {ours.folder}, which proves nothing")
    return pairs
