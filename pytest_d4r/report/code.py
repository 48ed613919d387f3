"""What a compile-only run found, for a terminal and for Markdown."""

from collections.abc import Sequence
from typing import Any

from pytest_d4r.judge.result import CodeResult, Result
from pytest_d4r.support.cxx import demangle
from pytest_d4r.support.text import counted

LABELS = {
    "instructions": "instructions",
    "vgprs": "VGPRs",
    "sgprs": "SGPRs",
    "spills": "spills",
    "scratch": "scratch",
    "shared": "shared",
}
KERNEL_COLUMNS = ("kernel", "on", *LABELS.values(), "compile s")
TOTAL_COLUMNS = ("in all", "baseline", "candidate", "change", "helped", "hurt")
_SURVEY_ROWS = 20


def changes(results: Sequence[Result]) -> list[tuple[Result, CodeResult]]:
    """The kernels whose machine code changed, the most hurt first."""

    def harm(pair: tuple[Result, CodeResult]) -> tuple[bool, int, float, str, str]:
        result, code = pair
        ratio = code.new["instructions"] / max(code.old["instructions"], 1)
        spilled = code.new["spills"] - code.old["spills"]
        return not result.has_failed, -spilled, -ratio, code.kernel, result.profile

    return sorted(((result, code) for result in results for code in result.code), key=harm)


def shown_target(result: Result) -> str:
    """With the mark of its switch set, which `result.target` lacks."""
    return result.profile.removeprefix("compile-")


def kernel_row(result: Result, code: CodeResult) -> tuple[str, ...]:
    cells = [_both(f"{code.old[name]:,}", f"{code.new[name]:,}") for name in LABELS]
    seconds = f"{result.baseline_compile_seconds:.2f} -> {result.compile_seconds:.2f}"
    return demangle(code.kernel), shown_target(result), *cells, seconds


def _both(old: str, new: str) -> str:
    return old if old == new else f"{old} -> {new}"


def total_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """Over the kernels that both sides compiled. `helped` and `hurt` count kernels."""
    compared = [result for result in results if result.baseline_totals.get("kernels")]
    changed = [code for result in compared for code in result.code]
    rows = []
    for name, label in LABELS.items():
        old = sum(result.baseline_totals[name] for result in compared)
        new = sum(result.totals[name] for result in compared)
        helped = sum(code.new[name] < code.old[name] for code in changed)
        hurt = sum(code.new[name] > code.old[name] for code in changed)
        rows.append((label, f"{old:,}", f"{new:,}", _percent(old, new), str(helped), str(hurt)))
    was = sum(result.baseline_compile_seconds or 0 for result in compared)
    now = sum(result.compile_seconds for result in compared)
    return [*rows, ("compile s", f"{was:.1f}", f"{now:.1f}", _percent(was, now), "", "")]


def _percent(old: float, new: float) -> str:
    if old == new:
        return ""
    return f"{100 * (new - old) / old:+.2f}%" if old else "from none"


def changed_line(results: Sequence[Result]) -> str:
    """Empty for a run with no baseline."""
    if all(result.baseline_compile_seconds is None for result in results):
        return ""
    changed = sum(len(result.code) for result in results)
    compared = sum(result.baseline_totals.get("kernels", 0) for result in results)
    return (
        f"machine code changed in {changed:,} of the {counted(compared, 'kernel')} that "
        "both sides compile"
    )


def survey_lines(found: dict[str, Any]) -> list[str]:
    """For `d4r inspect --zluda`."""
    blocked = found["blocked"]
    lines = [
        f"cannot compile {demangle(each['kernel'])}: {', '.join(each['by'])}" for each in blocked
    ]
    if blockers := found["blockers"]:
        lines.append("what blocks the most kernels:")
        for each in blockers[:_SURVEY_ROWS]:
            lines.append(f"{each['kernels']:6}  {each['what']}  (first at {each['first_at']})")
        if len(blockers) > _SURVEY_ROWS:
            lines.append(f"and {len(blockers) - _SURVEY_ROWS} more; --json has them all")
    lines += [f"note: {note}" for note in found["notes"]]
    compiled = found["kernels"] - len(blocked)
    lines.append(
        f"{found['compiler']} compiles {compiled} of {counted(found['kernels'], 'kernel')} "
        f"for {found['target']}. None was run, so nothing is known of their results."
    )
    return lines
