"""How pytest is told of a verdict."""

from dataclasses import replace

import pytest

from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import Outcome
from pytest_d4r.report import text


def exception_for(result: Result) -> BaseException:
    """What ends a test whose verdict is not a pass."""
    if result.verdict == Outcome.SKIP:
        return pytest.skip.Exception(text.headline(result), _use_item_location=True)
    if result.verdict == Outcome.XFAIL:
        return pytest.xfail.Exception(text.headline(result))
    return pytest.fail.Exception(text.failure_text(result), pytrace=False)


def pytest_outcome(report: pytest.TestReport) -> str:
    is_xfail = report.skipped and hasattr(report, "wasxfail")
    return Outcome.XFAIL.value if is_xfail else report.outcome


def failed_by_own_check(
    result: Result, call: pytest.CallInfo[None], report: pytest.TestReport
) -> Result:
    """For a test that failed apart from its verdict: by an assert, a time-out or a strict xfail."""
    cause = call.excinfo.exconly() if call.excinfo else report.longreprtext
    reasons = (f"the test failed: {cause}", *result.reasons)
    return replace(result, tag="the test's own check", reasons=reasons)


def show_once(item: pytest.Item, report: pytest.TestReport, result: Result) -> None:
    """Makes the whole verdict the report's text, in place of an assert's, which is cut short."""
    with pytest.raises(pytest.fail.Exception) as raised:
        raise exception_for(result) from None
    report.longrepr = item.repr_failure(raised)
    del raised  # or it and this frame would keep each other, and the outputs, from being freed
    # In CI, pytest's short summary repeats this message in full.
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = text.headline(result)
