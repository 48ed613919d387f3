"""The items of a compile-only run: one for each module, target and switch set.

They use no fixtures, whose set-up would cost a good part of a small module's compile.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import Outcome
from pytest_d4r.plugin.carrying import exception_for, pytest_outcome, show_once
from pytest_d4r.plugin.host import Host
from pytest_d4r.report.junit import properties
from pytest_d4r.run.bench import Bench
from pytest_d4r.run.compile_results import result_of, unjudged_result
from pytest_d4r.run.run_identity import run_identity
from pytest_d4r.run.units import Unit, find_units
from pytest_d4r.support.text import printable
from pytest_d4r.zluda.switches import Switches


class CompileRun:
    """Takes the place of `Collection` and `ItemHooks`."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._benches: dict[Switches, Bench] = {}

    @cached_property
    def _found(self) -> tuple[list[Unit], list[str]]:
        """The modules, and remarks on them."""
        return find_units(self.host.plan)

    @cached_property
    def jobs(self) -> dict[str, tuple[Unit, str, Switches]]:
        """By the name of each item."""
        plan = self.host.plan
        units, _ = self._found
        jobs = {}
        for switches in plan.switch_sets:
            suffix = f"-{switches.name}" if len(plan.switch_sets) > 1 else ""
            for target in plan.targets:
                for unit in units:
                    jobs[f"compile[{unit.id}-{target}{suffix}]"] = unit, target, switches
        return jobs

    def bench(self, switches: Switches) -> Bench:
        if switches not in self._benches:
            with self.host.ending_the_run():
                known = self.host.session.known_failures
                self._benches[switches] = Bench.of(self.host.plan, switches, known)
        return self._benches[switches]

    def header(self) -> list[str]:
        """Finds wrong use before any item runs."""
        with self.host.ending_the_run():
            _, remarks = self._found
            lines = list(remarks)
            if not self.host.only_collects:
                for switches in self.host.plan.switch_sets:
                    lines += self.bench(switches).describe()
        return lines

    @cached_property
    def _run_identity(self) -> str:
        plan = self.host.plan
        if not plan.narrowing.shard:
            return ""
        whole = replace(plan, narrowing=replace(plan.narrowing, shard=None))
        modules = [f"{unit.id} {unit.module.digest}" for unit in find_units(whole)[0]]
        bench = self.bench(plan.switch_sets[0])
        builds = [tools.compiler.digest for tools in (bench.candidate, bench.baseline) if tools]
        return run_identity(plan, modules, [*builds, self.host.picking])

    def unjudged(self, test: str) -> Result | None:
        if job := self.jobs.get(test.partition("::")[2]):
            unit, target, switches = job
            return unjudged_result(self.bench(switches), unit, target)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            modules = _Modules.from_parent(collector, path=Path(__file__), nodeid="d4r")
            modules.run = self
            report.result.append(modules)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, _Compile) and call.when == "call":
            result = item.result or self.unjudged(item.nodeid)
            assert result
            result = replace(result, outcome=pytest_outcome(report), test=report.nodeid)
            if report.failed and result.verdict == Outcome.FAIL:
                show_once(item, report, result)
            elif report.failed:  # as by pytest-timeout
                result = replace(result, reasons=(f"the test failed: {report.longreprtext}",))
            item.user_properties += properties(result)
            report.d4r = {  # type: ignore[attr-defined]
                "result": result.to_plain(),
                "devices": item.bench.describe(),
                "run": self._run_identity,
                "selected": len(self.jobs),
            }
            item.result = None
        return report


class _Modules(pytest.File):
    run: CompileRun

    def collect(self) -> Iterator[pytest.Item]:
        try:
            names = list(self.run.jobs)
        except D4rError as error:
            raise self.CollectError(printable(str(error))) from None
        for name in names:
            yield _Compile.from_parent(self, name=name, run=self.run)


class _Compile(pytest.Item):
    def __init__(self, *, run: CompileRun, **details: Any) -> None:
        super().__init__(**details)
        self._run = run
        self._unit, self._target, self._switches = run.jobs[self.name]
        self.result: Result | None = None

    def runtest(self) -> None:
        self.bench = self._run.bench(self._switches)
        with self._run.host.ending_the_run(exits=True):
            examined = self.bench.examine(self._unit, self._target)
        verdict = outcome(examined.evidence)
        self.result = result_of(self.bench, self._unit, self._target, examined, verdict)
        if self.result.verdict != Outcome.PASS:
            raise exception_for(self.result)

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        """pytest would read and lay out the source of every frame, only to hide it."""
        if isinstance(excinfo.value, pytest.fail.Exception):
            return excinfo.getrepr(style="value", chain=False)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
