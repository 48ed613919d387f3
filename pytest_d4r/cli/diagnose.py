"""`d4r diagnose`."""

import argparse

from pytest_d4r.cli.commands import (
    BUILDS,
    DEVICE,
    FAILED,
    SELECTION,
    SUPPLIES,
    add_json_flag,
    add_settings,
    path,
    print_json,
    settings_of,
)
from pytest_d4r.diagnose.program import diagnose_program
from pytest_d4r.run.run import Run
from pytest_d4r.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=path,
        default="d4r-faults",
        metavar="DIR",
        help="gets a folder for each fault (default: d4r-faults)",
    )
    add_settings(parser, *SELECTION, *DEVICE, *SUPPLIES, *BUILDS)
    add_json_flag(parser)


def run(parsed: argparse.Namespace) -> int:
    with Run(settings_of(parsed)) as opened:
        answer = diagnose_program(opened, parsed.output)
    if parsed.json:
        print_json(answer.as_json())
    else:
        print(printable(*answer.lines()))
    return 0 if answer.is_clear else FAILED
