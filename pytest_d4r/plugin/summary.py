"""On the controller: gathers the results, has them concluded, and writes envelopes and reports."""

from dataclasses import replace
from typing import Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.judge.conclude import Conclusion, Ending, conclude, is_whole
from pytest_d4r.judge.result import Result, in_order
from pytest_d4r.plugin.host import Host
from pytest_d4r.plugin.lost import lost_result
from pytest_d4r.plugin.reports import ReportFiles
from pytest_d4r.plugin.startup import Startup
from pytest_d4r.report import text
from pytest_d4r.report.documents import Report, ShardFacts
from pytest_d4r.report.files import write_reports
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.support.outputs import is_plain_file
from pytest_d4r.support.text import printable


class Summary:
    def __init__(self, host: Host, startup: Startup, reports: ReportFiles) -> None:
        self._host = host
        self._startup = startup
        self._reports = reports
        self._results: list[Result] = []
        self._devices: dict[str, None] = {}
        self._gallery = Gallery()
        self._ending = Ending()
        self._run_identity = ""
        self._remarks = list(reports.remarks)
        self._conclusion = Conclusion(0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name in ("d4r", "d4r_calls"):
            # Taken off the report, which pytest keeps to the end of the run.
            payload = vars(report).pop(name, None)
            if payload is not None:
                self._ending = replace(self._ending, used_fixtures=True)
            if payload:  # it is empty for a test that used a fixture and had no launch
                self._take(payload)

    def _take(self, payload: dict[str, Any]) -> None:
        result = Result.from_plain(payload["result"])
        self._results.append(result)
        self._devices |= dict.fromkeys(payload["devices"])
        if "selected" in payload:
            self._ending = replace(self._ending, selected=payload["selected"])
            self._run_identity = payload["run"]
        if "trouble" in payload:
            self._add_troubles(payload["trouble"])
        if "pictures" in payload:
            self._gallery.add(result, payload["pictures"])
        if payload.get("envelope"):
            try:
                self._host.session.envelopes.write(*payload["envelope"])
            except D4rError as error:
                self._add_troubles(str(error))

    def _add_troubles(self, *troubles: str) -> None:
        self._ending = replace(self._ending, troubles=(*self._ending.troubles, *troubles))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if result := lost_result(self._host, crashitem, str(report.longrepr)):
            self._results = [each for each in self._results if each.test != crashitem]
            self._results.append(result)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if error := getattr(node, "workeroutput", {}).get("d4r_usage_error"):
            self._ending = replace(self._ending, usage_error=error)

    def pytest_keyboard_interrupt(self) -> None:
        """Also called for `pytest.exit`, whose status may be 0."""
        self._ending = replace(self._ending, is_complete=False)

    def pytest_internalerror(self) -> None:
        self._ending = replace(self._ending, is_complete=False)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        host = self._host
        if host.only_collects:
            return
        self._results = in_order(self._results)
        was_cut_short = bool(session.shouldfail or session.shouldstop)
        self._ending = replace(
            self._ending,
            status=int(session.exitstatus),
            is_complete=self._ending.is_complete and not was_cut_short,
            is_narrowed=bool(self._results and host.plan.narrowing),
            usage_error=self._ending.usage_error or host.usage_error,
        )
        self._record_validation()
        self._keep_up()
        self._write_reports()
        session.exitstatus = self._conclusion.status

    def pytest_unconfigure(self) -> None:
        """pytest finishes no session that failed to start."""
        if self._host.usage_error and not self._ending.usage_error:
            self._ending = replace(self._ending, usage_error=self._host.usage_error)
            self._write_reports()

    def _record_validation(self) -> None:
        settings = self._host.settings
        if not (settings.native or settings.texture) or not self._results:
            return
        from pytest_d4r.validation.objects import record_validation

        try:
            folder = self._host.session.native_folder()
            everything = self._host.plan.selection.everything
            self._remarks += record_validation(folder, self._results, everything)
        except D4rError as error:
            self._add_troubles(str(error))

    def _keep_up(self) -> None:
        host = self._host
        if not is_whole(host.request.asked, self._results, self._ending):
            return
        from pytest_d4r.run.upkeep import find_leftovers, missing_part, prune

        if part := missing_part(host.settings, host.request.asked.ini_sources):
            if host.settings.prune:
                self._add_troubles(f"--d4r-prune removed nothing, as this run left out {part}")
            return

        try:
            leftovers = find_leftovers(host.session, self._results)
            if host.settings.prune:
                self._remarks += prune(host.session, leftovers)
            else:
                self._remarks += leftovers.describe("which --d4r-prune would remove")
        except D4rError as error:
            self._add_troubles(str(error))

    def _shard_facts(self) -> ShardFacts | None:
        host = self._host
        # A run that was refused may have no plan, and making one would raise again.
        shard = host.plan.narrowing.shard if "plan" in vars(host) else None
        if not shard:
            return None
        # All the shards together are narrowed only by the other options.
        is_narrowed = bool(replace(host.plan.narrowing, shard=None))
        ending = replace(self._ending, is_narrowed=is_narrowed)
        return ShardFacts(self._run_identity, shard.number, shard.count, host.request.asked, ending)

    def _write_reports(self) -> None:
        paths = self._reports.paths
        root = self._host.settings.root
        if failed := write_reports(paths, self._conclude(), self._gallery, root):
            # The run has now failed, and the reports that were written must say so too.
            self._add_troubles(*failed.values())
            again = {
                n: path for n, path in paths.items() if n not in failed and is_plain_file(path)
            }
            write_reports(again, self._conclude(), self._gallery, root)

    def _conclude(self) -> Report:
        self._conclusion = conclude(self._host.request.asked, self._results, self._ending)
        return Report(
            results=self._results,
            devices=self._device_lines(),
            exit_status=self._conclusion.status,
            is_complete=self._ending.is_complete or bool(self._ending.usage_error),
            problems=self._conclusion.problems,
            shard=self._shard_facts(),
            is_compile_only=self._host.request.asked.compile_only,
            remarks=(*self._conclusion.remarks, *self._remarks),
        )

    def _device_lines(self) -> list[str]:
        return list(dict.fromkeys([*self._startup.header, *self._devices]))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        # pytest prints a usage error of this process itself.
        problems = [each for each in self._conclusion.problems if each != self._host.usage_error]
        lines = [*self._remarks, *self._conclusion.remarks]
        if self._results:
            unseen = [line for line in self._device_lines() if line not in self._startup.shown]
            lines = [*unseen, *text.summary(self._results), *lines]
        if lines or problems:
            terminalreporter.section("d4r")
        for line in lines:
            terminalreporter.line(printable(line))
        for warning in text.gate_warnings(self._results):
            terminalreporter.line(printable(warning), yellow=True, bold=True)
        for problem in problems:
            terminalreporter.line(printable(problem), red=True)
