"""Checks of a texture build: of its rewrite on any device, and of its objects by replay."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_d4r.build.texture.builder import PASSED, ObjectFolder, TextureBuild, rewrite_all
from pytest_d4r.build.texture.recipe import TextureRecipe, link
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.outputs import output_results
from pytest_d4r.judge.result import FAILING_STATES, Outcome, Result, State
from pytest_d4r.report.text import output_summary
from pytest_d4r.run.cases import Case
from pytest_d4r.run.examine import examine
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from pytest_d4r.sources.capture.recording import with_expected
from pytest_d4r.support.processes import Streams, run_tool
from pytest_d4r.support.text import counted


def record_validation(folder: Path, results: Sequence[Result], cases: Sequence[Case]) -> list[str]:
    """`cases` are all the launches of the sources, run or not. Returns a line for each object."""
    objects = ObjectFolder(folder)
    validations = {}
    lines = []
    for path in objects.objects:
        ran = [
            each for each in results if each.is_native and each.state and each.kernel == path.stem
        ]
        wanted = {case.id for case in cases if case.kernel == path.stem}
        proving = [each for each in ran if each.state != State.EMPTY]
        failed = [r for r in proving if r.state in FAILING_STATES or r.outcome != Outcome.PASS]
        if failed:
            words = f"failed in {len(failed)} of {counted(len(proving), 'replay')}"
            validations[path.name] = _record("failed", ran)
        elif not proving:
            words = "unvalidated by this run: no launch of its kernel was compared"
        elif left := wanted - {each.id for each in ran}:
            words = (
                f"unvalidated by this run: {len(left)} of its {counted(len(wanted), 'launch')} did "
                "not run"
            )
        else:
            words = f"validated by {counted(len(wanted), 'launch')}"
            validations[path.name] = _record(PASSED, ran)
        lines.append(f"{path.name}: {words}")
    if validations:
        objects.record(validations)
    return lines


def _record(verdict: str, results: Sequence[Result]) -> dict[str, Any]:
    return {
        "verdict": verdict,
        "states": dict(sorted(Counter(each.state for each in results).items())),
        "captures": sorted({each.source for each in results}),
        "devices": sorted({each.profile for each in results}),
    }


def validate_in_pytest(built: TextureBuild, options: Options) -> int:
    """Returns pytest's exit status."""
    words = [f"--d4r-capture={capture}" for capture in options.capture]
    words += [f"--d4r-switches={switches}" for switches in options.switches]
    if options.zluda:
        words.append(f"--d4r-zluda={options.zluda}")
    # Only ZLUDA takes a native object, so `auto` must not choose another device.
    words.append(f"--d4r-device={options.device.replace('auto', 'zluda')}")
    words.append(f"--d4r-native={built.folder}")
    words += options.arguments()
    words += ["-k", " or ".join(built.kernels)]
    status = run_tool([sys.executable, "-m", "pytest", *words], streams=Streams.SHOWN).status
    assert status is not None  # it has no time limit
    return status


def check_rewrites(recipe: TextureRecipe, run: Run) -> Iterator[tuple[bool, str]]:
    """Yields whether all is well, and a line."""
    device = run.candidate()
    for kernel, (entry, rewritten) in rewrite_all(recipe).items():
        for line in rewritten.describe():
            yield True, f"{kernel}: {line}"
        linked = link(rewritten.edited, entry.ptx_helpers)
        is_checked = False
        for case in (case for case in run.cases if case.kernel == kernel):
            launch = replace(case.launch(device), module=rewritten.original)
            launch = with_expected(launch, device.run(launch))
            evidence = examine(
                case, device, None, run.options, launch=replace(launch, module=linked)
            )
            verdict = outcome(evidence)
            is_checked |= verdict.outcome is not Outcome.SKIP
            # A rewrite must keep every bit, whatever tolerance the capture declares.
            is_exact = verdict.state in (State.IDENTICAL, State.EMPTY)
            lines = [f"{case.id}: {verdict.state if is_exact else 'differs'} on {device.name}"]
            if replay := evidence.candidate.replay:
                for output in output_results(replay.comparison):
                    lines += [f"  {output.title}: {line}" for line in output_summary(output)]
            else:
                lines += verdict.reasons
            yield is_exact, "\n".join(lines)
        if not is_checked:
            line = (
                f"{kernel}: no launch that writes anything was found, so its rewrite is unchecked"
            )
            yield False, line
