"""Launches as parameters, and the built-in test for the launches that no other test judges."""

from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.plugin.host import Host
from pytest_d4r.plugin.options import BASE_FIXTURES
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.text import printable

if TYPE_CHECKING:
    from pytest_d4r.run.cases import Case

_BUILT_IN_ID = "d4r"
_BUILT_IN_PATH = Path(__file__).with_name("builtin_suite.py")


def case_of(item: pytest.Item) -> "Case | None":
    case = getattr(getattr(item, "callspec", None), "params", {}).get("d4r_launch")
    return case if hasattr(case, "frame") else None


def is_built_in(item: pytest.Item) -> bool:
    return item.path == _BUILT_IN_PATH


def uses_fixtures(item: pytest.Item) -> bool:
    return not BASE_FIXTURES.isdisjoint(_fixtures(item))


def _fixtures(item: pytest.Item) -> list[str]:
    return getattr(item, "fixturenames", [])


class Collection:
    def __init__(self, host: Host) -> None:
        self._host = host

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and self._host.request.offers_built_in:
            module = pytest.Module.from_parent(collector, path=_BUILT_IN_PATH, nodeid=_BUILT_IN_ID)
            report.result.append(module)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        is_gate = self._host.request.asked.gate
        own = [item for item in items if not is_built_in(item)]
        held_back = []
        if is_gate and not _picks_by_name(self._host.config):
            # Out of the reach of `-m` and of other hooks, which would thin the gate out.
            held_back = list(filter(is_built_in, items))
            items[:] = own
        elif not is_gate and any(map(case_of, own)):
            items[:] = own
        yield
        if is_gate:
            # Only now is it known which of the user's tests will run.
            comparing = [item for item in items if "d4r_tolerance" in _fixtures(item)]
            judged = {case_of(item) for item in comparing if not is_built_in(item)}
            items += held_back
            items[:] = [i for i in items if not (is_built_in(i) and case_of(i) in judged)]
        if self._host.is_worker and self._host.request.is_standalone:
            # xdist hands out runs of neighbours, so this keeps a module on few workers.
            items.sort(key=_module_order)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._host.needed_cases = list(filter(None, map(case_of, session.items)))
        self._host.needs_build = any("d4r_zluda" in _fixtures(item) for item in session.items)
        if not any("d4r_kernel" in _fixtures(item) for item in session.items):
            with self._host.ending_the_run():
                self._host.request.refuse_idle_compiler(self._host.config)


def _picks_by_name(config: pytest.Config) -> bool:
    return any(config.getoption(name, None) for name in ("keyword", "deselect", "stepwise"))


def _module_order(item: Any) -> tuple[int, str, str]:
    case = case_of(item)
    if not case:
        return 0, "", ""
    # A recipe's launches keep their order, as each feeds the next.
    kernel = case.kernel if case.is_captured else ""
    return item.callspec.indices.get("d4r_device", 0), case.group, kernel


def parametrize(host: Host, metafunc: pytest.Metafunc) -> None:
    try:
        if "d4r_launch" in metafunc.fixturenames:
            cases = _marked_cases(host, metafunc)
            ids = [case.id for case in cases]
            metafunc.parametrize("d4r_launch", cases, indirect=True, ids=ids)
        if "d4r_device" in metafunc.fixturenames and len(sets := host.plan.switch_sets) > 1:
            ids = [each.name for each in sets]
            metafunc.parametrize("d4r_device", sets, indirect=True, ids=ids, scope="session")
    except D4rError as error:
        raise pytest.Collector.CollectError(printable(str(error))) from None


def _is_marked(case: "Case", pattern: str) -> bool:
    return fnmatchcase(case.kernel, pattern) or fnmatchcase(cxx_name(case.kernel).name, pattern)


def _marked_cases(host: Host, metafunc: pytest.Metafunc) -> "list[Case]":
    from pytest_d4r.support.text import listing

    cases = host.plan.cases
    everything = host.plan.selection.everything
    matching = everything
    for mark in metafunc.definition.iter_markers("d4r"):
        if mark.args or set(mark.kwargs) != {"kernel"}:
            raise UsageError('write the d4r mark as @pytest.mark.d4r(kernel="*pattern*")')
        matching = [case for case in matching if _is_marked(case, mark.kwargs["kernel"])]
    if not matching and not host.plan.narrowing:
        kernels = listing(dict.fromkeys(case.kernel for case in everything))
        raise UsageError(f"the d4r mark of {metafunc.definition.name} matches none of: {kernels}")
    marked = set(matching)
    return [case for case in cases if case in marked]
