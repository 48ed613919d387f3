"""The hooks around each test that calls kernels. It gets one result, however many calls it made."""

import sys
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import Outcome
from pytest_d4r.kernels.call import save_launch
from pytest_d4r.kernels.kernel import KernelFactory
from pytest_d4r.kernels.running import CallFailed, CallRunner, Journal, JournalEntry, Journals
from pytest_d4r.plugin.carrying import failed_by_own_check, pytest_outcome
from pytest_d4r.plugin.host import Host
from pytest_d4r.report import text
from pytest_d4r.report.junit import properties
from pytest_d4r.run.device import Side
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import safe_name

_NAME = "d4r-calls"
_LONGEST_NAME = 150


def kernel_factory(host: Host, device: Side) -> KernelFactory:
    """The hooks wait until now, so that a run with no calls does not import them."""
    plugins = host.config.pluginmanager
    hooks = plugins.get_plugin(_NAME)
    if not isinstance(hooks, CallHooks):
        hooks = CallHooks(host)
        plugins.register(hooks, _NAME)
        assert host.item
        hooks.pytest_runtest_setup(host.item)  # which is already under way
    return KernelFactory(CallRunner(host.session, device, hooks.journals))


class CallHooks:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.journals = Journals()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        name = item.nodeid.partition("::")[2]
        if len(self._host.plan.switch_sets) > 1:  # one set, as the rerun command has, adds no id
            name = name.partition("[")[0]
        self.journals.current = Journal(_name_of(item), f"{item.path}::{name}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if "d4r_kernel" in getattr(item, "fixturenames", ()):
            _adapt_hypothesis(item)
        try:
            return (yield)
        except CallFailed:
            journal = self.journals.current
            worst = journal.worst
            if worst and worst.verdict and worst.verdict.outcome is Outcome.XFAIL:
                pytest.xfail(text.headline(journal.result(worst)))
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        journal = self.journals.current
        if journal.worst and not (call.when == "setup" and report.passed):
            self.journals.current = Journal(journal.name, journal.test)
            result = _completed(journal.result(journal.worst), call, report)
            item.user_properties += properties(result)
            report.d4r_calls = self._payload(result, journal.worst)  # type: ignore[attr-defined]
        return report

    def _payload(self, result: Result, entry: JournalEntry) -> dict[str, Any]:
        settings = self._host.settings
        examination = entry.examination
        payload: dict[str, Any] = {"devices": self._host.describe(examination.device)}
        if settings.html:
            from pytest_d4r.report.pictures import pictures

            if drawn := pictures(examination.replays, examination.device.run):
                payload["pictures"] = drawn
        if settings.work and (launch := entry.recording):
            folder = settings.work / safe_name(result.id, 240)
            try:
                save_launch(launch, folder, entry.provenance, replace=True)
            except D4rError as error:
                payload["trouble"] = str(error)
        return payload | {"result": result.to_plain()}


def _name_of(item: pytest.Item) -> str:
    """It names a folder and a known failure, so no two tests may share one."""
    file, _, test = item.nodeid.partition("::")
    dotted = f"{file.removesuffix('.py')}.{test}".replace("/", ".").replace("::", ".")
    name = safe_name(dotted, _LONGEST_NAME)
    if name == dotted.replace("[", "_").replace("]", "_"):
        return name
    return f"{name}.{digest(item.nodeid)[:8]}"


def _completed(result: Result, call: pytest.CallInfo[None], report: pytest.TestReport) -> Result:
    result = replace(result, outcome=pytest_outcome(report), test=report.nodeid)
    if not report.failed or result.verdict == Outcome.FAIL:
        return result
    return failed_by_own_check(result, call, report)


def _adapt_hypothesis(item: Any) -> None:
    """Changes two of Hypothesis's settings, unless the test has its own for them.

    It has no public way to change a test's settings. Its own pytest plugin does it like this.
    """
    hypothesis = sys.modules.get("hypothesis")
    function = getattr(item.obj, "__func__", item.obj)
    settings = getattr(function, "_hypothesis_internal_use_settings", None)
    if not (hypothesis and settings):
        return
    usual = hypothesis.settings()
    changes: dict[str, Any] = {}
    if settings.deadline == usual.deadline:  # the example that compiles is slow, and only once
        changes["deadline"] = None
    if settings.phases == usual.phases:  # it would blame a line of our comparison, and slowly
        changes["phases"] = [each for each in usual.phases if each is not hypothesis.Phase.explain]
    function._hypothesis_internal_use_settings = hypothesis.settings(settings, **changes)
