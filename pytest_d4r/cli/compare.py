"""`d4r compare A B`."""

import argparse
from contextlib import closing
from dataclasses import replace

from pytest_d4r.cli.arguments import add_settings, path, settings_of, typed_settings
from pytest_d4r.cli.reporting import finish, report_paths
from pytest_d4r.errors import UsageError
from pytest_d4r.judge.rules import Bless
from pytest_d4r.report.files import blank_old_reports, claim_other_files, named_reports
from pytest_d4r.run.comparing import USUAL_PROFILE, Comparer, Question
from pytest_d4r.run.destinations import check_destinations
from pytest_d4r.run.options import REPORTS
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.session import Session
from pytest_d4r.support.files import refuse_inside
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
    blank_old_reports(named_reports(parsed), inputs)
    settings = settings_of(parsed)
    if "psnr_floor" in typed_settings(parsed) and not parsed.snapshot_update:
        raise UsageError("--psnr-floor has no effect without --snapshot-update")
    reports = report_paths(settings)
    outputs = {f"--{name}": each for name, each in reports.items()}
    if parsed.snapshot_update:
        outputs["--snapshots"] = settings.snapshot_folder
    for option, output in outputs.items():
        refuse_inside(output, inputs, option)
    check_destinations(outputs, replace(settings, capture=inputs))
    for remark in claim_other_files(reports):
        print(printable(remark))
    plan = Plan.of(settings, Bless.ALWAYS if parsed.snapshot_update else Bless.NEVER)
    with closing(Session(plan)) as session:
        comparer = Comparer(session, Question(parsed.first, parsed.second, parsed.profile))
        report = comparer.report()
    return finish(report, comparer.gallery, reports, shows_failures=True)
