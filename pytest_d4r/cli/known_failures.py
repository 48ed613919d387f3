"""`d4r known-failures REPORT FILE`."""

import argparse

from pytest_d4r.cli.commands import path
from pytest_d4r.run.upkeep import update_known_failures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", type=path, help="a file from --d4r-json")
    parser.add_argument("file", type=path, help="the list for --d4r-known-failures")
    parser.add_argument(
        "--profile",
        default="",
        metavar="PATTERN",
        help="list new entries under this, as in 'zluda-*'",
    )


def run(parsed: argparse.Namespace) -> int:
    changes = update_known_failures(parsed.file, parsed.report, parsed.profile)
    counts = f"{changes.added} added, {changes.dropped} dropped, {changes.pinned} pinned anew"
    print(f"{parsed.file}: {counts}")
    return 0
