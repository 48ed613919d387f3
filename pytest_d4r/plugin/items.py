"""The hooks around each item that has a launch."""

from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin.run import Run, case_of, usage_errors

if TYPE_CHECKING:
    from pytest_d4r.plugin.item_state import ItemState


class ItemHooks:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._state: ItemState | None = None

    @cached_property
    def _known_failures(self) -> dict[str, dict[str, str]]:
        from pytest_d4r.report.known_failures import read_known_failures

        path = self._run.settings.known_failures
        with usage_errors():
            return read_known_failures(path) if path else {}

    def pytest_sessionstart(self) -> None:
        if self._run.settings.known_failures:
            _ = self._known_failures  # a damaged file stops the run at once

    # Outside pytest-timeout's wrapper, so that compiling is not held to the item's limit.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if not case_of(item) or self._run.only_collects:
            return (yield)
        from pytest_d4r.plugin.item_state import STATE

        state = self._state = item.stash[STATE] = self._prepare(item)
        if following := nextitem and case_of(nextitem):
            state.trial.device.expect(following.arena)
        try:
            return (yield)
        finally:
            # syrupy keeps every assertion, and with it this state, to the end of the run.
            state.release()
            self._state = None

    def _prepare(self, item: Any) -> "ItemState":
        from pytest_d4r.plugin.item_state import ItemState
        from pytest_d4r.replay.trial import Bless, Trial

        run, case, option = self._run, case_of(item), item.config.getoption
        device = run.device(item.callspec.params.get("d4r_device"))
        if {"d4r_module", "d4r_replay"} & set(item.fixturenames):
            for each in filter(None, (device, run.rig.baseline(device))):
                with suppress(D4rError, pytest.fail.Exception):  # the fixtures report it
                    run.precompiled(each)
                    each.load(case.module(each), case.kernel)
        known = self._known_failures.get(device.profile, {}).get(case.id)
        if known is not None and "d4r_tolerance" in item.fixturenames and not run.settings.against:
            reason = f"known failure ({known}); `d4r known-failures` updates the list"
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
        bless = Bless.NEW if option("update_new_snapshots_only", False) else Bless.NEVER
        test = "" if run.is_standalone else f"{item.path}::{_unparametrized(item)}"
        trial = Trial(run.rig, case, device, test)
        return ItemState(trial, Bless.ALWAYS if option("update_snapshots", False) else bless)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        if self._state and settings.timeout:
            self._state.note_timer(item, settings)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        """A launch that cannot run is a failed test, not an error in its set-up."""
        try:
            return (yield)
        except pytest.fail.Exception as error:
            if not self._state or error is not self._state.stopped:
                raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._state and self._state.stopped:
            raise self._state.stopped

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        state = self._state
        if state and (call.when == "call" or (call.when == "setup" and not report.passed)):
            state.explain(item, call, report)
            item.user_properties += state.trial.result.properties()
            report.d4r = state.payload(report)  # type: ignore[attr-defined]
        return report


def _unparametrized(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[2].partition("[")[0]
