"""The report files of a pytest run."""

import argparse
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin import options
from pytest_d4r.plugin.host import MODES_THAT_RUN_NOTHING, only_collects
from pytest_d4r.report.files import JUNIT, named_reports, report_outputs
from pytest_d4r.run.destinations import INPUT_OPTIONS, claim_outputs
from pytest_d4r.run.options import Options
from pytest_d4r.support.outputs import blank_old


@dataclass(frozen=True)
class ReportFiles:
    paths: dict[str, Path]  # by option
    remarks: tuple[str, ...] = ()

    @classmethod
    def claim(cls, config: pytest.Config) -> "ReportFiles":
        """Blanks the old reports first of all, so that no later error can leave one behind."""
        if only_collects(config) or config.getoption("help", False):
            return cls({})
        paths = options.report_paths(config)
        outputs = report_outputs(paths | junit_path(config.option))
        blank_old(outputs)
        if not outputs:
            return cls({})
        named = options.plain_settings(config, INPUT_OPTIONS, skip_empty=True)
        inputs = Options.from_plain(config.rootpath, named)
        return cls(paths, tuple(claim_outputs(outputs, inputs)))


def blank_named_reports(known: argparse.Namespace) -> None:
    """For a run that pytest or we may yet refuse before `claim`, as for a broken conftest.py."""
    if any(getattr(known, mode, False) for mode in ("help", *MODES_THAT_RUN_NOTHING)):
        return
    with suppress(D4rError):  # `claim` reports it
        blank_old(report_outputs(named_reports(known) | junit_path(known)))


def junit_path(known: argparse.Namespace) -> dict[str, Path]:
    """As pytest reads --junitxml."""
    text = getattr(known, "xmlpath", None)
    return {JUNIT: Path(os.path.expanduser(os.path.expandvars(text))).absolute()} if text else {}
