"""Writes the reports that the options ask for."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.report.documents import Report, to_json, to_markdown
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.report.html import to_html
from pytest_d4r.report.junit import unfinished_junit
from pytest_d4r.support.files import keep_copy, lies_in, reason, user_path, write_output
from pytest_d4r.support.programs import program_kind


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
_JUNIT_HEAD = re.compile(rb"<\?xml[^>]*>\s*<testsuite")
_SOURCE_SUFFIXES = frozenset(
    {".py", ".toml", ".ini", ".cfg", ".yml", ".yaml", ".ptx", ".cu", ".cuh", ".h", ".c", ".cpp"}
    | {".hip", ".bin", ".npy", ".dll", ".so", ".d4rpack"}
)
_UNFINISHED = Report(
    results=(),
    devices=(),
    exit_status=2,
    is_complete=False,
    problems=(
        "the run has not ended, or it was killed or refused before it could write this file",
    ),
)


def write_reports(paths: Mapping[str, Path], report: Report, gallery: Gallery) -> dict[str, str]:
    """`paths` is by option. Returns the same for why a report could not be written."""
    troubles = {}
    for name, path in paths.items():
        try:
            write_output(path, _FORMATS[name].render(report, gallery))
        except D4rError as error:
            troubles[name] = str(error)
    return troubles


def claim_other_files(paths: Mapping[str, Path]) -> list[str]:
    """Blanks the files that `blank_old_reports` has left. Call that first, and then check `paths`.

    One that holds anything is copied first, and gets a remark.
    """
    others = {
        name: path for name, path in paths.items() if is_plain_file(path) and not _is_report(path)
    }
    foreign = {name: path for name, path in others.items() if _head(path).strip()}
    for name, path in foreign.items():
        if path.suffix.lower() in _SOURCE_SUFFIXES or program_kind(path):
            raise UsageError(f"the {name} report would replace {path}. Name another file.")
    remarks = [
        f"{path} was no report of ours. What it held is now in {keep_copy(path)}"
        for path in foreign.values()
    ]
    for name, path in others.items():
        write_output(path, _blank(name))
    return remarks


def named_reports(parsed: argparse.Namespace) -> dict[str, Path]:
    """Those of a command line, read apart from its other options, which may be wrong."""
    named = {name: getattr(parsed, f"d4r_{name}", None) for name in _FORMATS}
    return {name: user_path(text, Path()) for name, text in named.items() if text}


def blank_old_reports(paths: Mapping[str, Path], inputs: Sequence[Path] = ()) -> None:
    """Whatever ends this run, no earlier run's report is left to be read as its own.

    It takes only what surely is a report, so it is safe before any option has been checked.
    `paths` may have `JUNIT` too. One that lies in `inputs` stays as it is.
    """
    troubles = []
    for name, path in paths.items():
        if any(lies_in(path, each) for each in inputs):
            continue
        try:
            if is_plain_file(path) and _is_old(name, path):
                write_output(path, _blank(name))
        except D4rError as error:  # the others must not stay for this one's sake
            troubles.append(error)
    if troubles:
        raise troubles[0]


def _is_old(name: str, path: Path) -> bool:
    is_report = bool(_JUNIT_HEAD.match(_head(path))) if name == JUNIT else _is_report(path)
    if not is_report:
        return False
    blank = _blank(name)
    return _head(path, len(blank) + 1) != blank


@cache
def _blank(name: str) -> bytes:
    """The report of a run that has not ended."""
    if name == JUNIT:
        return unfinished_junit(_UNFINISHED.problems[0]).encode()
    return _FORMATS[name].render(_UNFINISHED, Gallery()).encode()


def _is_report(path: Path) -> bool:
    head = _head(path)
    return any(re.match(each.head, head) for each in _FORMATS.values())


def _head(path: Path, size: int = 1024) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        raise UsageError(f"cannot read {path}, so it is not replaced: {reason(error)}") from None


def is_plain_file(path: Path) -> bool:
    """A stream such as /dev/stdout keeps all that it is sent, even when it leads to a file."""
    return (
        path.is_file()
        and not path.is_relative_to("/dev")
        and not path.is_relative_to("/proc/self/fd")
    )
