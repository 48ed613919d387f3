"""Old reports go before anything can end a run."""

import os
from pathlib import Path
from unittest import mock

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.report import files
from pytest_d4r.support import outputs
from tests.helpers import d4r

OLD = "### d4r passed, last week"
OLD_REPORTS = {
    "markdown": OLD,
    "json": '{"version": 1, "pytest_d4r": "last week"}',
    "html": "<!doctype html><title>d4r report</title>last week",
    files.JUNIT: '<?xml version="1.0"?><testsuites name="last week"/>',
}


def test_each_old_report_is_written_over_once(monkeypatch):
    paths = {name: Path(f"old.{name}") for name in ("json", "markdown", "html", files.JUNIT)}
    for name, path in paths.items():
        path.write_text(OLD_REPORTS[name])
    write = mock.Mock(wraps=files.write_output)
    monkeypatch.setattr(outputs, "write_output", write)
    outputs.blank_old(files.report_outputs(paths))
    outputs.blank_old(files.report_outputs(paths))
    assert not any("last week" in path.read_text() for path in paths.values())
    del paths[files.JUNIT]
    assert outputs.claim(files.report_outputs(paths), []) == []
    assert write.call_count == 4


def test_a_report_that_cannot_be_blanked_keeps_no_other(monkeypatch):
    paths = {"json": Path("locked.json"), "markdown": Path("old.md")}
    for name, path in paths.items():
        path.write_text(OLD_REPORTS[name])
    # Root may write to any file, whatever its mode.
    monkeypatch.setattr(os, "access", lambda path, _: "locked" not in str(path))
    with pytest.raises(UsageError, match=r"locked\.json"):
        outputs.blank_old(files.report_outputs(paths))
    assert "last week" not in Path("old.md").read_text()


@pytest.mark.parametrize("command", [["merge", "input.json"], ["compare", "input.json", "other"]])
@pytest.mark.parametrize("refused", ["input.json", "mine.py"])
def test_a_refused_command_leaves_no_old_report_and_changes_no_other_file(command, refused):
    for name in ("input.json", "old.md"):
        Path(name).write_text(OLD)
    Path("mine.py").write_text("mine")
    d4r(*command, f"--json={refused}", "--markdown=old.md").expect(2, refused)
    assert "last week" not in Path("old.md").read_text()
    assert Path("input.json").read_text() == OLD
    assert Path("mine.py").read_text() == "mine"


@pytest.mark.parametrize(("floor", "phrase"), [("x", "psnr-floor"), ("30", "has no effect")])
def test_a_wrong_option_of_compare_leaves_no_old_report(floor, phrase):
    Path("old.md").write_text(OLD)
    d4r("compare", "a", "b", "--markdown=old.md", f"--psnr-floor={floor}").expect(2, phrase)
    assert "last week" not in Path("old.md").read_text()
