"""`d4r compare A B`."""

import argparse
from dataclasses import replace

from pytest_d4r.cli.commands import (
    add_settings,
    finish,
    path,
    report_paths,
    settings_of,
)
from pytest_d4r.judge.rules import Bless
from pytest_d4r.report.files import named_reports, report_outputs
from pytest_d4r.run.compare import USUAL_PROFILE, compare_folders
from pytest_d4r.run.destinations import claim_outputs
from pytest_d4r.run.options import REPORTS
from pytest_d4r.run.run import Run
from pytest_d4r.support.outputs import Output, blank_old
from pytest_d4r.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", type=path, help="the expected outputs")
    parser.add_argument("second", metavar="B", type=path, help="the outputs to judge")
    parser.add_argument("--snapshot-update", action="store_true", help="bless the differences")
    parser.add_argument(
        "--profile", default=USUAL_PROFILE, help="whose envelopes and known failures apply"
    )
    add_settings(parser, "kernel", "frame", "facts", "ignore", "known_failures", *REPORTS)
    add_settings(parser, "snapshots", "strict", "psnr_floor", "force_update")


def run(parsed: argparse.Namespace) -> int:
    inputs = (parsed.first, parsed.second)
    outputs = report_outputs(named_reports(parsed), "--")
    blank_old(outputs, inputs)
    settings = replace(
        settings_of(parsed), bless=Bless.ALWAYS if parsed.snapshot_update else Bless.NEVER
    )
    reports = report_paths(settings)
    if parsed.snapshot_update:
        outputs.append(Output("--snapshots", settings.snapshot_folder))
    for remark in claim_outputs(outputs, replace(settings, capture=inputs), *inputs):
        print(printable(remark))
    report, gallery = compare_folders(Run(settings), parsed.first, parsed.second, parsed.profile)
    return finish(report, gallery, reports, shows_failures=True)
