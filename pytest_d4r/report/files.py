"""Writes the reports that the options ask for."""

import argparse
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from pytest_d4r.errors import D4rError
from pytest_d4r.report.documents import Report, to_json, to_markdown
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.report.junit import unfinished_junit
from pytest_d4r.report.page import to_html
from pytest_d4r.support import limits
from pytest_d4r.support.files import user_path, write_output
from pytest_d4r.support.outputs import Output, is_plain_file
from pytest_d4r.support.sharing import without_paths
from pytest_d4r.support.text import read_text


class ReportFormat(NamedTuple):
    render: Callable[[Report, Gallery], str]
    head: bytes  # a pattern for how its files start, in every release


# By option.
_FORMATS = {
    "json": ReportFormat(to_json, rb'\{\s*"version": \d+,\s*"pytest_d4r":'),
    "markdown": ReportFormat(lambda report, gallery: to_markdown(report), rb"### d4r "),
    "html": ReportFormat(to_html, rb"(?s)<!doctype html>.*<title>d4r report<"),
}
JUNIT = "junit"  # pytest writes this one, and we only blank it
_JUNIT_HEAD = rb"(\xef\xbb\xbf)?(<\?xml[^>]*>)?\s*<testsuite"
_UNFINISHED = Report(
    results=(),
    devices=(),
    exit_status=2,
    is_complete=False,
    problems=(
        "the run has not ended, or it was killed or refused before it could write this file",
    ),
)


def write_reports(
    paths: Mapping[str, Path], report: Report, gallery: Gallery, root: Path | None = None
) -> dict[str, str]:
    """`paths` is by option. Returns the same for why a report could not be written.

    People share reports, so each path in one is spelled from `root`, or from the working folder.
    """
    if paths:
        report = without_paths(report, root)
    troubles = {}
    for name, path in paths.items():
        try:
            write_output(path, _FORMATS[name].render(report, gallery))
        except D4rError as error:
            troubles[name] = str(error)
    return troubles


def report_outputs(paths: Mapping[str, Path], prefix: str = "--d4r-") -> list[Output]:
    """`paths` is by option, and may have `JUNIT` too."""
    return [
        Output("--junitxml", path, _JUNIT_HEAD, partial(_blank, name))
        if name == JUNIT
        else Output(f"{prefix}{name}", path, _FORMATS[name].head, partial(_blank, name))
        for name, path in paths.items()
    ]


def named_reports(parsed: argparse.Namespace) -> dict[str, Path]:
    """Those of a command line, read apart from its other options, which may be wrong."""
    named = {name: getattr(parsed, f"d4r_{name}", None) for name in _FORMATS}
    return {name: user_path(text, Path()) for name, text in named.items() if text}


def is_shard_report(path: Path) -> bool:
    """Whether `d4r merge` would take it as an input."""
    with suppress(D4rError, ValueError, RecursionError):
        if is_plain_file(path):
            document = json.loads(read_text(path, limits.ALLOCATION_BYTES))
            return isinstance(document, dict) and {"pytest_d4r", "shard"} <= document.keys()
    return False


@cache
def _blank(name: str) -> bytes:
    """The report of a run that has not ended."""
    if name == JUNIT:
        return unfinished_junit(_UNFINISHED.problems[0]).encode()
    return _FORMATS[name].render(_UNFINISHED, Gallery()).encode()
