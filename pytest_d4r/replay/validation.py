"""Checks of a texture build: of its rewrite on any device, and of its objects by replay."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_d4r.build.texture.builder import rewrite_all
from pytest_d4r.build.texture.folder import PASSED, ObjectFolder
from pytest_d4r.build.texture.linking import link
from pytest_d4r.build.texture.recipe import TextureRecipe
from pytest_d4r.compare.verdict import State
from pytest_d4r.replay.cases import Inputs
from pytest_d4r.replay.record import with_expected
from pytest_d4r.replay.replay import replay
from pytest_d4r.replay.rig import Rig
from pytest_d4r.replay.selection import select
from pytest_d4r.report.result import OutputResult, Result
from pytest_d4r.report.text import output_summary
from pytest_d4r.settings import Settings


def check_rewrites(recipe: TextureRecipe, rig: Rig) -> Iterator[tuple[bool, str]]:
    """Replays each launch as it is and as rewritten. Yields whether all is well, and a line."""
    device = rig.only_device()
    for kernel, (entry, rewritten) in rewrite_all(recipe).items():
        yield from ((True, f"{kernel}: {line}") for line in rewritten.describe())
        linked, proved = link(rewritten.edited, entry.ptx_helpers), 0
        for case in (case for case in rig.selection.cases if case.kernel == kernel):
            launch = replace(case.load(device), module=rewritten.original)
            launch = with_expected(launch, device.run(launch))
            comparison = replay(replace(launch, module=linked), device).comparison
            proved += comparison.shows_change
            details = (
                f"\n  {each.title}: {line}"
                for each in comparison.differences
                for line in output_summary(OutputResult.of(each))
            )
            state = (
                "differs"
                if comparison.differences
                else "identical"
                if comparison.shows_change
                else "empty"
            )
            yield (
                not comparison.differences,
                f"{case.id}: {state} on {device.name}{''.join(details)}",
            )
        if not proved:
            yield (
                False,
                f"{kernel}: no launch that writes anything was found, so its rewrite is unchecked",
            )


def record_validation(
    folder: Path, results: Mapping[str, Sequence[Result]], settings: Settings
) -> list[str]:
    """`results` holds each overridden kernel's. Returns a line for each object."""
    everything = select(Inputs(replace(settings, kernel="", frame="", shard="", ptx=None))).cases
    objects, validations, lines = ObjectFolder(folder), {}, []
    for path in objects.objects:
        ran = [result for result in results.get(path.stem, ()) if result.state]
        wanted = {case.id for case in everything if case.kernel == path.stem}
        proving = [result for result in ran if result.state != State.EMPTY]
        failed = [r for r in proving if State(r.state).fails or r.outcome != "passed"]
        if failed:
            state = f"failed in {len(failed)} of {len(proving)} replays"
        elif not proving:
            state = "unvalidated by this run: no launch of its kernel was compared"
        elif left := wanted - {result.id for result in ran}:
            state = (
                f"unvalidated by this run: {len(left)} of its {len(wanted)} launches did not run"
            )
        else:
            state = f"validated by {len(wanted)} launches"
        if state.startswith(("failed", "validated")):
            validations[path.name] = {
                "verdict": "failed" if failed else PASSED,
                "states": {
                    state: sum(r.state == state for r in ran)
                    for state in sorted({r.state for r in ran})
                },
                "captures": sorted({result.source for result in ran}),
                "devices": sorted({result.profile for result in ran}),
            }
        lines.append(f"{path.name}: {state}")
    if validations:
        objects.record(validations)
    return lines
