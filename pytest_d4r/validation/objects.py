"""Records in `build-info.json` which native objects a run has validated."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_d4r.build.texture.builder import PASSED, ObjectFolder
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import FAILING_STATES, Outcome, State
from pytest_d4r.run.cases import Case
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
