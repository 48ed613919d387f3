"""On the controller: gathers results, writes snapshots and reports, and sets the exit status."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin import options
from pytest_d4r.plugin.run import Run

if TYPE_CHECKING:
    from pytest_d4r.report.html import Gallery
    from pytest_d4r.report.result import Result


class Summary:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._results: list[Result] = []
        self._devices: dict[str, None] = {}

        self._overrides: dict[str, list[Result]] = {}
        self._lines: list[str] = []
        self._problems: list[str] = []
        self._usage_error = ""

    @cached_property
    def _gallery(self) -> "Gallery":
        from pytest_d4r.report.html import Gallery

        return Gallery()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (payload := vars(report).pop("d4r", None)):
            return
        from pytest_d4r.report.result import Result

        result = Result.from_plain(payload["result"])
        self._results.append(result)
        self._devices |= dict.fromkeys(payload["device"])
        if "pictures" in payload:
            self._gallery.add(result, payload["pictures"])
        if payload["is_overridden"]:
            self._overrides.setdefault(result.kernel, []).append(result)
        if "snapshot" in payload:
            try:
                self._run.rig.snapshots.write(*payload["snapshot"])
            except D4rError as error:
                self._problems.append(str(error))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._usage_error = getattr(node, "workeroutput", {}).get(
            "d4r_usage_error", self._usage_error
        )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        is_refused = session.exitstatus == pytest.ExitCode.USAGE_ERROR and not self._usage_error
        if (
            run.only_collects
            or is_refused
            or not (self._results or options.names_sources(run.config) or self._usage_error)
        ):
            return
        self._results.sort(key=lambda result: (result.source, result.sequence, result.test))
        if self._usage_error:
            self._problems.append(self._usage_error)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif not any(result.was_compared for result in self._results):
            self._problems.append(
                "launches were asked for and none was compared: nothing is proved"
            )
        for write in (self._record_validation, self._write_reports):
            if self._problems and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            try:
                write(session)
            except D4rError as error:
                self._problems.append(str(error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _record_validation(self, session: pytest.Session) -> None:
        settings = self._run.settings
        if (settings.native or settings.texture) and not self._usage_error:
            from pytest_d4r.replay.validation import record_validation

            folder = self._run.preparation.native_folder()
            self._lines += record_validation(folder, self._overrides, settings)

    def _write_reports(self, session: pytest.Session) -> None:
        from pytest_d4r.report import documents
        from pytest_d4r.support.files import write_atomic

        settings, status = self._run.settings, int(session.exitstatus)
        is_complete = status != pytest.ExitCode.INTERRUPTED and not session.shouldfail
        devices = [*dict.fromkeys([*self._run.header, *self._devices])]
        run = documents.Run(self._results, devices, status, is_complete, self._problems)
        if settings.json:
            write_atomic(settings.json, documents.to_json(run))
        if settings.markdown:
            write_atomic(settings.markdown, documents.to_markdown(run))
        if settings.html:
            from pytest_d4r.report.html import to_html

            write_atomic(settings.html, to_html(run, self._gallery))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (self._results or self._problems):
            return
        from pytest_d4r.report.text import summary

        terminalreporter.section("d4r")
        known = dict.fromkeys([*self._run.header, *self._devices])
        unseen = [line for line in known if line not in self._run.shown]
        for line in (*unseen, *summary(self._results), *self._lines):
            terminalreporter.line(line)
        for problem in self._problems:
            terminalreporter.line(problem, red=True)
