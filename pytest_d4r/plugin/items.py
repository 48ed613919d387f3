"""The hooks around each item that has a launch."""

from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin.collection import case_of, is_built_in, uses_fixtures
from pytest_d4r.plugin.host import Host
from pytest_d4r.support.digests import digest

if TYPE_CHECKING:
    from pytest_d4r.plugin.attempt import Attempt
    from pytest_d4r.run.cases import Case
    from pytest_d4r.run.device import Side
    from pytest_d4r.run.examination import Examination

_MAY_NOT_RUN = {"skip", "skipif", "xfail"}


def _switches(item: Any) -> Any:
    return item.callspec.params.get("d4r_device")


class ItemHooks:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._attempt: Attempt | None = None
        self._ahead: Examination | None = None  # of the next item

    # Outside pytest-timeout's wrapper, so that compiling is not held to the item's limit.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        case = case_of(item)
        if not case or self._host.only_collects:
            return (yield)
        from pytest_d4r.plugin.attempt import ATTEMPT

        attempt = self._prepare(item, case)
        self._attempt = attempt
        item.stash[ATTEMPT] = attempt
        if nextitem and (following := case_of(nextitem)):
            device = attempt.examination.device
            if device.driver and self._may_start_early(nextitem, following, after=item):
                self._start_early(following, device)
        try:
            return (yield)
        finally:
            attempt.examination.device.run_next(None)
            attempt.release()
            self._attempt = None

    def _may_start_early(self, item: pytest.Item, case: "Case", after: pytest.Item) -> bool:
        """Only a launch that is sure to be run, once, and with no other side to disturb."""
        settings = self._host.settings
        if settings.repeat > 1 or settings.work or settings.against:
            return False
        # A user's test may never ask for its replay, and loading a recipe's launch runs others.
        if not is_built_in(item) or not case.is_captured:
            return False
        is_marked = any(mark.name in _MAY_NOT_RUN for mark in item.iter_markers())
        return not is_marked and _switches(item) == _switches(after)

    def _start_early(self, case: "Case", device: "Side") -> None:
        """Keeps a driver busy with the next item while pytest ends this one."""
        from pytest_d4r.run.examination import Examination

        examination = Examination(self._host.session, case, device)
        self._ahead = examination
        device.run_next(lambda: examination.launch)

    def _prepare(self, item: Any, case: "Case") -> "Attempt":
        from pytest_d4r.plugin.attempt import Attempt
        from pytest_d4r.run.examination import Examination

        host = self._host
        sides = host.sides(_switches(item))
        if {"d4r_module", "d4r_replay"} & set(item.fixturenames):
            for device in sides:
                with suppress(D4rError):  # the fixtures report it
                    host.precompiled(device)
                    device.load(case.module(device), case.kernel)
        name = item.nodeid.partition("::")[2].partition("[")[0]
        test = "" if is_built_in(item) else f"{item.path}::{name}"
        examination = self._ahead
        self._ahead = None
        if not (examination and examination.case is case and [examination.device] == sides):
            examination = Examination(host.session, case, *sides)
        return Attempt(item, examination, test)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        if self._attempt and settings.timeout:
            self._attempt.note_timer(settings)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        """A launch that cannot run is a failed test, not an error in its set-up."""
        try:
            return (yield)
        except pytest.fail.Exception as error:
            if not self._attempt or error is not self._attempt.stopped:
                raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._attempt and self._attempt.stopped:
            raise self._attempt.stopped

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        ends_the_test = call.when == "call" or (call.when == "setup" and not report.passed)
        if ends_the_test and uses_fixtures(item):
            report.d4r = self._payload(item, call, report)  # type: ignore[attr-defined]
        return report

    @cached_property
    def _run_identity(self) -> str:
        plan = self._host.plan
        if not self._host.reports_a_shard:
            return ""
        from pytest_d4r.run.run_identity import run_identity

        # NVIDIA's driver may differ from machine to machine. A ZLUDA build is what is tested.
        sides = self._host.session.sides(plan.switch_sets[0])
        builds = [f"{side.profile} {side.zluda.digest if side.zluda else ''}" for side in sides]
        launches = [self._host.launches_digest]
        if not self._host.request.is_blessing:  # or each shard would change them for the next
            launches += [digest(*each) for each in self._host.session.envelopes.texts.items()]
        return run_identity(plan, launches, [*builds, self._host.picking])

    def _payload(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> dict[str, Any]:
        """What the controller needs. Only it writes envelopes and reports."""
        attempt = self._attempt
        if not attempt:
            return {}
        from pytest_d4r.report.junit import properties

        plan = self._host.plan
        result = attempt.complete(call, report)
        item.user_properties += properties(result)
        payload: dict[str, Any] = {
            "result": result.to_plain(),
            # The controller knows the remarks only if it looked for the launches itself.
            "devices": [*plan.selection.remarks, *self._host.describe(attempt.examination.device)],
            "selected": len(plan.cases) * len(plan.switch_sets),
            "run": self._run_identity,
            "envelope": attempt.new_envelope,
        }
        # A shard's JSON report carries the pictures for `d4r merge`.
        if plan.settings.html or self._host.reports_a_shard:
            from pytest_d4r.report.pictures import pictures

            examination = attempt.examination
            with attempt.timer_paused():
                drawn = pictures(examination.replays, examination.device.run)
            if drawn:
                payload["pictures"] = drawn
        return payload
