"""The JSON and Markdown reports."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_d4r import __version__
from pytest_d4r.report import text
from pytest_d4r.report.result import Result

JSON_VERSION = 1
_MARKDOWN_ROWS = 100
_MARKDOWN_DETAILS = 20


@dataclass(frozen=True)
class Run:
    results: Sequence[Result]  # in capture order
    devices: Sequence[str]
    exit_status: int
    is_complete: bool
    problems: Sequence[str] = ()

    @property
    def headline(self) -> str:
        status = (
            "interrupted" if not self.is_complete else "failed" if self.exit_status else "passed"
        )
        return f"d4r {status}: {text.counts(self.results) or 'no verdicts'}"


def to_json(run: Run) -> str:
    document = {
        "version": JSON_VERSION,
        "pytest_d4r": __version__,
        "complete": run.is_complete,
        "exit_status": run.exit_status,
        "devices": run.devices,
        "problems": run.problems,
        "counts": Counter(result.state for result in run.results if result.state),
        "results": [result.to_plain() for result in run.results],
    }
    return json.dumps(_finite(document), indent=1, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes the string "inf" or "-inf"."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_markdown(run: Run) -> str:
    lines = [f"### {_escape(run.headline)}", ""]
    lines += [f"- {_escape(line)}" for line in (*run.problems, *run.devices)]
    shown = text.notable(run.results)
    several = len({result.profile for result in run.results}) > 1
    if shown:
        lines += ["", f"| {' | '.join(text.COLUMNS)} |", "|---|---|--:|--:|--:|"]
        for result in shown[:_MARKDOWN_ROWS]:
            lines.append(f"| {' | '.join(map(_escape, text.row(result, with_profile=several)))} |")
    if len(shown) > _MARKDOWN_ROWS:
        lines += ["", f"And {len(shown) - _MARKDOWN_ROWS} more."]
    for result in [result for result in shown if result.outcome == "failed"][:_MARKDOWN_DETAILS]:
        # An indented block, because a fence could be closed by text from a capture.
        block = [f"    {line}" for line in text.failure_text(result).splitlines()]
        lines += ["", f"**{_escape(result.id)}**", "", *block]
    return "\n".join(lines) + "\n"


def _escape(plain: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~@#!$])", r"\\\1", " ".join(text.printable(plain).split()))
