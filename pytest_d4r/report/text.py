"""Failure messages, and the table at the end of a run."""

import re
from collections import Counter
from collections.abc import Sequence

from pytest_d4r.compare.direction import Direction
from pytest_d4r.compare.verdict import State
from pytest_d4r.report.result import OutputResult, Result

_TABLE_ROWS = 15
_NOTES_SHOWN = 8
COLUMNS = ("verdict", "launch", "differ", "max ULP", "PSNR")


def printable(text: str) -> str:
    """Names come from captures, and must not reach a terminal as escape codes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def verdict_words(result: Result) -> str:
    return f"{result.direction} ({result.state})" if result.direction else result.state


def output_summary(output: OutputResult) -> list[str]:
    lines = []
    if output.written is not None:
        matching = "" if output.differing or not output.written else ", and all of those match"
        lines.append(f"partly written: {output.written:,} of {output.total:,} elements{matching}")
    if output.differing:
        noun = "elements" if output.type else "bytes"
        scope = noun if output.key.startswith("surface") else f"changed {noun}"
        share = 100 * output.differing / output.measured
        lines.append(f"{output.differing:,} of {output.measured:,} {scope} differ ({share:.3g}%)")
    if output.differing and output.type:
        lines.append(
            f"max abs {output.max_abs:.6g}, max ULP {output.max_ulp:,}, PSNR {output.psnr:.1f} dB, "
            f"{output.nan:,} NaN, {output.inf:,} inf, {output.nonfinite:,} non-finite mismatches"
        )
    elif output.differing:
        lines.append("no abs, ULP or PSNR without an element type: give it one in d4r.toml")
    return [*lines, *output.places]


def failure_text(result: Result) -> str:
    first, *rest = result.reasons or ("",)
    lines = [f"{verdict_words(result)}: {first}", *(f"  {reason}" for reason in rest)]
    lines.append(
        f"launch {result.sequence} of {result.source}, {result.kernel}, on {result.profile}"
    )
    for output in result.outputs:
        lines += [output.title, *(f"  {line}" for line in output_summary(output))]
    lines += [f"note: {note}" for note in result.notes]
    return printable("\n".join([*lines, f"rerun: {result.rerun}"]))


def counts(results: Sequence[Result]) -> str:
    states = Counter(result.state for result in results)
    moves = Counter(result.direction for result in results)
    line = ", ".join(f"{states[state]} {state}" for state in State if states[state])
    against = ", ".join(f"{moves[move]} {move}" for move in Direction if moves[move])
    return line + (f"; against the baseline: {against}" if against else "")


def notable(results: Sequence[Result]) -> list[Result]:
    """Worst first, without those that need no look."""
    quiet = (State.IDENTICAL, State.ALLOWED, "")
    shown = [r for r in results if r.state not in quiet or r.direction not in ("", Direction.SAME)]
    return sorted(shown, key=lambda result: result.severity)


def row(result: Result, *, with_profile: bool) -> tuple[str, ...]:
    verdict = verdict_words(result) + (", known" if result.outcome == "xfailed" else "")
    name = f"{result.id} on {result.profile}" if with_profile else result.id
    typed = [output for output in result.outputs if output.type]
    return (
        verdict,
        name,
        f"{sum(output.differing for output in result.outputs):,}" if result.outputs else "",
        f"{max(output.max_ulp for output in typed):,}" if typed else "",
        f"{result.psnr:.1f}" if typed else "",
    )


def summary(results: Sequence[Result]) -> list[str]:
    shown, lines = notable(results), []
    several = len({result.profile for result in results}) > 1
    if shown:
        rows = [COLUMNS, *(row(result, with_profile=several) for result in shown[:_TABLE_ROWS])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for cells in rows:
            padded = (f"{c:{'<<>>>'[n]}{widths[n]}}" for n, c in enumerate(cells))
            lines.append("  ".join(padded).rstrip())
    if len(shown) > _TABLE_ROWS:
        lines.append(f"and {len(shown) - _TABLE_ROWS} more; --d4r-html=FILE shows them all")
    notes = Counter(note for result in results for note in result.notes)
    lines += [
        f"note ({n} of {len(results)}): {note}" for note, n in notes.most_common(_NOTES_SHOWN)
    ]
    if len(notes) > _NOTES_SHOWN:
        lines.append(f"and {len(notes) - _NOTES_SHOWN} more notes; --d4r-json=FILE has them all")
    return [printable(line) for line in (*lines, counts(results)) if line]
