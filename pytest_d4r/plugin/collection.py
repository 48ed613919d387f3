"""Launches as parameters, the built-in items, and which launches the run is asked about.

A built-in item stands for each selected launch that no test of the user's checks. Launches that
are picked out by name are not asked about. Any other that does not run fails the run.
"""

from collections.abc import Generator, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.judge.result import launch_key
from pytest_d4r.plugin import built_in
from pytest_d4r.plugin.host import BUILT_IN_FILE, Host
from pytest_d4r.plugin.launch_test import LAUNCH_TEST
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.text import listing, printable

if TYPE_CHECKING:
    from pytest_d4r.run.cases import Case
    from pytest_d4r.run.run import Setup

_MAY_NOT_RUN = {"skip", "skipif", "xfail"}


class Job(NamedTuple):
    case: "Case"
    setup: "Setup"

    @property
    def key(self) -> str:
        return launch_key(self.case.id, self.setup.name)


class _BuiltIn(pytest.Module):
    host: Host

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        if not self.host.options.compile_only:
            self.obj = built_in
            return super().collect()
        try:
            jobs = selected_jobs(self.host)
        except D4rError as error:
            raise self.CollectError(printable(str(error))) from None
        return [CompileItem.from_parent(self, name=f"compile[{job.key}]", job=job) for job in jobs]


class CompileItem(pytest.Item):
    """It uses no fixtures, whose set-up would cost a good part of a small module's compile."""

    def __init__(self, *, job: Job, **details: Any) -> None:
        super().__init__(**details)
        self.job = job

    def runtest(self) -> None:
        test = self.stash[LAUNCH_TEST]
        if not test.judge():
            test.stop()

    def repr_failure(self, excinfo: Any, style: Any = None) -> Any:
        """pytest would read and lay out the source of every frame, only to hide it."""
        if isinstance(excinfo.value, pytest.fail.Exception):
            return excinfo.getrepr(style="value", chain=False)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def selected_jobs(host: Host) -> list[Job]:
    return [Job(case, setup) for setup in host.run.setups for case in host.run.cases]


def job_of(host: Host, item: pytest.Item) -> Job | None:
    if isinstance(item, CompileItem):
        return item.job
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    case = parameters.get("d4r_launch")
    if not hasattr(case, "needs_baseline"):  # the user's own fixture may have that name
        return None
    assert case
    return Job(case, parameters.get("d4r_device", host.run.setups[0]))


def is_built_in(item: pytest.Item) -> bool:
    return isinstance(item.parent, _BuiltIn)


def fixtures_of(item: pytest.Item) -> list[str]:
    return getattr(item, "fixturenames", [])


def may_not_run(item: pytest.Item) -> bool:
    return any(mark.name in _MAY_NOT_RUN for mark in item.iter_markers())


class Collection:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._is_offered = False
        self.needed_cases: list[Case] = []
        self.wanted: list[str] = []  # the keys of the launches that the run is asked about

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and self._host.request.offers_built_in:
            path = collector.config.rootpath / BUILT_IN_FILE
            module = _BuiltIn.from_parent(collector, path=path)
            module.host = self._host
            # First, or --lf would pass over it for being no file, once another test has failed.
            report.result.insert(0, module)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        host = self._host
        own = [item for item in items if not is_built_in(item)]
        ours = self._picked(list(filter(is_built_in, items)))
        self._is_offered = bool(ours)
        is_gate = host.request.asked.gate
        held_back = []
        if is_gate and not self._is_picking and not host.config.getoption("lf", False):
            held_back, ours = ours, []  # out of the reach of `-m` and of other hooks
        items[:] = own + (ours if is_gate else self._unchecked(ours, own))
        yield
        if is_gate:  # only now is it known which of the user's tests will run
            own = [item for item in items if not is_built_in(item)]
            items[:] = own + self._unchecked([*filter(is_built_in, items), *held_back], own)
        if host.is_worker and not host.request.test_paths and not host.options.compile_only:
            # xdist hands out runs of neighbours, so this keeps a module on few workers.
            items.sort(key=self._module_order)

    def _picked(self, ours: list[pytest.Item]) -> list[pytest.Item]:
        picked = set(self._host.request.picked)
        if not picked or "" in picked or not ours:
            return ours
        names = {name for item in ours for name in (item.name, item.name.partition("[")[0])}
        if unknown := sorted(picked - names):
            with self._host.ending_the_run():
                raise UsageError(f"not found: {BUILT_IN_FILE}::{unknown[0]}. Is its launch gone?")
        return [item for item in ours if picked & {item.name, item.name.partition("[")[0]}]

    def _unchecked(self, ours: list[pytest.Item], own: list[pytest.Item]) -> list[pytest.Item]:
        if self._host.request.picked or not own:
            return ours
        checking = [item for item in own if self._checks(item) and not may_not_run(item)]
        checked = {job_of(self._host, item) for item in checking}
        return [item for item in ours if job_of(self._host, item) not in checked]

    def _checks(self, item: pytest.Item) -> bool:
        needed = "d4r_tolerance" if self._host.request.asked.verdicts else "d4r_replay"
        return is_built_in(item) or needed in fixtures_of(item)

    @property
    def _is_picking(self) -> bool:
        """A gate's last failures may be those of other sides, and a mark names no launch."""
        names = ["keyword", "deselect"]
        if not self._host.request.asked.gate:
            names += ["markexpr", "lf", "stepwise"]
        options = self._host.config.option
        return any(self._host.request.picked) or any(getattr(options, n, None) for n in names)

    def _module_order(self, item: pytest.Item) -> tuple[str, str, str]:
        job = job_of(self._host, item)
        assert job
        # A recipe's launches keep their order, as each feeds the next.
        return job.setup.name, job.case.group, job.case.kernel * (job.case.option == "capture")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        host = self._host
        jobs = {item: job for item in session.items if (job := job_of(host, item))}
        self.needed_cases = list(dict.fromkeys(job.case for job in jobs.values()))
        host.note_tests(needs_zluda=any("d4r_zluda" in fixtures_of(each) for each in session.items))
        if self._is_offered:
            picked = (job for item, job in jobs.items() if self._checks(item))
            wanted = picked if self._is_picking else selected_jobs(host)
            self.wanted = list(dict.fromkeys(job.key for job in wanted))


def parametrize(host: Host, metafunc: pytest.Metafunc) -> None:
    try:
        if "d4r_launch" in metafunc.fixturenames:
            cases = _marked_cases(host, metafunc)
            ids = [case.id for case in cases]
            metafunc.parametrize("d4r_launch", cases, indirect=True, ids=ids)
        if "d4r_device" in metafunc.fixturenames and len(setups := host.run.setups) > 1:
            ids = [each.name for each in setups]
            metafunc.parametrize("d4r_device", setups, indirect=True, ids=ids, scope="session")
    except D4rError as error:
        raise pytest.Collector.CollectError(printable(str(error))) from None


def _marked_cases(host: Host, metafunc: pytest.Metafunc) -> "list[Case]":
    everything = host.run.selection.everything
    matching = everything
    for mark in metafunc.definition.iter_markers("d4r"):
        if mark.args or set(mark.kwargs) != {"kernel"}:
            raise UsageError('write the d4r mark as @pytest.mark.d4r(kernel="*pattern*")')
        matching = [case for case in matching if _is_marked(case, mark.kwargs["kernel"])]
    if not matching and not host.options.is_narrowed:
        kernels = listing(dict.fromkeys(case.kernel for case in everything))
        raise UsageError(f"the d4r mark of {metafunc.definition.name} matches none of: {kernels}")
    marked = set(matching)
    return [case for case in host.run.cases if case in marked]


def _is_marked(case: "Case", pattern: str) -> bool:
    return fnmatchcase(case.kernel, pattern) or fnmatchcase(cxx_name(case.kernel).name, pattern)
