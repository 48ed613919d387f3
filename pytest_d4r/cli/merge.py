"""`d4r merge REPORT…`."""

import argparse

from pytest_d4r.cli.arguments import add_settings, path, settings_of
from pytest_d4r.cli.reporting import finish, report_paths
from pytest_d4r.report.files import blank_old_reports, claim_other_files, named_reports
from pytest_d4r.report.merging import merge
from pytest_d4r.run.destinations import check_destinations
from pytest_d4r.run.options import REPORTS
from pytest_d4r.support.files import refuse_inside
from pytest_d4r.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports", metavar="REPORT", type=path, nargs="+", help="each shard's file from --d4r-json"
    )
    add_settings(parser, *REPORTS)


def run(parsed: argparse.Namespace) -> int:
    blank_old_reports(named_reports(parsed), parsed.reports)
    settings = settings_of(parsed)
    paths = report_paths(settings)
    for name, output in paths.items():
        refuse_inside(output, parsed.reports, f"--{name}")
    check_destinations({f"--{name}": output for name, output in paths.items()}, settings)
    for remark in claim_other_files(paths):
        print(printable(remark))
    report, gallery = merge(parsed.reports)
    return finish(report, gallery, paths)
