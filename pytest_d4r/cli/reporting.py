"""How a command that has a `Report` ends."""

from pathlib import Path

from pytest_d4r.cli import FAILED, WRONG_USE
from pytest_d4r.errors import UsageError
from pytest_d4r.judge import conclude
from pytest_d4r.report import text
from pytest_d4r.report.documents import Report
from pytest_d4r.report.files import write_reports
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.run.options import REPORTS, Options
from pytest_d4r.support.text import printable


def report_paths(settings: Options) -> dict[str, Path]:
    return {name: getattr(settings, name) for name in REPORTS if getattr(settings, name)}


def finish(
    report: Report, gallery: Gallery, paths: dict[str, Path], *, shows_failures: bool = False
) -> int:
    """Prints the report and writes its files. Returns the command's exit status."""
    lines = []
    if shows_failures:
        lines += [f"{text.failure_text(each)}\n" for each in report.results if each.has_failed]
    lines += [*report.devices, *text.summary(report.results), *report.remarks]
    lines += [*text.gate_warnings(report.results), *report.causes]
    print(printable(*lines), flush=True)
    if troubles := write_reports(paths, report, gallery):
        raise UsageError("\n".join(troubles.values()))
    return exit_status(report.exit_status)


def exit_status(of_pytest: int) -> int:
    """The command numbers its exit statuses as argparse does, and pytest has its own."""
    if of_pytest == conclude.WRONG_USE:
        return WRONG_USE
    return 0 if of_pytest == conclude.PASSED else FAILED
