"""From the evidence on one module to the plain `Result` that reports are made of."""

import difflib
from dataclasses import replace
from itertools import islice, takewhile

from pytest_d4r.judge.code import FIGURES, Kernels, changed_kernels
from pytest_d4r.judge.outcome import Verdict
from pytest_d4r.judge.result import CodeResult, Result
from pytest_d4r.run.bench import Bench, Examined
from pytest_d4r.run.rerun import portable_command, source_option
from pytest_d4r.run.results import with_verdict
from pytest_d4r.run.units import Unit

_CONTEXT_LINES = 3
_LINES_COMPARED = 3000  # difflib's time grows with the square of this
_DIFF_LINES = 400


def unjudged_result(bench: Bench, unit: Unit, target: str) -> Result:
    return Result(
        id=unit.id,
        source=str(unit.source),
        kernel=unit.kernel,
        sequence=0,
        profile=bench.profile(target),
        rerun=rerun_command(bench, unit, target),
        target=target,
    )


def result_of(
    bench: Bench, unit: Unit, target: str, examined: Examined, verdict: Verdict
) -> Result:
    evidence = examined.evidence
    result = replace(
        unjudged_result(bench, unit, target),
        notes=examined.notes,
        compile_seconds=examined.seconds,
        baseline_compile_seconds=examined.baseline_seconds,
    )
    result = with_verdict(result, evidence, verdict)
    new = evidence.code or {}
    if not evidence.baseline:
        return replace(result, totals=_totals(new, list(new)))
    old = evidence.baseline.code
    shared = [name for name in new if name in old]
    settings = bench.plan.settings
    wants_diff = bool(settings.html or settings.json)
    code = [
        CodeResult(
            kernel=name,
            old=old[name].figures,
            new=new[name].figures,
            diff=_diff(old[name].assembly, new[name].assembly) if wants_diff else "",
        )
        for name in changed_kernels(old, new)
    ]
    return replace(
        result, code=tuple(code), totals=_totals(new, shared), baseline_totals=_totals(old, shared)
    )


def rerun_command(bench: Bench, unit: Unit, target: str) -> str:
    settings = replace(bench.plan.settings, compile_only="", dll=())
    if unit.option in ("dll", "modules"):
        settings = replace(settings, modules=())
    if not unit.original:
        settings = replace(settings, ptx=None)
    if unit.option != "recipe":
        settings = replace(settings, compiler="", arch="", ptx_version="")
    if bench.baseline:
        settings = replace(settings, against=str(bench.baseline.compiler.path))
    words = [
        "pytest",
        f"--d4r-compile-only={target}",
        source_option(unit.option, unit.source, settings),
        f"--d4r-kernel={unit.kernel}",
        f"--d4r-zluda={bench.candidate.compiler.path}",
        f"--d4r-switches={bench.switches}",
    ]
    return portable_command(words + settings.arguments(), settings.root)


def _totals(kernels: Kernels, names: list[str]) -> dict[str, int]:
    totals = {figure: sum(kernels[name].figures[figure] for name in names) for figure in FIGURES}
    return {"kernels": len(names), **totals}


def _diff(old: str, new: str) -> str:
    """A unified diff, from the first change on and cut to a length that a person reads."""
    was = old.splitlines()
    now = new.splitlines()
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, was, now)))
    start = max(same - _CONTEXT_LINES, 0)
    stop = start + _LINES_COMPARED
    lines = difflib.unified_diff(
        was[start:stop],
        now[start:stop],
        fromfile=f"baseline, from line {start + 1}",
        tofile=f"candidate, from line {start + 1}",
        lineterm="",
    )
    shown = list(islice(lines, _DIFF_LINES + 1))
    if len(shown) > _DIFF_LINES or was[stop:] != now[stop:]:
        shown[_DIFF_LINES:] = ["… and more, which is not shown"]
    return "\n".join(shown)
