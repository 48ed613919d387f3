"""`d4r known-failures REPORT FILE`."""

import argparse

from pytest_d4r.cli.arguments import path
from pytest_d4r.report.known_failures import update_known_failures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", type=path, help="a file from --d4r-json")
    parser.add_argument("file", type=path, help="the list for --d4r-known-failures")


def run(parsed: argparse.Namespace) -> int:
    added, dropped = update_known_failures(parsed.file, parsed.report)
    print(f"{parsed.file}: {added} added, {dropped} dropped")
    return 0
