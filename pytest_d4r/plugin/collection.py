"""Launches as parameters, and the built-in test for a run that has no other."""

from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.plugin.run import Run, case_of

_BUILT_IN_ID = "d4r"
_BUILT_IN_PATH = Path(__file__).with_name("builtin_suite.py")


class Collection:
    def __init__(self, run: Run) -> None:
        self._run = run

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and (
            self._run.is_standalone or self._run.may_need_built_in
        ):
            report.result.append(
                pytest.Module.from_parent(collector, path=_BUILT_IN_PATH, nodeid=_BUILT_IN_ID)
            )
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        own = [item for item in items if item.path != _BUILT_IN_PATH]
        if any(map(case_of, own)):
            items[:] = own
        if self._run.is_worker and self._run.is_standalone:
            # xdist hands out runs of neighbours, so this keeps a module on few workers.
            items.sort(key=_module_order)


def _module_order(item: Any) -> tuple[int, str, str]:
    """A recipe's launches keep their order, as each feeds the next."""
    if not (case := case_of(item)):
        return 0, "", ""
    return (
        item.callspec.indices.get("d4r_device", 0),
        case.group,
        case.kernel * (case.option == "capture"),
    )


def parametrize(run: Run, metafunc: pytest.Metafunc) -> None:
    try:
        _parametrize(run, metafunc)
    except D4rError as error:
        raise pytest.Collector.CollectError(str(error)) from None


def _parametrize(run: Run, metafunc: pytest.Metafunc) -> None:
    if "d4r_launch" in metafunc.fixturenames:
        everything = cases = run.rig.selection.cases
        for mark in metafunc.definition.iter_markers("d4r"):
            if mark.args or set(mark.kwargs) != {"kernel"}:
                raise UsageError('write the d4r mark as @pytest.mark.d4r(kernel="*pattern*")')
            cases = [case for case in cases if fnmatchcase(case.kernel, mark.kwargs["kernel"])]
        settings = run.settings
        if not cases and not (settings.kernel or settings.frame or settings.shard):
            from pytest_d4r.support.tables import listing

            kernels = listing(dict.fromkeys(case.kernel for case in everything))
            raise UsageError(
                f"the d4r mark of {metafunc.definition.name} matches none of: {kernels}"
            )
        metafunc.parametrize("d4r_launch", cases, indirect=True, ids=[case.id for case in cases])
    if "d4r_device" in metafunc.fixturenames and len(sets := run.rig.switch_sets) > 1:
        ids = [each.name for each in sets]
        metafunc.parametrize("d4r_device", sets, indirect=True, ids=ids, scope="session")
